"""Lets an HTTP worker's requests be answered by the ASGI application in the engine's process.

The engine pulls a body chunk by chunk, as a local handler would. So it checks tokens and limits
before any of the body is read, and a worker holds only one chunk.
"""

import asyncio
import logging
from itertools import count

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from embserve.front.channel import Channel

_log = logging.getLogger("embserve.http")
_RECEIVE, _DONE = {"type": "receive"}, {"type": "done"}
_DISCONNECT = {"type": "http.disconnect"}


class RemoteApp:
    """The worker's side, which is an ASGI application."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._numbers = channel, count()
        self._orders: dict[int, asyncio.Queue[Message]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        number = next(self._numbers)
        self._orders[number] = orders = asyncio.Queue[Message]()
        try:
            self._channel.send("request", number, {**scope, "state": {}})
            while (order := await orders.get()) != _DONE:
                if order == _RECEIVE:
                    self._channel.send("received", number, await receive())
                else:
                    await send(order)
        except BaseException:
            self._channel.send("abandoned", number)
            raise
        finally:
            del self._orders[number]

    def obey(self, number: int, order: Message) -> None:
        if orders := self._orders.get(number):
            orders.put_nowait(order)


class RemoteCallers:
    """The engine's side. A handler runs to its end even if the worker dies, as an update must."""

    def __init__(self, channel: Channel, app: ASGIApp) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._channel, self._app = channel, app
        self._received: dict[int, asyncio.Queue[Message]] = {}

    def begin(self, number: int, scope: Scope) -> None:
        self._received[number] = asyncio.Queue()
        self.tasks.add(task := asyncio.create_task(self._answer(number, scope)))
        task.add_done_callback(self.tasks.discard)

    def take(self, number: int, message: Message = _DISCONNECT) -> None:
        if received := self._received.get(number):
            received.put_nowait(message)

    def disconnect_all(self) -> None:
        for number in self._received:
            self.take(number)

    async def _answer(self, number: int, scope: Scope) -> None:
        async def send(message: Message) -> None:
            self._channel.send("order", number, message)

        async def receive() -> Message:
            await send(_RECEIVE)
            return await self._received[number].get()

        try:
            await self._app(scope, receive, send)
        except Exception:
            _log.exception("a request failed")
        finally:
            del self._received[number]
            await send(_DONE)
