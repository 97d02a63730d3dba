"""One HTTP/1.1 connection that sends pre-encoded requests, one at a time.

A general HTTP client spends several times longer on a request than embserve, and would skew tests.
"""

import asyncio
import re
from collections import deque
from time import monotonic
from typing import Protocol, cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from embserve.loadgen.recorder import Recorder
from embserve.loadgen.target import error_text

_FRAMING = re.compile(rb"\r\n(content-length|transfer-encoding):", re.IGNORECASE)


class Owner(Protocol):
    def freed(self, connection: "Connection") -> None: ...
    def lost(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    """Records each request exactly once, as an answer or an error, unless it is aborted."""

    def __init__(self, owner: Owner, recorder: Recorder) -> None:
        self.due: float | None = None  # When the current request was due, or None if there is none.
        self.used_at = 0.0
        self._owner, self._recorder = owner, recorder
        self._request = self._first_bytes = b""
        self._last_chunk: deque[bytes] = deque(maxlen=1)
        self.on_body = self._last_chunk.append
        self._parser = HttpResponseParser(self)

    def send(self, request: bytes, due: float, now: float) -> None:
        self.due, self.used_at, self._request, self._first_bytes = due, now, request, b""
        self._transport.write(request)

    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def abort(self) -> None:
        """Closes the connection, without recording the current request."""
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
        if self.due is None:  # An unasked reply, such as a 408 that closes an idle connection.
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
            self._report(self.due)  # Without a stated length, the close marks the reply's end.
        self._fail("disconnect", "the connection closed before the reply was complete")

    def _report(self, due: float) -> None:
        self.due = None
        if (status := self._parser.get_status_code()) == 200:
            self._recorder.answer(due, monotonic(), self._request)
        else:
            self._recorder.error(due, f"HTTP {status}", error_text(b"".join(self._last_chunk)))
        self._last_chunk.clear()

    def _fail(self, kind: str, message: str) -> None:
        if self.due is not None:
            self._recorder.error(self.due, kind, message)
        self.abort()
