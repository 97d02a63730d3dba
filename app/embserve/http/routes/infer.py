"""The inference routes. They pass each request to the engine, and need no torch.

They create no asyncio task or timer, because HTTP overhead is most of a small request's cost. The
usual request takes `shortcut`, and the rest go through ASGI.
"""

from functools import partial

from starlette.types import Receive, Scope, Send

from embserve.errors import RequestError
from embserve.http.access import Access
from embserve.http.transport.body import ENCODING, JSON_LENGTH, BodyReader, json_length, stated_size
from embserve.http.transport.infer_paths import Route
from embserve.http.transport.quick_request import QuickRequest
from embserve.http.transport.reply import reply_to
from embserve.serving.caller import Caller
from embserve.serving.link import Exchange, Link, Operation

_LARGEST_BODY_UNASKED = 64 << 10
_OPERATIONS = {operation.name.lower(): operation for operation in Operation}


class InferHandler:
    def __init__(self, link: Link, access: Access, largest_body: int) -> None:
        self._link, self._access, self._limit = link, access, largest_body

    def shortcut(self, route: Route, body: bytes, request: QuickRequest) -> bool:
        """Takes a request whose body has arrived whole, unless it needs more than passing on."""
        link, scope, size = self._link, request.scope, len(body)
        headers = dict(scope["headers"])
        model, version, operation = route
        if (
            not 0 < size <= self._limit
            or ENCODING in headers
            # In overload, a large body is copied to the engine only once that has admitted it.
            or (size > _LARGEST_BODY_UNASKED and link.pacer.is_refusing)
            or self._access.refusal(operation, scope)
        ):
            return False
        try:
            json_bytes = _json_bytes(operation, headers)
        except RequestError:
            return False
        traceparent, caller = headers.get(b"traceparent", b""), scope["state"]["caller"]
        ticket = link.ask_directly(
            request, _OPERATIONS[operation], model, version, traceparent, json_bytes, body
        )
        caller.on_leave = partial(link.abandon, ticket)
        caller.model, caller.reply_bytes = model.decode(), 0
        return True

    async def __call__(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        link, caller, headers = self._link, scope["state"]["caller"], dict(scope["headers"])
        model, version, operation = route
        traceparent, json_bytes = headers.get(b"traceparent", b""), 0
        if refusal := self._access.refusal(operation, scope):
            exchange = link.refuse(refusal, traceparent)
            await exchange.heard
        else:
            size, problem = 0, None
            try:
                size = stated_size(headers, self._limit)
                json_bytes = _json_bytes(operation, headers)
            except RequestError as error:
                problem = error
            exchange = link.ask(
                _OPERATIONS[operation], model, version, traceparent, size, json_bytes, None
            )
            try:
                if problem:
                    raise problem
                await caller.watch(exchange.heard)
                if not exchange.has_ended:
                    await self._pass_body(exchange, caller, headers, receive)
            except Exception as error:
                link.abort(exchange, error)
                if not exchange.has_ended:
                    await exchange.heard

        status, reply_headers, reply = reply_to(exchange, caller)
        size = len(reply)
        # Sending waits if the caller hasn't read an earlier reply on this connection.
        if is_behind := caller.is_behind:
            link.hold(exchange.model, size)
        try:
            await send({"type": "http.response.start", "status": status, "headers": reply_headers})
            await send({"type": "http.response.body", "body": reply})
        finally:
            if is_behind:
                link.hold(exchange.model, -size)

    async def _pass_body(
        self, exchange: Exchange, caller: Caller, headers: dict[bytes, bytes], receive: Receive
    ) -> None:
        """Reads each chunk only once the engine has taken the last, so no body piles up here."""
        reader = BodyReader(headers, receive, self._limit)
        while not exchange.has_ended:
            self._link.more(exchange, await reader.read(), reader.has_ended)
            await caller.watch(exchange.heard)


def _json_bytes(operation: str, headers: dict[bytes, bytes]) -> int:
    is_stated = JSON_LENGTH in headers and operation == "infer"
    return json_length(headers[JSON_LENGTH]) if is_stated else 0
