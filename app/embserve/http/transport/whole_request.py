"""A faster replacement for uvicorn's request cycle, for inference requests that arrive whole.

uvicorn's cycle needs a task, an event and two checked writes, which cost more than a small
inference. Here the same application runs without a task, so it may await only futures. It must also
send its reply's body in one piece.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any

from starlette.types import ASGIApp, Message, Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from embserve.http.transport.refusals import Headers

CLOSE = (b"connection", b"close")

_log = logging.getLogger("embserve.http")


class WholeRequest:
    """Runs one request. uvicorn's protocol reads and sets the public attributes."""

    more_body = False
    message_event = asyncio.Event()  # Nothing waits on it.

    def __init__(
        self,
        scope: Scope,
        body: bytes,
        transport: asyncio.Transport,
        default_headers: Headers,
        on_response: Callable[[], None],
    ) -> None:
        self.scope = scope
        scope["whole_body"] = body  # An application may take it from here, instead of receiving.
        self.keep_alive = True
        self.disconnected = self.response_started = self.response_complete = False
        self._transport, self._on_response = transport, on_response
        self._default_headers = default_headers
        self._head = b""

    def start(self, app: ASGIApp) -> None:
        self._run: Any = app(self.scope, self._receive, self._send)  # A coroutine.
        self._step()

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
        return {"type": "http.request", "body": self.scope.pop("whole_body", b"")}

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
        if not self.keep_alive:
            self._transport.close()
        self._on_response()


def head(start_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Formats an HTTP message's head. `start_line` must already end in a line break."""
    return b"%b%b\r\n\r\n" % (start_line, b"\r\n".join(map(b": ".join, headers)))
