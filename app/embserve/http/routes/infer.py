"""The inference routes, as plain ASGI: one native call in, one out, and no task or timer."""

import asyncio
import re
from functools import lru_cache

from starlette.types import Receive, Scope, Send

from embserve import _native
from embserve.errors import RequestError
from embserve.http.transport.body import JSON_LENGTH, Bodies, json_length
from embserve.http.transport.refusals import JSON, Headers, error_reply, refusal_for
from embserve.serving.batcher import Caller, overloaded
from embserve.serving.served import Served
from embserve.serving.service import Service

_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?")
_PREDICT_PATH = re.compile(r"/v1/models/([^/]+)(?:/versions/([^/]+))?:predict")
_LARGEST_ON_LOOP = 256 << 10
_BINARY = (b"content-type", b"application/octet-stream")


@lru_cache(maxsize=256)
def infer_route(path: str) -> tuple[str, str | None, bool] | None:
    """For a path of the infer handler: the model, its version, and whether it is `:predict`."""
    named = _INFER_PATH.fullmatch(path) or _PREDICT_PATH.fullmatch(path)
    return (named[1], named[2], named.re is _PREDICT_PATH) if named else None


class InferHandler:
    def __init__(self, service: Service, bodies: Bodies) -> None:
        self._stores = service.stores
        self._unrouted = service.unrouted
        self._bodies = bodies
        self._most_open = service.settings.max_open_requests
        self._longest_wait_ns = service.settings.max_queue_seconds * 1e9

    async def __call__(
        self,
        target: Served | RequestError,
        predicts: bool,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """Nothing may be awaited between finding the target and this, or it could be retired."""
        headers = dict(scope["headers"])
        stats = target.engine.stats if isinstance(target, Served) else self._unrouted
        with _native.ContextGuard(self._stores, stats, headers.get(b"traceparent", b"")) as guard:
            status, cause, caller = 200, "", scope["state"]["caller"]
            try:
                if not isinstance(target, Served):
                    raise target
                reply, reply_headers = await self._answer(
                    target, predicts, guard, headers, receive, caller
                )
            except Exception as error:
                refusal = refusal_for(error, guard.request_id, stats.model)
                status, cause = refusal.status, refusal.cause
                reply, reply_headers = error_reply(refusal)
                # A traceback would tie this frame and its body to the error, until a collection.
                refusal.__traceback__ = None
                if status == 422 and isinstance(target, Served):
                    target.engine.suspect = True  # Its own weights may be what isn't finite.
            del target  # A caller that is slow to read mustn't keep an old version in memory.
            caller.reply_bytes = size = len(reply)
            reply_headers += (b"content-length", b"%d" % size), (b"x-request-id", guard.request_id)
            # This waits if the caller hasn't read an earlier reply on the connection.
            self._bodies.charge(stats.model, size)
            try:
                await send(
                    {"type": "http.response.start", "status": status, "headers": reply_headers}
                )
                await send({"type": "http.response.body", "body": reply})
            finally:
                self._bodies.release(stats.model, size)
            guard.close(status, cause)

    async def _answer(
        self,
        served: Served,
        predicts: bool,
        guard: _native.ContextGuard,
        headers: dict[bytes, bytes],
        receive: Receive,
        caller: Caller,
    ) -> tuple[bytes, Headers]:
        engine, bodies, held = served.engine, self._bodies, 0
        # Before the body is read, so that refusing takes little from what is accepted.
        if served.open and (
            served.open >= self._most_open
            or served.batcher.longest_wait_ns() > self._longest_wait_ns
        ):
            raise overloaded(f"model {engine.name!r} has too much work waiting")
        caller.model = owner = engine.name
        served.open += 1
        try:
            body = await bodies.read(owner, headers, receive, bodies.largest, served.codec)
            held = len(body)
            json_bytes = None if predicts else held
            if JSON_LENGTH in headers and not predicts:
                json_bytes = json_length(headers[JSON_LENGTH])
            if len(body) <= _LARGEST_ON_LOOP:
                call = engine.decode(guard, body, json_bytes)
            else:
                run_in = asyncio.get_running_loop().run_in_executor
                call = await run_in(served.codec, engine.decode, guard, body, json_bytes)
            # A tiny request can ask for a large reply, so its room is taken before it runs.
            bodies.hold(owner, expected := call.expected_bytes, held)
            held += expected
            if call.rows:
                await served.batcher.run(call, caller)
            if call.answer_bytes <= _LARGEST_ON_LOOP // 4:
                reply, json_bytes = call.reply()
            else:
                run_in = asyncio.get_running_loop().run_in_executor
                reply, json_bytes = await run_in(served.codec, call.reply)
            engine.count_labels(call)
        finally:
            served.open -= 1
            bodies.release(owner, held)
        return reply, [_BINARY, (JSON_LENGTH, b"%d" % json_bytes)] if json_bytes else [JSON]
