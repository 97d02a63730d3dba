"""The state of one client that transports share with the serving layer. It needs no torch."""

import asyncio

from embserve.errors import ErrorKind, RequestError


class Caller:
    """One connection, which runs one request at a time. Use it only on the event loop."""

    __slots__ = ("gone", "model", "reply_bytes", "waiting")

    def __init__(self) -> None:
        self.gone = False
        self.model = ""  # The model of the last request, whose budget pays for unsent replies.
        self.reply_bytes = 0  # The last reply stays in memory until all of it has been sent.
        self.waiting: asyncio.Future[None] | None = None

    def leave(self) -> None:
        """Records that the connection has closed, and fails its request if one is waiting."""
        self.gone = True
        if self.waiting and not self.waiting.done():
            self.waiting.set_exception(caller_left())


def caller_left() -> RequestError:
    return RequestError("the caller disconnected", ErrorKind.DISCONNECTED)
