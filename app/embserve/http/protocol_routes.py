"""Health, metadata and statistics: the Open Inference Protocol apart from inference."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

import embserve
from embserve.errors import RequestError, describe_invalid
from embserve.http import describe, schemas
from embserve.http.body import Bodies
from embserve.model.engine import Engine
from embserve.serving.holding import Holding
from embserve.serving.service import Service

Body = TypeVar("Body", bound=BaseModel)
Handler = TypeVar("Handler", bound=Callable[..., Any])

_EXTENSIONS = [
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
]
_DRAINING = "the server is shutting down"

router = APIRouter()


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _engine(name: str, request: Request, service: TheService) -> Engine:
    return service.repository.find(name, request.path_params.get("version")).engine


TheEngine = Annotated[Engine, Depends(_engine)]


def model_route(
    on: APIRouter, method: str, suffix: str, **options: Any
) -> Callable[[Handler], Handler]:
    """Adds a route under a model, with and without its version."""

    def register(handler: Handler) -> Handler:
        on.add_api_route(f"/v2/models/{{name}}{suffix}", handler, methods=[method], **options)
        versioned = f"/v2/models/{{name}}/versions/{{version}}{suffix}"
        on.add_api_route(versioned, handler, methods=[method], include_in_schema=False)
        return handler

    return register


async def read_json(request: Request, model: type[Body]) -> Body:
    """Whatever the Content-Type says: stock clients send none, and curl a form's."""
    bodies: Bodies = request.app.state.bodies
    # These are parsed on the event loop, so they get only the room that labels and weights need.
    limit = min(bodies.largest, 1024 + 64 * request.app.state.service.settings.max_rows)
    body = await bodies.read("", dict(request.scope["headers"]), request.receive, limit)
    try:
        return model.model_validate_json(body.removeprefix(b"\xef\xbb\xbf") or b"{}")
    except ValidationError as error:
        raise RequestError(describe_invalid(error.errors())) from error
    finally:
        bodies.release("", len(body))


@router.get("/v2")
async def server_metadata() -> schemas.ServerMetadata:
    return schemas.ServerMetadata(
        name="embserve", version=embserve.__version__, extensions=_EXTENSIONS
    )


@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/v2/health/ready")
async def ready(request: Request, service: TheService) -> JSONResponse:
    """503 during shutdown, or if a model that should be served can't be."""
    reasons = [_DRAINING] if service.draining else service.repository.problems()
    if not reasons:
        return JSONResponse({"live": True, "ready": True})
    if request.app.state.access.refusal(request.scope):
        reasons = ["the server is not ready; send the API key to see why"]
    return JSONResponse({"live": True, "ready": False, "error": "; ".join(reasons)}, 503)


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
            state="READY" if served and not served.engine.failure else "UNAVAILABLE",
            reason=(served and served.trouble) or (refused.reason if refused else ""),
        )


# Ahead of the models' own routes, where `stats` would be taken for a name.
@router.get("/v2/models/stats")
async def all_statistics(service: TheService) -> dict[str, Any]:
    return {"model_stats": [describe.statistics(s.engine) for s in service.repository.all_served()]}


@model_route(router, "GET", "", response_model_exclude_none=True)
async def model_metadata(engine: TheEngine, service: TheService) -> schemas.ModelMetadata:
    versions = service.repository.versions(engine.name)
    return describe.metadata(engine).model_copy(update={"versions": versions})


@router.get("/v1/models")
async def model_names(service: TheService) -> dict[str, list[str]]:
    return {"models": [name for name, held in service.repository.models.items() if held.default]}


@router.get("/v1/models/{name}")
@model_route(router, "GET", "/ready")
async def model_ready(engine: TheEngine, service: TheService) -> dict[str, Any]:
    if service.draining or engine.failure:
        raise RequestError(engine.failure or _DRAINING, 503)
    return {"name": engine.name, "ready": True}


@model_route(router, "GET", "/config")
async def model_config(engine: TheEngine) -> dict[str, Any]:
    return describe.config(engine)


@model_route(router, "GET", "/stats")
async def model_statistics(engine: TheEngine) -> dict[str, Any]:
    return {"model_stats": [describe.statistics(engine)]}
