"""A faster replacement for uvicorn's request cycle, for ordinary inference requests.

uvicorn's cycle needs a task, an event and two checked writes, which cost more than a small
inference. Here a whole body is first offered to a shortcut, which answers natively. Otherwise the
application runs without a task, so it may await only futures, and must send its reply in one piece.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any

from starlette.types import ASGIApp, Message, Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from embserve.http.transport.infer_paths import Route
from embserve.http.transport.refusals import Headers
from embserve.http.transport.reply import reply_to
from embserve.serving.link import Exchange

CLOSE = (b"connection", b"close")
# Reading pauses while this much of a body waits for the application.
_MOST_UNREAD_BYTES = 256 << 10

# Takes a route, a whole body and their request, and returns whether it will answer the request. If
# so, it makes the request a `DirectRequest` of the link.
Shortcut = Callable[[Route, bytes, "QuickRequest"], bool]

_log = logging.getLogger("embserve.http")


class QuickRequest:
    """Runs one request. uvicorn's protocol reads and sets the public attributes."""

    # Setting these for each request would cost more than reading them from the class.
    message_event = asyncio.Event()  # A request that has to wait for its body gets its own.
    keep_alive = more_body = True
    disconnected = response_started = response_complete = has_follower = False
    _unread = 0

    def __init__(
        self,
        scope: Scope,
        transport: asyncio.Transport,
        flow: FlowControl,
        default_headers: Headers,
        on_response: Callable[[], None],
    ) -> None:
        self.scope = scope
        self.transport, self._flow, self._on_response = transport, flow, on_response
        self.default_headers = default_headers
        self._chunks: list[bytes] = []

    @property
    def has_unread(self) -> bool:
        return self._unread > 0

    def offer(self, shortcut: Shortcut, route: Route) -> bool:
        """Returns whether the shortcut has taken the request. All of the body must have arrived."""
        if is_taken := shortcut(route, b"".join(self._chunks), self):
            self._chunks.clear()
            if self._unread > _MOST_UNREAD_BYTES:
                self._flow.resume_reading()
        return is_taken

    def start(self, app: ASGIApp) -> None:
        self._run: Any = app(self.scope, self._receive, self._send)  # A coroutine.
        self._step()

    def take(self, chunk: bytes) -> None:
        if not self.response_complete:
            # A chunked body can have thousands of chunks in one read, so they are joined later.
            self._chunks.append(chunk)
            self._unread += len(chunk)
            if self._unread > _MOST_UNREAD_BYTES:
                self._flow.pause_reading()

    def finish(self, exchange: Exchange) -> None:
        try:
            self._respond(*reply_to(exchange, self.scope["state"]["caller"]))
        except Exception as error:
            self.fail(error)

    def _respond(self, status: int, headers: Headers, body: bytes) -> None:
        if self.disconnected:
            return
        headers = self.default_headers + headers
        if not self.keep_alive:
            headers.append(CLOSE)
        self.transport.writelines((head(STATUS_LINE[status], headers), body))
        self.response_started = self.response_complete = True
        self._chunks.clear()
        if not self.keep_alive:
            self.transport.close()
        self._on_response()

    def fail(self, error: BaseException) -> None:
        """Closes the connection without a reply."""
        _log.error("a request failed", exc_info=error)
        self.transport.close()

    def _step(self, _ended: object = None) -> None:
        try:
            awaited: asyncio.Future[Any] = self._run.send(None)
        except StopIteration:
            pass
        except BaseException as error:
            self.fail(error)
        else:
            awaited.add_done_callback(self._step)

    async def _receive(self) -> Message:
        while self.more_body and not (self._chunks or self.disconnected):
            self.message_event = asyncio.Event()
            await self.message_event.wait()
        if self.disconnected:
            return {"type": "http.disconnect"}
        body, self._chunks, self._unread = b"".join(self._chunks), [], 0
        self._flow.resume_reading()
        return {"type": "http.request", "body": body, "more_body": self.more_body}

    async def _send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message["status"], message["headers"]
        else:
            self._respond(*self._start, message["body"])


def head(start_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Formats an HTTP message's head. `start_line` must already end in a line break."""
    return b"%b%b\r\n\r\n" % (start_line, b"\r\n".join(map(b": ".join, headers)))
