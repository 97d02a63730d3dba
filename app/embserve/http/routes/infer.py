"""The inference routes, in plain ASGI. They create no asyncio task or timer, because HTTP overhead
is most of a small request's cost."""

from starlette.types import Receive, Scope, Send

from embserve import _native
from embserve.errors import RequestError
from embserve.http.transport.body import JSON_LENGTH, json_length, read_body
from embserve.http.transport.refusals import JSON, error_reply, refusal_for
from embserve.serving.served import Served
from embserve.serving.service import Service

_BINARY = (b"content-type", b"application/octet-stream")


class InferHandler:
    def __init__(self, service: Service, largest_body: int) -> None:
        self._stores, self._unrouted = service.stores, service.unrouted
        self._admission, self._budget = service.admission, service.admission.budget
        self._limit = largest_body

    async def __call__(
        self,
        target: Served | RequestError,
        operation: str,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """Await nothing between finding `target` and this call, or the version could be retired."""
        headers = dict(scope["headers"])
        stats = target.engine.decoder.stats if isinstance(target, Served) else self._unrouted
        with _native.ContextGuard(self._stores, stats, headers.get(b"traceparent", b"")) as guard:
            status, cause, caller = 200, "", scope["state"]["caller"]
            lease = body = None
            try:
                if not isinstance(target, Served):
                    raise target
                with self._admission.lease(target, caller) as lease:
                    body = await read_body(headers, receive, self._limit, lease, target.codec)
                    json_bytes = None
                    if operation == "infer":
                        stated = headers.get(JSON_LENGTH)
                        json_bytes = len(body) if stated is None else json_length(stated)
                    if operation == "recommend":
                        reply = await lease.recommend(guard, body)
                    else:
                        reply, json_bytes = await lease.answer(guard, body, json_bytes)
                reply_headers = [JSON]
                if json_bytes:
                    reply_headers = [_BINARY, (JSON_LENGTH, b"%d" % json_bytes)]
            except Exception as error:
                refusal = refusal_for(error, guard.request_id, stats.model)
                status, cause = refusal.status, refusal.kind
                reply, reply_headers = error_reply(refusal)
                # The traceback would keep the body in memory until the next garbage collection.
                refusal.__traceback__ = None
            # A client that reads slowly mustn't keep its body or a retired version in memory.
            del target, lease, body
            caller.reply_bytes = size = len(reply)
            reply_headers += (b"content-length", b"%d" % size), (b"x-request-id", guard.request_id)
            # Sending waits if the caller hasn't read an earlier reply on this connection.
            self._budget.charge(stats.model, size)
            try:
                await send(
                    {"type": "http.response.start", "status": status, "headers": reply_headers}
                )
                await send({"type": "http.response.body", "body": reply})
            finally:
                self._budget.release(stats.model, size)
            guard.close(status, cause)
