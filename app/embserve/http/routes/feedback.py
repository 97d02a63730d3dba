"""The routes that say what users did with a reply."""

from dataclasses import replace

from fastapi import Request

from embserve.experiments.log.event import Event
from embserve.http.routes import schemas
from embserve.http.routes.router import Router, TheService, read_json
from embserve.serving.feedback import Feedback

router = Router()
_BODY = schemas.request_body(schemas.Feedback)


@router.post("/v1/feedback", openapi_extra=_BODY)
async def feedback(request: Request, service: TheService) -> schemas.FeedbackReceipt:
    """Gives the clicks or labels for an earlier reply. With a log, any replica takes it."""
    return schemas.FeedbackReceipt(counted=await service.feedback.take(await _read(request)))


@router.of_model("POST", "/feedback", openapi_extra=_BODY)
async def model_feedback(
    name: str, request: Request, service: TheService
) -> schemas.FeedbackReceipt:
    """The same, but it refuses a reply that is known to be of another model or version."""
    given = replace(await _read(request), model=name, version=request.path_params.get("version"))
    if name not in service.repository.models and not service.scoreboard.knows(name):
        service.repository.find(name)  # Raises, with a suggestion.
    return schemas.FeedbackReceipt(counted=await service.feedback.take(given))


async def _read(request: Request) -> Feedback:
    body = await read_json(request, schemas.Feedback)
    named = [*enumerate(body.labels or ()), *((row, 1.0) for row in body.clicked or ())]
    events = [
        Event(None, row, label, weight) if isinstance(row, str) else Event(row, None, label, weight)
        for (row, label), weight in zip(named, body.weights or [1.0] * len(named), strict=True)
    ]
    return Feedback(body.request_id, events, None if body.labels is None else len(body.labels))
