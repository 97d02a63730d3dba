"""A faster replacement for uvicorn's request cycle, for ordinary inference requests.

uvicorn's cycle needs a task, an event and two checked writes, which cost more than a small
inference. Here the same application runs without a task, so it may await only futures. It must also
send its reply's body in one piece.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any

from starlette.types import ASGIApp, Message, Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from embserve.http.transport.refusals import Headers

CLOSE = (b"connection", b"close")
# Reading pauses while this much of a body waits for the application.
_MOST_UNREAD_BYTES = 256 << 10

_log = logging.getLogger("embserve.http")


class QuickRequest:
    """Runs one request. uvicorn's protocol reads and sets the public attributes."""

    message_event = asyncio.Event()  # A request that has to wait for its body gets its own.

    def __init__(
        self,
        scope: Scope,
        transport: asyncio.Transport,
        flow: FlowControl,
        default_headers: Headers,
        on_response: Callable[[], None],
    ) -> None:
        self.scope = scope
        self.keep_alive = self.more_body = True
        self.disconnected = self.response_started = self.response_complete = False
        self._transport, self._flow, self._on_response = transport, flow, on_response
        self._default_headers = default_headers
        self._chunks: list[bytes] = []
        self._unread, self._head = 0, b""

    def start(self, app: ASGIApp) -> None:
        if not self.more_body:  # The application may take the body from here, without receiving.
            self.scope["whole_body"] = self._read()
        self._run: Any = app(self.scope, self._receive, self._send)  # A coroutine.
        self._step()

    def take(self, chunk: bytes) -> None:
        if not self.response_complete:
            # A chunked body can have thousands of chunks in one read, so they are joined later.
            self._chunks.append(chunk)
            self._unread += len(chunk)
            if self._unread > _MOST_UNREAD_BYTES:
                self._flow.pause_reading()

    def _read(self) -> bytes:
        chunks, self._chunks, self._unread = self._chunks, [], 0
        return b"".join(chunks)

    def _step(self, _ended: object = None) -> None:
        try:
            awaited: asyncio.Future[Any] = self._run.send(None)
        except StopIteration:
            pass
        except BaseException:
            _log.exception("a request failed")
            self._transport.close()
        else:
            awaited.add_done_callback(self._step)

    async def _receive(self) -> Message:
        while self.more_body and not (self._chunks or self.disconnected):
            self.message_event = asyncio.Event()
            await self.message_event.wait()
        if self.disconnected:
            return {"type": "http.disconnect"}
        body = self.scope.pop("whole_body", None) or self._read()
        self._flow.resume_reading()
        return {"type": "http.request", "body": body, "more_body": self.more_body}

    async def _send(self, message: Message) -> None:
        if self.disconnected:
            return
        if not self.response_started:
            self.response_started = True
            headers = self._default_headers + message["headers"]
            if not self.keep_alive:
                headers.append(CLOSE)
            self._head = head(STATUS_LINE[message["status"]], headers)
            return
        self._transport.writelines((self._head, message["body"]))
        self.response_complete = True
        self._chunks.clear()
        self.scope.pop("whole_body", None)
        if not self.keep_alive:
            self._transport.close()
        self._on_response()


def head(start_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Formats an HTTP message's head. `start_line` must already end in a line break."""
    return b"%b%b\r\n\r\n" % (start_line, b"\r\n".join(map(b": ".join, headers)))
