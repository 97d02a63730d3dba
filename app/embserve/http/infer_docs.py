"""The inference routes' entries on the OpenAPI page. `App` takes every POST before they would."""

from typing import Annotated

from fastapi import APIRouter, Path

from embserve.http import describe, schemas
from embserve.http.protocol_routes import model_route
from embserve.serving.served import Served


def document_inference(router: APIRouter, example: Served | None) -> None:
    """Their examples are filled in for one served model, so that they can be tried as they are."""
    manifest = example.engine.manifest if example else None
    named = Path(examples=[example.engine.name] if example else None)
    tensors = manifest and describe.example_body(manifest)
    instances = manifest and describe.example_instances(manifest)

    @model_route(
        router,
        "POST",
        "/infer",
        response_model=schemas.InferReply,
        openapi_extra=schemas.request_body(schemas.InferRequest, tensors),
    )
    async def infer(name: Annotated[str, named]) -> None:
        """Runs a model, on tensors in JSON or in binary."""
        raise AssertionError("the infer handler is ahead of FastAPI")

    @router.post(
        "/v1/models/{name}:predict",
        response_model=schemas.PredictReply,
        openapi_extra=schemas.request_body(schemas.PredictRequest, instances),
    )
    async def predict(name: Annotated[str, named]) -> None:
        """Scores or ranks rows of raw values."""
        raise AssertionError("the infer handler is ahead of FastAPI")
