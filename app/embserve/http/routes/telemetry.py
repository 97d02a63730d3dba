"""Metrics, traces and quality. Handlers that may block run on FastAPI's threads."""

from typing import Annotated, Any

from fastapi import Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from embserve.errors import ErrorKind, RequestError
from embserve.http.routes.router import Router, TheService

router = Router()


@router.get("/metrics", response_class=PlainTextResponse)
def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics), media_type="text/plain; version=0.0.4")


@router.get("/v2/traces")
def list_traces(
    service: TheService, limit: Annotated[int, Query(ge=1, le=100_000)] = 20
) -> Response:
    """Lists the most recent, the slowest and the most recently failed of the stored traces."""
    return Response(service.stores.list_traces(limit), media_type="application/json")


@router.get("/v2/traces/{request_id}")
async def trace(request_id: str, service: TheService) -> Response:
    found = service.stores.trace(request_id)
    if found is None:
        raise RequestError(
            "no trace is kept under that id: use the reply's X-Request-Id, on the replica that "
            "answered, before it expires",
            ErrorKind.NOT_FOUND,
        )
    return Response(found, media_type="application/json")


@router.of_model("GET", "/quality")
def quality(
    name: str, request: Request, service: TheService, counts: bool = False
) -> dict[str, Any]:
    """Returns live quality. `counts` adds the underlying sums, which add up across replicas."""
    version = request.path_params.get("version")
    # A version that is no longer served may still be getting feedback.
    scored = service.scoreboard.find(name, version) if version else None
    judged = scored or service.repository.find(name, version)

    def span(window: bool) -> dict[str, Any]:
        sums = {"counts": judged.quality.counts(window=window)} if counts else {}
        return judged.quality.compute(window=window) | sums

    return {
        "name": judged.name,
        "version": judged.version,
        "total": span(window=False),
        "window": span(window=True) | {"seconds": judged.quality.window_seconds},
        "dropped_updates": judged.quality.dropped,
    }
