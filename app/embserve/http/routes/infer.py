"""The inference routes, in plain ASGI. They pass each request to the engine, and need no torch.

They create no asyncio task or timer, because HTTP overhead is most of a small request's cost.
"""

from starlette.types import Receive, Scope, Send

from embserve.errors import RequestError
from embserve.http.access import Access
from embserve.http.transport.body import ENCODING, JSON_LENGTH, BodyReader, json_length, stated_size
from embserve.http.transport.infer_paths import Route
from embserve.http.transport.refusals import JSON, error_reply, refusal_for
from embserve.serving.caller import Caller
from embserve.serving.link import Exchange, Link, Operation

_BINARY = (b"content-type", b"application/octet-stream")
_LARGEST_BODY_UNASKED = 64 << 10
_OPERATIONS = {operation.name.lower(): operation for operation in Operation}


class InferHandler:
    def __init__(self, link: Link, access: Access, largest_body: int) -> None:
        self._link, self._access, self._limit = link, access, largest_body

    async def __call__(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        link, caller, headers = self._link, scope["state"]["caller"], dict(scope["headers"])
        model, version, operation = route
        traceparent, json_bytes = headers.get(b"traceparent", b""), 0
        if refusal := self._access.refusal(operation, scope):
            exchange = link.refuse(refusal, traceparent)
            await exchange.heard
        else:
            body, size, problem = None, 0, None
            try:
                size = stated_size(headers, self._limit)
                if JSON_LENGTH in headers and operation == "infer":
                    json_bytes = json_length(headers[JSON_LENGTH])
                # In overload, a large body is copied to the engine only once that has admitted it.
                is_likely_refused = size > _LARGEST_BODY_UNASKED and link.pacer.is_refusing
                if size and ENCODING not in headers and not is_likely_refused:
                    body = scope.pop("whole_body", None)
            except RequestError as error:
                problem = error
            exchange = link.ask(
                _OPERATIONS[operation], model, version, traceparent, size, json_bytes, body
            )
            del body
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

        if exchange.error:
            refusal = refusal_for(exchange.error, exchange.request_id, exchange.model)
            # The traceback would keep the body in memory until the next garbage collection.
            exchange.error.__traceback__ = None
            status, (reply, reply_headers) = refusal.status, error_reply(refusal)
        elif exchange.json_bytes:
            status, reply = 200, exchange.body
            reply_headers = [_BINARY, (JSON_LENGTH, b"%d" % exchange.json_bytes)]
        else:
            status, reply, reply_headers = 200, exchange.body, [JSON]
        size = len(reply)
        reply_headers += (b"content-length", b"%d" % size), (b"x-request-id", exchange.request_id)
        caller.model, caller.reply_bytes = exchange.model, size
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
