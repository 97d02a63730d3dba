"""The ASGI application: inference goes straight to its handler, and all else through FastAPI."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

import embserve
from embserve import _native
from embserve.errors import EmbserveError, ModelError, RequestError, describe_invalid
from embserve.http import admin_routes, protocol_routes, schemas, telemetry_routes
from embserve.http.access import Access
from embserve.http.body import Bodies
from embserve.http.infer import InferHandler, error_reply, infer_route
from embserve.http.infer_docs import document_inference
from embserve.model.files import ReadOnlyError
from embserve.serving.served import Served
from embserve.serving.service import Service

_access_log = logging.getLogger("embserve.access")
_HEALTH_PATHS = ("/v2/health/live", "/v2/health/ready")


class App:
    def __init__(self, service: Service) -> None:
        settings = service.settings
        self.bodies = Bodies(settings.max_body_bytes, settings.max_inflight_bytes)
        self._access = Access(settings)
        self._repository = service.repository
        self._access_level = logging.INFO if settings.access_log else logging.DEBUG
        self._infer = InferHandler(service, self.bodies)
        self._api = _build_api(service, self.bodies, self._access)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (named := infer_route(scope["path"])):
            name, version, predicts = named
            return await self._infer(
                self._target(scope, name, version), predicts, scope, receive, send
            )
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        refusal = None if scope["path"] in _HEALTH_PATHS else self._access.refusal(scope)
        answer = _response_to(refusal) if refusal else self._api
        return await answer(scope, receive, self._identified(scope, send))

    def _target(self, scope: Scope, name: str, version: str | None) -> Served | RequestError:
        if self._access.needs_key and (refusal := self._access.refusal(scope)):
            return refusal
        try:
            return self._repository.find(name, version)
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


def _build_api(service: Service, bodies: Bodies, access: Access) -> FastAPI:
    @asynccontextmanager
    async def lifespan(api: FastAPI) -> AsyncIterator[None]:
        await service.start()
        document_inference(api.router, next(service.repository.all_served(), None))
        yield
        await service.stop()

    api = FastAPI(
        title="embserve",
        version=embserve.__version__,
        lifespan=lifespan,
        responses={"4XX": {"model": schemas.Error}},
    )
    api.state.service, api.state.bodies, api.state.access = service, bodies, access
    for routes in protocol_routes, telemetry_routes, admin_routes:
        api.include_router(routes.router)
    for kind in EmbserveError, HTTPException, RequestValidationError, Exception:
        api.add_exception_handler(kind, _handle_error)
    return api


def _response_to(error: RequestError) -> Response:
    body, headers = error_reply(error)
    return Response(body, error.status, {name.decode(): value.decode() for name, value in headers})


async def _handle_error(request: Request, error: Exception) -> Response:
    match error:
        case RequestError():
            return _response_to(error)
        case ModelError():  # The repository can't be read or written.
            status = 409 if isinstance(error, ReadOnlyError) else 500
            return _response_to(RequestError(str(error), status))
        case RequestValidationError():
            return JSONResponse({"error": describe_invalid(error.errors())}, 400)
        case HTTPException(status_code=status, detail=detail, headers=headers):
            message = (
                f"{detail}: {request.method} {request.scope['path'][:200]}; /docs lists the routes"
            )
            return JSONResponse({"error": message}, status, headers)
    return JSONResponse({"error": "the server failed; its log tells why"}, 500)
