"""What a transport and the serving layer both know about one client. It imports without torch."""

import asyncio

from embserve.errors import ErrorKind, RequestError


class Caller:
    """One connection, which has one request under way at a time. For the event loop only."""

    __slots__ = ("gone", "model", "reply_bytes", "waiting")

    def __init__(self) -> None:
        self.gone = False
        self.model = ""  # The last model that it asked. Its unsent replies count against that one.
        self.reply_bytes = 0  # The last reply stays in memory until all of it has been sent.
        self.waiting: asyncio.Future[None] | None = None

    def leave(self) -> None:
        """Ends the wait of the request that is under way, because the connection has closed."""
        self.gone = True
        if self.waiting and not self.waiting.done():
            self.waiting.set_exception(caller_left())


def caller_left() -> RequestError:
    return RequestError("the caller disconnected", ErrorKind.DISCONNECTED)
