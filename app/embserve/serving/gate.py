"""Holds requests back before they are decoded, while an update changes what decoding reads.

A request is decoded before it is queued. Pausing the queue alone would therefore let ids from the
old weights meet the new rows, and would let a decode read a catalog while it changes.
"""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from embserve.errors import timed_out

_POLL_SECONDS = 0.0005


class Gate:
    """A request counts itself in `inside` and only then reads `is_shut`, on the event loop.

    The thread that shuts the gate does the opposite, so one of the two always sees the other.
    """

    def __init__(self, stopping: threading.Event) -> None:
        self.inside = 0
        self.is_shut = False
        self._stopping = stopping

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._opened: asyncio.Future[None] = self._loop.create_future()

    async def wait(self, seconds: float | None = None) -> None:
        """Waits outside until the gate is open, or raises. The caller is counted in `inside`."""
        started = time.monotonic()
        while self.is_shut:
            left = None if seconds is None else started + seconds - time.monotonic()
            if left is not None and left <= 0:
                raise timed_out()
            self.inside -= 1
            try:
                # A request may run without a task, which `asyncio.timeout` would need.
                await asyncio.wait([self._opened], timeout=left)
            finally:
                self.inside += 1

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Counts the block as inside. Inference does the same by hand, which is quicker."""
        self.inside += 1
        try:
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
            self._loop.call_soon_threadsafe(self._wake_waiters)

    def _wake_waiters(self) -> None:
        self._opened.set_result(None)
        self._opened = self._loop.create_future()
