"""A shard's ASGI application, whose lookups and searches only its front end may ask for.

Lookups run on the event loop, and large ones also use the native thread pool. Each request is
already a batch, so a queue with workers would only add two thread switches.
"""

import asyncio
import re

from starlette.types import Receive, Scope, Send

from embserve import _native
from embserve.cluster.messages import UPDATE_HEADER
from embserve.cluster.shard import Shard
from embserve.errors import ErrorKind, RequestError
from embserve.http.access import Access
from embserve.http.transport.body import JSON_LENGTH, json_length, read_body
from embserve.http.transport.refusals import Headers, error_reply, refusal_for

_PATH = re.compile(r"/v2/models/([^/]+)/(infer|search)")
_UPDATE = UPDATE_HEADER.encode()
# A shard needs no size limit, since it reads only bodies from the front end, which has its own.
ANY_SIZE = 1 << 40


class ShardApp:
    def __init__(self, shard: Shard, access: Access) -> None:
        self._shard, self._access = shard, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _native.ContextGuard(self._shard.stores, self._shard.stats, b"") as guard:
            status, cause = 200, ""
            try:
                reply, headers = await self._answer(guard, scope, receive)
            except Exception as error:
                refusal = refusal_for(error, guard.request_id)
                status, cause = refusal.status, refusal.kind
                reply, headers = error_reply(refusal)
            headers += (b"content-length", b"%d" % len(reply)), (b"x-request-id", guard.request_id)
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": reply})
            guard.close(status, cause)

    async def _answer(
        self, guard: _native.ContextGuard, scope: Scope, receive: Receive
    ) -> tuple[bytes, Headers]:
        if self._access.refusal("infer", scope):
            raise RequestError("a shard answers only its own front end", ErrorKind.UNAUTHORIZED)
        headers = dict(scope["headers"])
        named, update = _PATH.fullmatch(scope["path"]), headers.get(_UPDATE, b"")
        if not named or not update.isdigit():
            raise RequestError(f"a shard takes only inference requests, with {UPDATE_HEADER}")
        body = await read_body(headers, receive, ANY_SIZE)
        part = self._shard.find(named[1])
        if named[2] == "search":
            return await asyncio.to_thread(part.search, body, int(update)), []
        json_bytes = json_length(headers.get(JSON_LENGTH, b""))
        reply, json_bytes = part.answer(guard, body, json_bytes, int(update))
        return reply, [(JSON_LENGTH, b"%d" % json_bytes)]
