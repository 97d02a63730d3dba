"""Health, metadata and statistics: the Open Inference Protocol apart from inference."""

from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse

import embserve
from embserve.errors import ErrorKind, RequestError
from embserve.http.routes import schemas
from embserve.http.routes.router import (
    Router,
    TheEngine,
    TheService,
    access_of,
    may_quote,
    read_json,
)
from embserve.http.transport.refusals import refusal_for
from embserve.protocol import metadata
from embserve.serving.holding import Holding
from embserve.serving.service import DRAINING

_EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
]

router = Router()


@router.get("/v2")
async def server_metadata() -> schemas.ServerMetadata:
    return schemas.ServerMetadata(
        name="embserve", version=embserve.__version__, extensions=_EXTENSIONS
    )


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get(
    "/v2/health/ready",
    response_model=schemas.Readiness,
    responses={503: {"model": schemas.NotReady}},
)
async def ready(request: Request, service: TheService) -> Response:
    """503 while the models load, during shutdown, or if a model that should be served can't be."""
    if not (reason := "; ".join(service.problems())):
        return JSONResponse({"live": True, "ready": True})
    # This call only logs the 503. The reply has a body of its own.
    refusal_for(RequestError(reason, ErrorKind.NOT_READY), request.scope["id"])
    if access_of(request).refusal("see_why_not_ready", request.scope):
        reason = "the server is not ready; send the API key to see why"
    return JSONResponse({"live": True, "ready": False, "error": reason}, 503)


@router.post("/v2/repository/index", openapi_extra=schemas.request_body(schemas.IndexRequest))
async def repository_index(request: Request, service: TheService) -> list[schemas.IndexEntry]:
    only_ready = (await read_json(request, schemas.IndexRequest)).ready
    return [
        entry
        for name, holding in sorted(service.repository.models.items())
        for entry in _index_entries(name, holding)
        if entry.state == "READY" or not only_ready
    ]


def _index_entries(name: str, holding: Holding) -> Iterator[schemas.IndexEntry]:
    if holding.unloaded:
        yield schemas.IndexEntry(name=name, version="", state="UNAVAILABLE", reason="unloaded")
    for version in sorted({*holding.served, *holding.refused}, key=lambda text: int(text or -1)):
        served, refused = holding.served.get(version), holding.refused.get(version)
        yield schemas.IndexEntry(
            name=name,
            version=version,
            state="READY" if served and not served.engine.health.failure else "UNAVAILABLE",
            reason=(served and served.trouble) or (refused.reason if refused else ""),
        )


# This route must come before `/v2/models/{name}`, which would take `stats` for a model's name.
@router.get("/v2/models/stats")
async def all_statistics(service: TheService) -> dict[str, Any]:
    versions = service.repository.all_served()
    return {"model_stats": [metadata.model_statistics(served.engine.stats) for served in versions]}


@router.of_model("GET", "", response_model_exclude_none=True)
async def model_metadata(
    request: Request, engine: TheEngine, service: TheService
) -> metadata.ModelMetadata:
    versions, quoted = service.repository.versions(engine.name), may_quote(request, service, engine)
    corpus = service.repository.find(engine.name, engine.version).recommender.corpus
    columns = [column.name for column in corpus.catalog.layout.columns] if corpus else None
    return metadata.model_metadata(engine.name, engine.manifest, versions, quoted, columns)


@router.get("/v1/models")
async def model_names(service: TheService) -> dict[str, list[str]]:
    return {"models": [name for name, held in service.repository.models.items() if held.default]}


@router.get("/v1/models/{name}")
@router.of_model("GET", "/ready")
async def model_ready(engine: TheEngine, service: TheService) -> dict[str, Any]:
    if service.draining or engine.health.failure:
        raise RequestError(engine.health.failure or DRAINING, ErrorKind.NOT_READY)
    return {"name": engine.name, "ready": True}


@router.of_model("GET", "/config")
async def model_config(engine: TheEngine) -> dict[str, Any]:
    return metadata.model_config(engine.name, engine.manifest)


@router.of_model("GET", "/stats")
async def model_statistics(engine: TheEngine) -> dict[str, Any]:
    return {"model_stats": [metadata.model_statistics(engine.stats)]}
