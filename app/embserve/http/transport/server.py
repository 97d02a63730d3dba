"""Serves an ASGI application with uvicorn's protocol, and times out its connections."""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, MutableSequence
from dataclasses import dataclass
from email.utils import formatdate
from typing import cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from embserve.http.transport.acceptor import Acceptor
from embserve.http.transport.connection import Connection
from embserve.http.transport.listening import Tls
from embserve.http.transport.quick_request import CLOSE, Shortcut
from embserve.machine import raise_open_files_limit

_SWEEP_SECONDS = 0.5
_STOP_POLL_SECONDS = 0.02
# The timeout for slow and idle connections while file descriptors are short or the server stops.
_HURRIED_SECONDS = 1.0


@dataclass(frozen=True)
class ConnectionLimits:
    largest_body: int
    idle_seconds: float
    transfer_seconds: float
    most_seconds: float = math.inf  # After this long, a connection's next reply is its last.


class HttpServer:
    """Use it on one event loop."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        limits: ConnectionLimits,
        tls: Tls | None = None,
        hold: Callable[[str, int], None] = lambda *_: None,
        counts: MutableSequence[int] | None = None,
        place: int = 0,
        shortcut: Shortcut | None = None,
    ) -> None:
        """`hold` counts a model's unsent replies. `Acceptor` explains `counts` and `place`."""
        self._config = uvicorn.Config(
            app,
            interface="asgi3",
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            reset_contextvars=True,
        )
        logging.getLogger("uvicorn.error").setLevel(max(logging.root.level, logging.WARNING))
        self._state, self._limits, self._hold = ServerState(), limits, hold
        self._shortcut = shortcut
        self._tls = tls.context() if tls else None
        self._acceptor = Acceptor(
            listener, self._set_up, self._state.connections.__len__, counts or [0], place
        )
        self._most_connections = raise_open_files_limit() // 2
        self._is_draining = self._is_stopping = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._sweep()
        self._acceptor.start()

    def drain(self) -> None:
        """From now on, each reply closes its connection."""
        self._is_draining = True
        self._renew_headers()
        for connection in self._connections():
            connection.close_after_reply()

    async def stop(self) -> None:
        """Closes the port, and returns once every accepted request has been answered."""
        self.drain()
        self._is_stopping = True
        self._acceptor.close()
        if self._acceptor.arriving:
            await asyncio.wait(self._acceptor.arriving, timeout=_HURRIED_SECONDS)
        for connection in self._connections():
            connection.shutdown()
        while self._state.connections or self._state.tasks:
            await asyncio.sleep(_STOP_POLL_SECONDS)

    async def _set_up(self, accepted: socket.socket) -> None:
        await self._loop.connect_accepted_socket(
            self._new_connection,
            accepted,
            ssl=self._tls,
            ssl_handshake_timeout=self._limits.transfer_seconds if self._tls else None,
        )

    def _new_connection(self) -> Connection:
        return Connection(
            self._config,
            self._state,
            self._shortcut,
            largest_body=self._limits.largest_body,
            most_seconds=self._limits.most_seconds,
            hold=self._hold,
            on_lost=self._acceptor.recount,
        )

    def _renew_headers(self) -> None:
        date = b"date", formatdate(usegmt=True).encode()
        self._state.default_headers = [date, CLOSE] if self._is_draining else [date]

    def _sweep(self) -> None:
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        self._renew_headers()
        connections, now = self._connections(), time.monotonic()
        idle, transfer = self._limits.idle_seconds, self._limits.transfer_seconds
        if len(connections) > self._most_connections:
            idle, transfer = min(idle, _HURRIED_SECONDS), min(transfer, _HURRIED_SECONDS)
        elif self._is_stopping:
            idle = min(idle, _HURRIED_SECONDS)
        for connection in connections:
            connection.sweep(now, idle, transfer)

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self._state.connections))
