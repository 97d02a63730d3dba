"""The state of one client that transports share with the serving layer. It needs no torch."""

import asyncio
from collections.abc import Callable

from embserve.errors import ErrorKind, RequestError


class Caller:
    """One connection, which runs one request at a time. Use it only on the event loop."""

    __slots__ = ("_waiting", "gone", "is_behind", "model", "on_leave", "reply_bytes")

    def __init__(self) -> None:
        self.gone = False
        self.is_behind = False  # Whether the connection has replies that it hasn't read.
        self.model = ""  # The model of the last reply, whose budget pays for unsent replies.
        self.reply_bytes = 0  # The last reply stays in memory until all of it has been sent.
        # Aborts a request that nothing awaits, when its caller disconnects.
        self.on_leave: Callable[[RequestError], None] | None = None
        self._waiting: asyncio.Future[None] | None = None

    def watch(self, future: asyncio.Future[None]) -> asyncio.Future[None]:
        """Returns the future, which from now on fails if the caller leaves."""
        self._waiting = future
        if self.gone:
            self.leave()
        return future

    def leave(self) -> None:
        """Records that the connection has closed, and fails its request if one is waiting."""
        self.gone = True
        waiting, self._waiting = self._waiting, None
        if waiting and not waiting.done():
            waiting.set_exception(caller_left())
        if self.on_leave:
            self.on_leave(caller_left())


def caller_left() -> RequestError:
    return RequestError("the caller disconnected", ErrorKind.DISCONNECTED)
