"""Every route but inference, on FastAPI. It runs in the engine's process."""

import asyncio
import logging
import time

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

import embserve
from embserve import _native
from embserve.errors import EmbserveError, ErrorKind, ModelError, RequestError, describe_invalid
from embserve.http.access import Access
from embserve.http.routes import (
    admin,
    docs,
    feedback,
    items,
    load_testing,
    metadata,
    status,
    telemetry,
)
from embserve.http.routes.router import BodyLimits, access_of
from embserve.http.transport.refusals import HttpError, error_reply, refusal_for
from embserve.serving.service import Service
from embserve.storage.atomic_files import ReadOnlyError

_access_log = logging.getLogger("embserve.access")


class Api:
    def __init__(
        self, service: Service, access: Access, limits: BodyLimits, access_log: bool
    ) -> None:
        self._service, self._api = service, _build_api(service, access, limits)
        self._access_level = logging.INFO if access_log else logging.DEBUG

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        if self._service.loading and not _is_answered_while_loading(scope["path"]):
            await asyncio.shield(self._service.loading)
        return await self._answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, started, answered = _native.new_request_id(), time.perf_counter_ns(), False

        async def send_with_id(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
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

        # Routes HEAD as GET. uvicorn still sees HEAD, and leaves out the body.
        method = "GET" if scope["method"] == "HEAD" else scope["method"]
        try:
            await self._api({**scope, "method": method, "id": request_id}, receive, send_with_id)
        except Exception:
            # Starlette re-raises errors that `_handle_error` has already logged and answered.
            if not answered:
                raise


def _is_answered_while_loading(path: str) -> bool:
    """Probes, scrapes and the status page must be able to tell a load from an outage."""
    return path.endswith(("/live", "/ready", "/metrics")) or path in status.PATHS


def _build_api(service: Service, access: Access, limits: BodyLimits) -> FastAPI:
    api = FastAPI(title="embserve", version=embserve.__version__, openapi_url=None)
    api.state.service, api.state.access, api.state.limits = service, access, limits
    for routes in metadata, telemetry, feedback, admin, items, load_testing, status, docs:
        api.include_router(routes.router)
    for kind in EmbserveError, HTTPException, RequestValidationError, Exception:
        api.add_exception_handler(kind, _handle_error)
    return api


async def _handle_error(request: Request, error: Exception) -> Response:
    more_headers: dict[str, str] = {}
    match error:
        case ReadOnlyError():
            error = RequestError(str(error), ErrorKind.CONFLICT)
        case ModelError():  # The repository can't be read or written.
            error = RequestError(str(error), ErrorKind.STORAGE)
        case RequestValidationError():
            error = RequestError(describe_invalid(error.errors()))
        case HTTPException(status_code=code, detail=detail, headers=headers):
            asked = f"{request.method} {request.scope['path'][:200]}"
            denied = access_of(request).refusal("see_that_a_route_is_unknown", request.scope)
            error = denied or HttpError(f"{detail}: {asked}; /docs lists the routes", code)
            more_headers = {} if denied else dict(headers or {})
    refusal = refusal_for(error, request.scope["id"])
    body, own_headers = error_reply(refusal)
    more_headers |= {name.decode(): value.decode() for name, value in own_headers}
    return Response(body, refusal.status, more_headers)
