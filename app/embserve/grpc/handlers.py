"""The handlers of gRPC's calls. ModelInfer's messages pass through as bytes, to native code.

Each handler reads its request as if it were a stream, which is the same on the wire. That lets it
check the caller's token before the message is received.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NoReturn

from grpc import StatusCode
from grpc.aio import EOF, ServicerContext
from starlette.types import ASGIApp

from embserve import _native
from embserve.errors import ErrorKind, RequestError
from embserve.grpc.messages import Method
from embserve.grpc.routes import Answer, RouteError, Routes, check_health
from embserve.http.access import Access
from embserve.http.transport.refusals import Headers, HttpError, refusal_for
from embserve.http.transport.server import ConnectionLimits
from embserve.serving.caller import caller_left
from embserve.serving.link import Exchange, Link, Operation

# Each kind of error has an HTTP status, which is also its label in the metrics.
_CODES = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    422: StatusCode.OUT_OF_RANGE,
    499: StatusCode.CANCELLED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_LONGEST_DETAILS = 2000  # Clients refuse 8 KiB of metadata, and escaping can triple a byte.
_SMALLEST_REPLY_HELD = 64 << 10
# A caller gives up by its own clock, which is a little ahead of the deadline that it has sent.
_DEADLINE_SLACK_SECONDS = 0.02
_WATCH_SECONDS = 1.0


class Handlers:
    """Use it on one event loop."""

    def __init__(self, link: Link, api: ASGIApp, access: Access, limits: ConnectionLimits) -> None:
        self.stopping = asyncio.Event()
        self._link, self._api, self._access, self._limits = link, api, access, limits

    async def infer(self, _: object, context: ServicerContext) -> bytes:
        exchange = await self._ask(context)
        try:
            await exchange.heard
        except asyncio.CancelledError:
            self._link.abort(exchange, _timeout_of(context) or caller_left())
            raise
        if exchange.error:
            refusal = refusal_for(exchange.error, exchange.request_id, exchange.model)
            await _fail(context, refusal, exchange.request_id, exchange.version)
        context.set_trailing_metadata(_trailers(exchange.request_id, exchange.version))
        if (size := len(exchange.body)) >= _SMALLEST_REPLY_HELD:
            model, hold = exchange.model, self._link.hold
            hold(model, size)
            context.add_done_callback(lambda _: hold(model, -size))
        return exchange.body

    async def call(
        self, method: Method, operation: str, answer: Answer, _: object, context: ServicerContext
    ) -> bytes:
        routes = Routes(self._api, _headers_of(context))
        try:
            request = method.read(await self._receive(operation, routes.headers, context))
            # A load must run to its end even if its caller leaves, as it does over HTTP.
            fields = await asyncio.shield(answer(routes, request))
        except RouteError as error:
            await _fail(context, error, routes.request_id)
        except Exception as error:
            await _fail(context, refusal_for(error, own_id := _native.new_request_id()), own_id)
        context.set_trailing_metadata(_trailers(routes.request_id))
        return method.write(fields)

    async def watch_health(
        self, method: Method, request: bytes, context: ServicerContext
    ) -> AsyncIterator[bytes]:
        routes, last = Routes(self._api, []), None
        while not self.stopping.is_set():
            try:
                fields = await check_health(routes, method.read(request))
            except RequestError:
                fields = {"status": "SERVICE_UNKNOWN"}
            if fields != last:
                yield method.write(last := fields)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), _WATCH_SECONDS)
        yield method.write({"status": "NOT_SERVING"})

    async def _ask(self, context: ServicerContext) -> Exchange:
        headers = _headers_of(context)
        traceparent = dict(headers).get(b"traceparent", b"")
        try:
            request = await self._receive("infer", headers, context)
            model, version = _native.grpc_target(request)
        except RequestError as error:
            return self._link.refuse(error.with_traceback(None), traceparent)
        return self._link.ask(Operation.GRPC, model, version, traceparent, len(request), 0, request)

    async def _receive(self, operation: str, headers: Headers, context: ServicerContext) -> bytes:
        if refusal := self._access.refusal(operation, {"headers": headers}):
            raise refusal
        seconds = self._limits.transfer_seconds
        try:
            async with asyncio.timeout(seconds):
                request = await context.read()
        except TimeoutError as error:
            raise HttpError(f"the request took over {seconds:g} seconds to arrive", 408) from error
        if request is EOF:  # grpcio has ended the call itself, and doesn't say why.
            message = f"the call must have a message, of at most {self._limits.largest_body} bytes"
            raise _timeout_of(context) or RequestError(message, ErrorKind.TOO_LARGE)
        return bytes(request)


def _headers_of(context: ServicerContext) -> Headers:
    return [
        (name.encode(), value.encode())
        for name, value in context.invocation_metadata()
        if name in ("authorization", "traceparent")
    ]


def _timeout_of(context: ServicerContext) -> RequestError | None:
    left = context.time_remaining()
    if left is None or left > _DEADLINE_SLACK_SECONDS:
        return None
    return RequestError("the call's deadline has passed", ErrorKind.TIMEOUT)


def _trailers(request_id: bytes, version: bytes = b"") -> tuple[tuple[str, str], ...]:
    own = "x-request-id", request_id.decode()
    return (own, ("x-model-version", version.decode())) if version else (own,)


async def _fail(
    context: ServicerContext, error: RequestError, request_id: bytes, version: bytes = b""
) -> NoReturn:
    details = str(error).encode(errors="backslashreplace")[:_LONGEST_DETAILS]
    await context.abort(
        _CODES.get(error.status, StatusCode.INTERNAL),
        details.decode(errors="ignore"),
        _trailers(request_id, version),
    )
    raise AssertionError("abort always raises")
