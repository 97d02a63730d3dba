"""Metrics, traces, feedback and live quality. Routes that may wait run on FastAPI's threads."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import generate_latest

from embserve.errors import RequestError
from embserve.http import schemas
from embserve.http.protocol_routes import TheEngine, TheService, model_route, read_json

router = APIRouter()


@router.get("/metrics")
def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics), media_type="text/plain; version=0.0.4")


@router.get("/v2/traces")
def list_traces(
    service: TheService, limit: Annotated[int, Query(ge=1, le=100_000)] = 20
) -> Response:
    """The most recent, the slowest and the latest failed of the traces that are kept."""
    return Response(service.stores.list_traces(limit), media_type="application/json")


@router.get("/v2/traces/{request_id}")
async def trace(request_id: str, service: TheService) -> Response:
    found = service.stores.trace(request_id)
    if found is None:
        raise RequestError(
            "no trace is kept under that id: use the reply's X-Request-Id, on the replica that "
            "answered, before it expires",
            404,
        )
    return Response(found, media_type="application/json")


@model_route(router, "POST", "/feedback", openapi_extra=schemas.request_body(schemas.Feedback))
async def feedback(
    request: Request, engine: TheEngine, service: TheService
) -> schemas.FeedbackReceipt:
    """Gives the labels for an earlier reply."""
    given = await read_json(request, schemas.Feedback)
    if given.weights is not None and len(given.weights) != len(given.labels):
        raise RequestError(
            f"there are {len(given.labels)} labels, but {len(given.weights)} weights"
        )
    scores = service.stores.claim_scores(given.request_id, engine.stats, len(given.labels))
    counted = scores is not None and engine.quality.update(scores, given.labels, given.weights)
    return schemas.FeedbackReceipt(counted=counted)


@model_route(router, "GET", "/quality")
def quality(engine: TheEngine, counts: bool = False) -> dict[str, Any]:
    """With `counts`, also the sums behind each span, which add up across replicas."""

    def span(window: bool) -> dict[str, Any]:
        sums = {"counts": engine.quality.counts(window=window)} if counts else {}
        return engine.quality.compute(window=window) | sums

    return {
        "name": engine.name,
        "version": engine.version,
        "total": span(window=False),
        "window": span(window=True) | {"seconds": engine.quality.window_seconds},
        "dropped_updates": engine.quality.dropped,
    }
