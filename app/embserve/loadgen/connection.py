"""One HTTP/1.1 connection that sends ready-made requests, one at a time.

A general client costs several times what embserve spends on a request, and would measure itself.
"""

import asyncio
import re
from collections import deque
from typing import Protocol, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from embserve.loadgen.target import error_text

_FRAMING = re.compile(rb"\r\n(content-length|transfer-encoding):", re.IGNORECASE)


class Owner(Protocol):
    """Hears of each request exactly once: that it was `answered`, or that it `failed`."""

    def answered(self, due: float) -> None: ...
    def failed(self, due: float, kind: str, message: str) -> None: ...
    def freed(self, connection: "Connection") -> None: ...
    def lost(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    def __init__(self, owner: Owner) -> None:
        self.due: float | None = None  # Of the request under way.
        self.used_at = 0.0
        self._owner = owner
        self._first_bytes = b""
        self._last_chunk: deque[bytes] = deque(maxlen=1)
        self.on_body = self._last_chunk.append
        self._parser = HttpResponseParser(self)

    def send(self, request: bytes, due: float, now: float) -> None:
        self.due, self.used_at, self._first_bytes = due, now, b""
        self._transport.write(request)

    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def abort(self) -> None:
        """The owner hears nothing more of the request under way."""
        self.due = None
        self._transport.abort()
        self._owner.lost(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._first_bytes = self._first_bytes or data
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self._fail("bad reply", f"the reply isn't HTTP/1.1: {error}")

    def on_message_complete(self) -> None:
        if self.due is None:  # Such as the 408 with which some servers close an idle connection.
            self.abort()
        elif self._parser.get_status_code() >= 200:
            self._report(self.due)
            if self._parser.should_keep_alive():
                self._owner.freed(self)
            else:
                self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        head, ended, _ = self._first_bytes.partition(b"\r\n\r\n")
        if self.due is not None and not exc and ended and not _FRAMING.search(head):
            self._report(self.due)  # A reply of no stated length ends with its connection.
        self._fail("disconnect", "the connection closed before the reply was complete")

    def _report(self, due: float) -> None:
        self.due = None
        if (status := self._parser.get_status_code()) == 200:
            self._owner.answered(due)
        else:
            self._owner.failed(due, f"HTTP {status}", error_text(b"".join(self._last_chunk)))
        self._last_chunk.clear()

    def _fail(self, kind: str, message: str) -> None:
        if self.due is not None:
            self._owner.failed(self.due, kind, message)
        self.abort()
