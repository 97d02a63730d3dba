"""Carries Python values between the engine and one HTTP worker, for all but inference.

Both ends are this server's own processes, joined by a socket pair, so pickle is safe here.
"""

import asyncio
import pickle
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

_LENGTH_BYTES = 8


class Channel:
    """Use it on one event loop."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @staticmethod
    async def over(end: socket.socket) -> "Channel":
        return Channel(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: object) -> None:
        """Never waits, and does nothing if the other process has gone."""
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.writelines([len(data).to_bytes(_LENGTH_BYTES), data])

    async def messages(self) -> AsyncIterator[tuple[Any, ...]]:
        """Ends when the other process closes its end, or dies."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
                yield pickle.loads(await self._reader.readexactly(size))

    async def close(self) -> None:
        """Waits until everything has been sent."""
        self._writer.close()
        with suppress(ConnectionError):
            await self._writer.wait_closed()
