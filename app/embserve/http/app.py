"""The ASGI application: inference goes straight to its handler, and all else through FastAPI."""

import logging
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

import embserve
from embserve import _native
from embserve.errors import RequestError, describe_invalid
from embserve.http import describe, protocol_routes, schemas, telemetry_routes
from embserve.http.body import Bodies
from embserve.http.infer import InferHandler
from embserve.serving.repository import Served
from embserve.serving.service import Service

_access_log = logging.getLogger("embserve.access")
_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?")


class App:
    def __init__(self, service: Service) -> None:
        settings = service.settings
        bodies = Bodies(settings.max_body_bytes, settings.max_inflight_bytes)
        self._repository = service.repository
        self._access_level = logging.INFO if settings.access_log else logging.DEBUG
        self._infer = InferHandler(service, bodies)
        self._api = _build_api(service, bodies)
        self._usual_paths = {
            f"/v2/models/{name}/infer": served for name, served in service.repository.served.items()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            path = scope["path"]
            if target := self._usual_paths.get(path) or self._find(path):
                return await self._infer(target, scope, receive, send)
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        return await self._api(scope, receive, self._identified(scope, send))

    def _find(self, path: str) -> Served | RequestError | None:
        named = _INFER_PATH.fullmatch(path)
        try:
            return self._repository.find(named[1], named[2]) if named else None
        except RequestError as error:
            return error

    def _identified(self, scope: Scope, send: Send) -> Send:
        request_id, started = _native.new_request_id(), time.perf_counter_ns()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id)]
                fields = {
                    "request_id": request_id.decode(),
                    "method": scope["method"],
                    "path": scope["path"],
                    "status": message["status"],
                    "duration_us": (time.perf_counter_ns() - started) // 1000,
                }
                _access_log.log(self._access_level, "request", extra=fields)
            await send(message)

        return send_with_id


def _build_api(service: Service, bodies: Bodies) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.start()
        yield
        service.stop()

    api = FastAPI(
        title="embserve",
        version=embserve.__version__,
        lifespan=lifespan,
        responses={"4XX": {"model": schemas.Error}},
    )
    api.state.service, api.state.bodies = service, bodies
    api.include_router(protocol_routes.router)
    api.include_router(telemetry_routes.router)
    for kind in RequestError, HTTPException, RequestValidationError, Exception:
        api.add_exception_handler(kind, _error_response)

    # Gives the route its page in the docs, and a GET of it a 405. `App` takes every POST first.
    @protocol_routes.model_route(
        api.router,
        "POST",
        "/infer",
        response_model=schemas.InferReply,
        openapi_extra=schemas.request_body(schemas.InferRequest, _example(service)),
    )
    async def infer(name: str) -> None:
        """Runs a model, on tensors in JSON or in binary."""
        raise AssertionError("the infer handler is ahead of FastAPI")

    return api


def _example(service: Service) -> object:
    first = next(iter(service.repository.served.values()), None)
    return describe.example_body(first.engine.manifest) if first else None


async def _error_response(request: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestError(status=status):
            return JSONResponse(
                {"error": str(error)}, status, {"retry-after": "1"} if status == 503 else {}
            )
        case RequestValidationError():
            return JSONResponse({"error": describe_invalid(error.errors())}, 400)
        case HTTPException(status_code=status, detail=detail, headers=headers):
            message = (
                f"{detail}: {request.method} {request.scope['path'][:200]}; /docs lists the routes"
            )
            return JSONResponse({"error": message}, status, headers)
    return JSONResponse({"error": "the server failed; its log tells why"}, 500)
