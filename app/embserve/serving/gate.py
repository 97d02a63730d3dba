"""Holds requests back before they are decoded, while an update changes what decoding reads.

A request is decoded before it is queued. Pausing the queue alone would therefore let ids from the
old weights meet the new rows, and would let a decode read a catalog while it changes.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

_POLL_SECONDS = 0.0005


class Gate:
    """A request counts itself in `inside` and only then reads `is_shut`, on the event loop.

    The thread that shuts the gate does the opposite, so one of the two always sees the other.
    """

    def __init__(self, stopping: threading.Event) -> None:
        self.inside = 0
        self.is_shut = False
        self._stopping = stopping
        self._opened = asyncio.Event()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()

    async def wait(self) -> None:
        """Waits outside until the gate is open. The caller is counted in `inside`."""
        while self.is_shut:
            self._opened.clear()
            self.inside -= 1
            try:
                await self._opened.wait()
            finally:
                self.inside += 1

    @asynccontextmanager
    async def passed(self) -> AsyncIterator[None]:
        """Counts the block as inside. Inference does the same by hand, which is quicker."""
        self.inside += 1
        try:
            await self.wait()
            yield
        finally:
            self.inside -= 1

    @contextmanager
    def shut(self) -> Iterator[None]:
        """Waits until no request is inside. Only one thread may call it, and not the loop's."""
        self.is_shut = True
        try:
            while self.inside and not self._stopping.wait(_POLL_SECONDS):
                pass
            yield
        finally:
            self.is_shut = False
            self._loop.call_soon_threadsafe(self._opened.set)
