"""Wraps the transport that requests write replies to, so that the connection controls closing."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

_SLICE_BYTES = 64 << 10


class Outlet:
    """Writes straight to the transport, but calls the given `close` instead of closing it."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.write: Callable[[bytes], None] = transport.write
        self.writelines: Callable[[Iterable[bytes]], None] = transport.writelines
        self.is_closing, self.close = transport.is_closing, close
        self._transport = transport

    def shut(self) -> None:
        """Discards all later writes."""
        self.write, self.writelines = (lambda _: None), (lambda _: None)

    def close_when_sent(self) -> None:
        self._transport.close()

    def resume(self) -> None:
        """Called when the transport has room again."""

    def release(self) -> None:
        """Breaks the outlet's reference cycles. Call it when the connection is lost."""
        self.shut()
        self.close = self._transport.close


class TlsOutlet(Outlet):
    """Writes a reply in slices, and only while the transport has room.

    A TLS transport accepts one large write whole, and then reports an empty buffer. Without slices,
    an unsent reply would escape both the byte budget and the transfer timeout.
    """

    def __init__(
        self, transport: asyncio.Transport, close: Callable[[], None], is_full: Callable[[], bool]
    ) -> None:
        super().__init__(transport, close)
        transport.set_write_buffer_limits(_SLICE_BYTES)
        self.write, self.writelines = lambda part: self._queue([part]), self._queue
        self._is_full, self._closes = is_full, False
        self._unsent: deque[memoryview] = deque()

    def close_when_sent(self) -> None:
        self._closes = True
        self.resume()

    def resume(self) -> None:
        while self._unsent and not (self._is_full() or self.is_closing()):
            part = self._unsent.popleft()
            if len(part) > _SLICE_BYTES:
                self._unsent.appendleft(part[_SLICE_BYTES:])
            self._transport.write(part[:_SLICE_BYTES].tobytes())
        if self._closes and not self._unsent:
            self._transport.close()

    def release(self) -> None:
        super().release()
        self._unsent.clear()

    def _queue(self, parts: Iterable[bytes]) -> None:
        self._unsent.extend(map(memoryview, parts))
        self.resume()
