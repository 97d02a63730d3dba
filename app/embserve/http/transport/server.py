"""Runs an ASGI application on uvicorn, and times out its connections."""

import asyncio
import gc
import logging
import math
import os
import signal
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Protocol, cast

import uvicorn
from starlette.types import Receive, Scope, Send

from embserve.errors import EmbserveError
from embserve.http.transport.connection import Connection
from embserve.http.transport.whole_request import CLOSE
from embserve.machine import raise_open_files_limit
from embserve.serving.budget import ByteBudget
from embserve.telemetry import log

_log = logging.getLogger("embserve.http")

_SHUTDOWN_PATIENCE_SECONDS = 25
_SWEEP_SECONDS = 0.5
# One batch's live requests exceed Python's default of 700 objects, and would trigger useless GCs.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
# The timeout for slow and idle connections while file descriptors are short or the server stops.
_HURRIED_SECONDS = 1.0


class Application(Protocol):
    """What the server needs from the ASGI application that it runs."""

    budget: ByteBudget
    largest_body: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def wait_until_loaded(self) -> None: ...

    def drain(self) -> None:
        """Makes readiness fail. It is called from a signal handler."""


@dataclass(frozen=True)
class Timeouts:
    """The values of --idle-seconds, --transfer-seconds and --drain-seconds."""

    idle: float
    transfer: float
    drain: float


@dataclass(frozen=True)
class Tls:
    certificate: Path
    key: Path

    def __post_init__(self) -> None:
        try:
            # The empty password keeps an encrypted key from prompting for one.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise EmbserveError(
                "--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM: "
                f"{error.strerror}"
            ) from error


def listen(host: str, port: int, check_address: Callable[[str], None]) -> socket.socket:
    """Returns a listening socket. `check_address` gets the resolved address, and may raise."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        check_address(str(address[0]))
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        message = f"can't listen on {host}:{port}: {reason}; change --host or --port"
        raise EmbserveError(message) from error


def run(
    app: Application,
    listener: socket.socket,
    timeouts: Timeouts,
    tls: Tls | None = None,
    on_loaded: Callable[[], None] = lambda: None,
) -> None:
    """Serves `app` until SIGTERM or SIGINT."""
    connection = partial(Connection, budget=app.budget, largest_body=app.largest_body)
    config = uvicorn.Config(
        app,
        interface="asgi3",
        loop="uvloop",
        http=cast(type[Connection], connection),
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        reset_contextvars=True,
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
        timeout_graceful_shutdown=_SHUTDOWN_PATIENCE_SECONDS,
    )
    logging.getLogger("uvicorn.error").setLevel(max(logging.root.level, logging.WARNING))
    # The objects that exist now live as long as the server, and would lengthen every full garbage
    # collection. Models must stay collectable, so they load after this.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _Server(config, app, timeouts, on_loaded).run([listener])


class _Server(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        app: Application,
        timeouts: Timeouts,
        on_loaded: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._app, self._timeouts, self._on_loaded = app, timeouts, on_loaded
        self._most_connections = raise_open_files_limit() // 2
        self._stop_at = math.inf
        self._has_loaded = self._is_draining = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._sweep()
        await self._app.wait_until_loaded()
        self._has_loaded = True
        self._on_loaded()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first SIGTERM drains the server. A second SIGINT stops it without any waiting."""
        if not self._has_loaded:  # No request has begun, and a load can't be interrupted.
            log.flush()
            os._exit(0)
        self.force_exit = self.should_exit and sig == signal.SIGINT
        drains = sig == signal.SIGTERM and not self._is_draining
        self._is_draining = True
        self._app.drain()
        self._stop_at = time.monotonic() + drains * self._timeouts.drain

    async def on_tick(self, counter: int) -> bool:
        if self._is_draining and CLOSE not in self.config.encoded_headers:
            _log.info("draining")
            self.config.encoded_headers.append(CLOSE)
            self.server_state.default_headers = [*self.server_state.default_headers, CLOSE]
            for connection in self._connections():
                connection.close_after_reply()
        self.should_exit = time.monotonic() >= self._stop_at
        return await super().on_tick(counter)

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        connections, now = self._connections(), time.monotonic()
        idle, transfer = self._timeouts.idle, self._timeouts.transfer
        if len(connections) > self._most_connections:
            idle, transfer = min(idle, _HURRIED_SECONDS), min(transfer, _HURRIED_SECONDS)
        elif self.should_exit:
            idle = min(idle, _HURRIED_SECONDS)
        for connection in connections:
            connection.sweep(now, idle, transfer)

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))
