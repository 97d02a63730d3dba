"""The status page, and the two routes that it reads. `status_page/` holds the page's files."""

import base64
import hashlib
import json
import secrets
import time
from collections import Counter, defaultdict
from functools import cache
from importlib.resources import files
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse, JSONResponse

import embserve
from embserve.http.routes.router import Router, TheService, access_of, may_quote
from embserve.model.preprocessing import Vocabulary
from embserve.protocol import metadata
from embserve.serving.holding import Holding
from embserve.serving.served import Served

PATHS = _PAGE, _DATA, _EXAMPLES = "/", "/v2/status", "/v2/status/examples"

# These are joined into one module, so each may use the names that the others define.
_SCRIPTS = ("elements.js", "rates.js", "model.js", "request.js", "status.js")
_NOT_STORED = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# The page subtracts one reading from the next, which is valid only if one process gave both.
_PROCESS = secrets.token_hex(8)

router = Router(include_in_schema=False)


@router.get(_PAGE)
async def status_page(request: Request) -> HTMLResponse:
    """Returns a page that holds no data.

    A browser can't send a token when it navigates, so the 401 has the same page, which asks for it.
    """
    page, policy = _assembled()
    headers = _NOT_STORED | {"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
    if access_of(request).refusal("status_data", request.scope):
        return HTMLResponse(page, 401, headers | {"WWW-Authenticate": "Bearer"})
    return HTMLResponse(page, 200, headers)


@router.get(_DATA)
def status_data(service: TheService, model: str | None = None) -> JSONResponse:
    """Summarizes every model, and gives details of only one, so that polling stays cheap."""
    models = dict(sorted(service.repository.models.items()))
    if model is None:
        model = min(models, key=lambda name: not models[name].default, default=None)
    versions = models.get(model or "", Holding()).served
    status = {
        "embserve": embserve.__version__,
        "process": _PROCESS,
        "clock": time.monotonic(),
        "loading": service.loading is not None,
        "problems": service.problems()[:3],
        "log_dropped": service.log.dropped() if service.log else None,
        "models": [_summary(name, holding) for name, holding in models.items()],
        "chosen": model,
        "versions": [_details(versions[version]) for version in sorted(versions, key=int)],
    }
    return JSONResponse(status, headers=_NOT_STORED)


@router.get(_EXAMPLES)
def status_examples(request: Request, service: TheService, model: str) -> JSONResponse:
    """Returns a body for each of the model's routes, with its usual route first.

    The bodies are text, because JavaScript would round an id beyond 2**53.
    """
    served = service.repository.find(model)
    manifest, quoted = served.engine.manifest, may_quote(request, service, served.engine)
    bodies = {"predict": metadata.example_instances(manifest, quoted)}
    if corpus := served.recommender.corpus:
        columns = [column.name for column in corpus.catalog.layout.columns]
        context = metadata.example_context(manifest, columns, quoted)
        recommend = {"recommend": {"context": context, "top_k": 3}}
        bodies = recommend | bodies if manifest.composition else bodies | recommend
    inputs = (spec for stage in manifest.stages.values() for spec in stage.inputs)
    examples = {
        "bodies": {route: _indented(body) for route, body in bodies.items()},
        "has_placeholders": not quoted and any(isinstance(s.raw, Vocabulary) for s in inputs),
    }
    return JSONResponse(examples, headers=_NOT_STORED)


@cache
def _assembled() -> tuple[str, str]:
    """Returns the page and its Content-Security-Policy.

    The style and the script go inside the page, so that no route has to answer without the API key.
    The policy allows them by their hashes, and allows nothing else to run.
    """

    def read(name: str) -> str:
        return (files("embserve.http.routes") / "status_page" / name).read_text("utf-8")

    page = read("page.html")
    policy = (
        "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    for tag, text in ("style", read("page.css")), ("script", "\n".join(map(read, _SCRIPTS))):
        page = page.replace(f"</{tag}>", f"{text}</{tag}>", 1)
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return page, policy


def _summary(name: str, holding: Holding) -> dict[str, Any]:
    split, stats = holding.split, [served.engine.stats for served in holding.served.values()]
    return {
        "name": name,
        "default": holding.default.version if holding.default else None,
        "pinned": holding.survey.pinned if holding.survey else None,
        "unloaded": holding.unloaded,
        "split": str(split) if split else None,
        "by": split.by if split else None,
        "arms": [
            {
                "version": str(number),
                "percent": percent,
                "answered_by": arm.version if (arm := holding.arms.get(number)) else None,
            }
            for number, percent in sorted(split.shares.items() if split else ())
        ],
        "refused": {version: refused.reason for version, refused in holding.refused.items()},
        "troubles": {v: served.trouble for v, served in holding.served.items() if served.trouble},
        # A version that is loaded again gets a new serial number, and counts from 0.
        "serial": " ".join(str(own.serial) for own in stats),
        "requests": sum(sum(own.totals().requests_by_status.values()) for own in stats),
    }


def _details(served: Served) -> dict[str, Any]:
    stats = served.engine.stats
    totals = stats.totals()
    latency = totals.stage_seconds["total"]  # Only answered requests are timed.
    inputs: dict[str, Counter[str]] = defaultdict(Counter)
    for name, _, counts, _ in stats.input_counts():
        inputs[name].update(counts)
    return {
        "version": served.version,
        "serial": stats.serial,
        "device": str(served.engine.device),
        "age_seconds": time.time() - served.engine.manifest.imported_at,
        "requests": sum(totals.requests_by_status.values()),
        "latency": {"bounds": latency.bounds, "counts": latency.counts, "sum": latency.sum},
        "waiting": served.native.depth,
        "open": served.native.open,
        "inputs": list(inputs.items()),
    }


def _indented(value: Any, margin: str = "") -> str:
    """Returns JSON with a line for each key of an object. A list of values stays on one line."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return f"[{', '.join(_indented(row, margin) for row in value)}]"
    if not (value and isinstance(value, dict)):
        return json.dumps(value, ensure_ascii=False)
    inner = margin + "  "
    lines = (f"{inner}{_indented(key)}: {_indented(own, inner)}" for key, own in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{margin}}}"
