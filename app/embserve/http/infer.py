"""The infer route, as plain ASGI: one native call in, one out, and no task or timer of its own."""

import asyncio
import json
import logging
from concurrent.futures import ThreadPoolExecutor

from starlette.types import Receive, Scope, Send

from embserve import _native
from embserve.errors import RequestError
from embserve.http.body import Bodies, inflate
from embserve.serving.repository import Served
from embserve.serving.service import Service

Headers = list[tuple[bytes, bytes]]

_log = logging.getLogger("embserve.http")
_LARGEST_ON_LOOP = 256 << 10
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
_JSON_LENGTH = b"inference-header-content-length"


class InferHandler:
    def __init__(self, service: Service, bodies: Bodies) -> None:
        self._stores = service.stores
        self._unrouted = service.unrouted
        self._bodies = bodies
        # Few, since each may hold a whole inflated body that isn't counted yet.
        self._off_loop = ThreadPoolExecutor(2, thread_name_prefix="embserve-codec")

    async def __call__(
        self, target: Served | RequestError, scope: Scope, receive: Receive, send: Send
    ) -> None:
        headers, bodies = dict(scope["headers"]), self._bodies
        stats = target.engine.stats if isinstance(target, Served) else self._unrouted
        with _native.ContextGuard(self._stores, stats, headers.get(b"traceparent", b"")) as guard:
            status, cause, held = 200, "", 0
            try:
                if not isinstance(target, Served):
                    raise target
                declared, limit = int(headers.get(b"content-length", 0)), bodies.largest
                body = await bodies.read(receive, declared, limit)
                held = len(body)
                if not body and b"upgrade" in headers:  # The parser has then skipped the body.
                    raise RequestError("the server speaks only HTTP/1.1: send no Upgrade header")
                encoding = headers.get(b"content-encoding", b"identity").lower()
                if encoding != b"identity":
                    run_in = asyncio.get_running_loop().run_in_executor
                    body = await run_in(self._off_loop, inflate, body, encoding, limit)
                    bodies.hold(len(body) - held)
                    held = len(body)
                json_bytes = (
                    _json_length(headers[_JSON_LENGTH]) if _JSON_LENGTH in headers else len(body)
                )
                reply, reply_headers = await self._answer(target, guard, body, json_bytes, scope)
            except Exception as error:
                refusal = error if isinstance(error, RequestError) else _unexpected(guard)
                status, cause = refusal.status, refusal.cause
                reply, reply_headers = error_reply(refusal)
                # A traceback would tie this frame and its body to the error, until a collection.
                refusal.__traceback__ = None
            finally:
                bodies.release(held)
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
        guard: _native.ContextGuard,
        body: bytes,
        json_bytes: int,
        scope: Scope,
    ) -> tuple[bytes, Headers]:
        engine = served.engine
        if len(body) <= _LARGEST_ON_LOOP:
            call = engine.decode(guard, body, json_bytes)
        else:
            run_in = asyncio.get_running_loop().run_in_executor
            call = await run_in(self._off_loop, engine.decode, guard, body, json_bytes)
        if call.rows:
            await served.batcher.run(call, scope["state"]["caller"])
        if call.answer_bytes <= _LARGEST_ON_LOOP // 4:
            reply, json_bytes = call.reply()
        else:
            run_in = asyncio.get_running_loop().run_in_executor
            reply, json_bytes = await run_in(self._off_loop, call.reply)
        engine.count_labels(call)
        return reply, [_BINARY, (_JSON_LENGTH, b"%d" % json_bytes)] if json_bytes else [_JSON]


def error_reply(error: RequestError) -> tuple[bytes, Headers]:
    headers = [_JSON, (b"retry-after", b"1")] if error.status == 503 else [_JSON]
    return json.dumps({"error": str(error)}).encode(), headers


def _json_length(header: bytes) -> int:
    if not header.isdigit() or len(header) > 18 or int(header) == 0:
        message = "Inference-Header-Content-Length must be the length of the body's leading JSON"
        raise RequestError(message, 400, "malformed")
    return int(header)


def _unexpected(guard: _native.ContextGuard) -> RequestError:
    _log.exception("a request failed", extra={"request_id": guard.request_id.decode()})
    return RequestError("the server failed; its log tells why, by X-Request-Id", 500, "internal")
