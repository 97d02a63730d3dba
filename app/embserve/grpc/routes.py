"""Answers every call but ModelInfer by asking the HTTP route of the same meaning.

The two protocols therefore can't disagree, and an HTTP worker needs no second way to the engine.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message

from embserve.errors import ErrorKind, RequestError
from embserve.grpc.messages import INFERENCE
from embserve.http.transport.refusals import Headers, HttpError

Fields = dict[str, Any]

_LIVE, _READY = "/v2/health/live", "/v2/health/ready"
_HEALTH_ROUTES = {"": _READY, INFERENCE: _READY, "ready": _READY, "live": _LIVE}


class RouteError(HttpError):
    """A route's refusal, which the route has logged already."""


@dataclass
class Routes:
    """The routes, as one call sees them."""

    api: ASGIApp
    headers: Headers
    request_id: bytes = b""  # That of the last reply.

    async def ask(self, path: str, body: Fields | None = None) -> Any:
        """Returns the reply's JSON, or raises. A request with a body is a POST."""
        sent: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": json.dumps(body).encode()}

        async def send(message: Message) -> None:
            sent.append(message)

        method = "GET" if body is None else "POST"
        scope = {"type": "http", "method": method, "path": path, "query_string": b""}
        await self.api(scope | {"headers": self.headers}, receive, send)
        start, *parts = sent
        self.request_id = dict(start["headers"])[b"x-request-id"]
        reply = json.loads(b"".join(part["body"] for part in parts))
        if start["status"] != 200:
            raise RouteError(reply["error"], start["status"])
        return reply

    async def succeeds(self, path: str) -> bool:
        try:
            await self.ask(path)
        except RouteError as error:
            if error.status not in (404, 503):
                raise
            return False
        return True


def _segment(name: str) -> str:
    """Raises for a name that would lead to another route. No model or version has one."""
    if not name or "/" in name:
        raise RequestError(f"there is no model or version {name[:100]!r}", ErrorKind.NOT_FOUND)
    return name


def _model(request: Any) -> str:
    version = f"/versions/{_segment(request.version)}" if request.version else ""
    return f"/v2/models/{_segment(request.name)}{version}"


async def _live(routes: Routes, request: Any) -> Fields:
    return {"live": await routes.succeeds(_LIVE)}


async def _ready(routes: Routes, request: Any) -> Fields:
    return {"ready": await routes.succeeds(_READY)}


async def _model_ready(routes: Routes, request: Any) -> Fields:
    return {"ready": await routes.succeeds(f"{_model(request)}/ready")}


async def _server_metadata(routes: Routes, request: Any) -> Fields:
    return dict(await routes.ask("/v2"))


async def _model_metadata(routes: Routes, request: Any) -> Fields:
    metadata = dict(await routes.ask(_model(request)))
    if "name" not in metadata:  # The path of a model named "stats" is that of the statistics.
        raise RequestError("name a version, if there is a model 'stats'", ErrorKind.NOT_FOUND)
    return metadata


async def _model_config(routes: Routes, request: Any) -> Fields:
    return {"config": await routes.ask(f"{_model(request)}/config")}


async def _model_statistics(routes: Routes, request: Any) -> Fields:
    return dict(await routes.ask(f"{_model(request) if request.name else '/v2/models'}/stats"))


async def _repository_index(routes: Routes, request: Any) -> Fields:
    return {"models": await routes.ask("/v2/repository/index", {"ready": request.ready})}


async def _control(routes: Routes, request: Any, action: str) -> Fields:
    name = _segment(request.model_name or request.repository_name)
    # The routes read only the parameters' names, to refuse those that would upload a model.
    parameters = dict.fromkeys(request.parameters, True)
    await routes.ask(f"/v2/repository/models/{name}/{action}", {"parameters": parameters})
    return {"model_name": name}


async def _load(routes: Routes, request: Any) -> Fields:
    return await _control(routes, request, "load") | {"isLoaded": True}


async def _unload(routes: Routes, request: Any) -> Fields:
    return await _control(routes, request, "unload") | {"isUnloaded": True}


async def check_health(routes: Routes, request: Any) -> Fields:
    if request.service not in _HEALTH_ROUTES:
        message = f"there is no service {request.service[:100]!r}: ask for '', 'ready' or 'live'"
        raise RequestError(message, ErrorKind.NOT_FOUND)
    is_serving = await routes.succeeds(_HEALTH_ROUTES[request.service])
    return {"status": "SERVING" if is_serving else "NOT_SERVING"}


Answer = Callable[[Routes, Any], Awaitable[Fields]]
# For each method of the inference service, its operation in `ROLES` and what answers it.
ANSWERS: dict[str, tuple[str, Answer]] = {
    "ServerLive": ("live", _live),
    "ServerReady": ("ready", _ready),
    "ModelReady": ("model_ready", _model_ready),
    "ServerMetadata": ("server_metadata", _server_metadata),
    "ModelMetadata": ("model_metadata", _model_metadata),
    "ModelConfig": ("model_config", _model_config),
    "ModelStatistics": ("model_statistics", _model_statistics),
    "RepositoryIndex": ("repository_index", _repository_index),
    "RepositoryModelLoad": ("load", _load),
    "RepositoryModelUnload": ("unload", _unload),
}
