"""The OpenAPI schema and its pages, with entries for the inference routes that `App` answers."""

from copy import deepcopy
from typing import Any

from fastapi import Request
from fastapi.openapi.docs import get_redoc_html, get_swagger_ui_html
from fastapi.responses import HTMLResponse, JSONResponse

from embserve.http.routes import schemas
from embserve.http.routes.router import SECURITY_SCHEMES, Router, TheService, may_quote
from embserve.protocol import metadata

_SCHEMA = "/openapi.json"

router = Router()


@router.of_model("POST", "/infer", openapi_extra=schemas.request_body(schemas.InferRequest))
async def infer(name: str) -> schemas.InferReply:
    """Runs a model, on tensors in JSON or in binary."""
    raise AssertionError("the infer handler is ahead of FastAPI")


@router.of_model(
    "POST", ":predict", api="v1", openapi_extra=schemas.request_body(schemas.PredictRequest)
)
async def predict(name: str) -> schemas.PredictReply:
    """Scores or ranks rows of raw values."""
    raise AssertionError("the infer handler is ahead of FastAPI")


@router.of_model(
    "POST", ":recommend", api="v1", openapi_extra=schemas.request_body(schemas.RecommendRequest)
)
async def recommend(name: str) -> schemas.RecommendReply:
    """Returns the best of a catalog's items for one user."""
    raise AssertionError("the infer handler is ahead of FastAPI")


@router.get(_SCHEMA, include_in_schema=False)
async def openapi(request: Request, service: TheService) -> JSONResponse:
    """Returns the schema, with inference examples that work on one of the served models."""
    schema: dict[str, Any] = deepcopy(request.app.openapi())
    schema["components"]["securitySchemes"] = SECURITY_SCHEMES
    if served := next(service.repository.all_served(), None):
        engine, quoted = served.engine, may_quote(request, service, served.engine)
        examples = {
            "/v2/models/{name}/infer": metadata.example_body(engine.manifest, quoted),
            "/v1/models/{name}:predict": metadata.example_instances(engine.manifest, quoted),
        }
        if corpus := served.recommender.corpus:
            columns = [column.name for column in corpus.catalog.layout.columns]
            context = metadata.example_context(engine.manifest, columns, quoted)
            examples["/v1/models/{name}:recommend"] = {"context": context, "top_k": 10}
        for path, example in examples.items():
            operation = schema["paths"][path]["post"]
            operation["requestBody"]["content"]["application/json"]["example"] = example
            operation["parameters"][0]["schema"]["examples"] = [engine.name]
    return JSONResponse(schema)


@router.get("/docs", include_in_schema=False)
async def swagger_page() -> HTMLResponse:
    return get_swagger_ui_html(openapi_url=_SCHEMA, title="embserve")


@router.get("/redoc", include_in_schema=False)
async def redoc_page() -> HTMLResponse:
    return get_redoc_html(openapi_url=_SCHEMA, title="embserve")
