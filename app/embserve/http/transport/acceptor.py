"""Accepts connections, in place of the event loop's own server.

That server accepts one connection in each turn of the loop, so under load a new caller waits while
old ones are answered hundreds of times. And when processes share a listening socket, whichever
wakes first takes a whole burst, and keep-alive callers then stay on that one process.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, MutableSequence
from contextlib import suppress

_MOST_IN_A_TURN = 64
# How long a process that has more than its share leaves new connections to the others.
_YIELD_SECONDS = 0.002
_SECONDS_WITHOUT_FILES = 0.1
ABSENT = 2**30  # The count of a process that accepts nothing.


class Acceptor:
    def __init__(
        self,
        listener: socket.socket,
        set_up: Callable[[socket.socket], Awaitable[object]],
        count_open: Callable[[], int],
        counts: MutableSequence[int],
        place: int,
    ) -> None:
        """`counts` has each process's open connections, and this one keeps its own at `place`."""
        self.arriving: set[asyncio.Task[None]] = set()  # Accepted, but not set up yet.
        self._listener, self._set_up, self._count_open = listener, set_up, count_open
        self._counts, self._place = counts, place
        self._allowance = 1
        self._resuming: asyncio.TimerHandle | None = None
        self._is_closed = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept_share)
        self.recount()

    def close(self) -> None:
        """Closes the socket, after accepting the connections that closing would reset."""
        self._is_closed = True
        self._loop.remove_reader(self._listener.fileno())
        if self._resuming:
            self._resuming.cancel()
        with suppress(OSError):
            all(self._accept() for _ in range(socket.SOMAXCONN))
        self._listener.close()
        self.recount()

    def recount(self) -> None:
        count = self._count_open() + len(self.arriving)
        self._counts[self._place] = ABSENT if self._is_closed else count

    def _accept_share(self) -> None:
        try:
            for _ in range(_MOST_IN_A_TURN):
                own = self._counts[self._place]
                if own - own // 8 > min(self._counts):
                    return self._pause(_YIELD_SECONDS)
                if not self._accept():
                    return None
        except OSError:
            self._pause(_SECONDS_WITHOUT_FILES)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._resuming = self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        """Whatever still waits has been left by a process that is busy, so this one takes more."""
        self._loop.add_reader(self._listener.fileno(), self._accept_share)
        with suppress(OSError):
            has_more = all(self._accept() for _ in range(self._allowance))
            self._allowance = min(2 * self._allowance, _MOST_IN_A_TURN) if has_more else 1

    def _accept(self) -> bool:
        """Returns whether a connection was waiting."""
        try:
            accepted, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        task = self._loop.create_task(self._arrive(accepted))
        self.arriving.add(task)
        self.recount()
        return True

    async def _arrive(self, accepted: socket.socket) -> None:
        try:
            with suppress(OSError):  # The caller has left, or has failed the TLS handshake.
                await self._set_up(accepted)
        finally:
            self.arriving.discard(asyncio.current_task())
            self.recount()
