"""The inference routes, as plain ASGI: one native call in, one out, and no task or timer."""

import asyncio
import json
import logging
import re
from functools import lru_cache

from starlette.types import Receive, Scope, Send

from embserve import _native
from embserve.errors import RequestError
from embserve.http.body import JSON_LENGTH, Bodies, json_length
from embserve.serving.batcher import Caller, overloaded
from embserve.serving.served import Served
from embserve.serving.service import Service

Headers = list[tuple[bytes, bytes]]

_log = logging.getLogger("embserve.http")
_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?")
_PREDICT_PATH = re.compile(r"/v1/models/([^/]+)(?:/versions/([^/]+))?:predict")
_LARGEST_ON_LOOP = 256 << 10
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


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
            status, cause = 200, ""
            try:
                if not isinstance(target, Served):
                    raise target
                caller = scope["state"]["caller"]
                reply, reply_headers = await self._answer(
                    target, predicts, guard, headers, receive, caller
                )
            except Exception as error:
                refusal = error if isinstance(error, RequestError) else _unexpected(guard)
                status, cause = refusal.status, refusal.cause
                reply, reply_headers = error_reply(refusal)
                # A traceback would tie this frame and its body to the error, until a collection.
                refusal.__traceback__ = None
            del target  # A caller that is slow to read mustn't keep an old version in memory.
            reply_headers += (
                (b"content-length", b"%d" % len(reply)),
                (b"x-request-id", guard.request_id),
            )
            await send({"type": "http.response.start", "status": status, "headers": reply_headers})
            await send({"type": "http.response.body", "body": reply})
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
        engine, bodies, body = served.engine, self._bodies, b""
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
            json_bytes = None if predicts else len(body)
            if JSON_LENGTH in headers and not predicts:
                json_bytes = json_length(headers[JSON_LENGTH])
            if len(body) <= _LARGEST_ON_LOOP:
                call = engine.decode(guard, body, json_bytes)
            else:
                run_in = asyncio.get_running_loop().run_in_executor
                call = await run_in(served.codec, engine.decode, guard, body, json_bytes)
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
            bodies.release(owner, len(body))
        return reply, [_BINARY, (JSON_LENGTH, b"%d" % json_bytes)] if json_bytes else [_JSON]


def error_reply(error: RequestError) -> tuple[bytes, Headers]:
    headers = [_JSON, *_HEADERS_BY_STATUS.get(error.status, ())]
    return json.dumps({"error": str(error)}).encode(), headers


def _unexpected(guard: _native.ContextGuard) -> RequestError:
    _log.exception("a request failed", extra={"request_id": guard.request_id.decode()})
    return RequestError("the server failed; its log tells why, by X-Request-Id", 500, "internal")
