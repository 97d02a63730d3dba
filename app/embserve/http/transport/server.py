"""Runs the application on uvicorn."""

import asyncio
import gc
import ipaddress
import logging
import math
import os
import signal
import socket
import ssl
import time
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import cast

import uvicorn

from embserve.cluster.fleet import fleet_of
from embserve.cluster.shard import Shard
from embserve.errors import EmbserveError
from embserve.http.app import App
from embserve.http.shard_app import ShardApp
from embserve.http.transport.connection import Connection
from embserve.http.transport.whole_request import CLOSE
from embserve.machine import raise_open_files_limit
from embserve.serving.service import Service
from embserve.settings import Settings
from embserve.telemetry import log

_log = logging.getLogger("embserve.http")
_SHUTDOWN_PATIENCE_SECONDS = 25
_SWEEP_SECONDS = 0.5
# The requests of one batch alone hold more than the usual 700, and none of them is garbage.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
# What slow and idle connections get instead, while file descriptors are short or the server stops.
_HURRIED_SECONDS = 1.0


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, service: Service | Shard, on_start: Callable[[], None]
    ):
        super().__init__(config)
        self._service, self._on_start = service, on_start
        self._most_connections = raise_open_files_limit() // 2
        self._stop_at = math.inf
        self._has_loaded = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._sweep()
        if isinstance(self._service, Service) and self._service.loading:
            await self._service.loading
        self._has_loaded = True
        self._on_start()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Only a first SIGTERM drains. A second SIGINT doesn't even wait for requests."""
        if not self._has_loaded:  # No request has begun, and a load can't be interrupted.
            log.flush()
            os._exit(0)
        self.force_exit = self.should_exit and sig == signal.SIGINT
        drains = sig == signal.SIGTERM and not self._service.draining
        self._service.draining = True
        self._stop_at = time.monotonic() + drains * self._service.settings.drain_seconds

    async def on_tick(self, counter: int) -> bool:
        if self._service.draining and CLOSE not in self.config.encoded_headers:
            _log.info("draining")
            self.config.encoded_headers.append(CLOSE)
            self.server_state.default_headers = [*self.server_state.default_headers, CLOSE]
            for connection in self._connections():
                connection.close_after_reply()
        self.should_exit = time.monotonic() >= self._stop_at
        return await super().on_tick(counter)

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)
        settings, connections, now = self._service.settings, self._connections(), time.monotonic()
        idle, transfer = settings.idle_seconds, settings.transfer_seconds
        if len(connections) > self._most_connections:
            idle, transfer = min(idle, _HURRIED_SECONDS), min(transfer, _HURRIED_SECONDS)
        elif self.should_exit:
            idle = min(idle, _HURRIED_SECONDS)
        for connection in connections:
            connection.sweep(now, idle, transfer)

    def _connections(self) -> list[Connection]:
        return cast(list[Connection], list(self.server_state.connections))


def serve(settings: Settings, on_ready: Callable[[str, Service], None]) -> None:
    """Returns after SIGTERM or SIGINT. `on_ready` gets the server's URL once it answers."""
    _check_tls(settings)
    # Before the models load, so that no other process can take the port meanwhile.
    with _listen(settings) as listener, fleet_of(settings, serve_shard) as fleet:
        service = Service(settings, fleet.distribute if fleet else None)
        if fleet:
            service.metrics.register(fleet)
        app = App(service)
        host, port = listener.getsockname()[:2]
        scheme = "https" if settings.tls_cert else "http"
        url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}"

        def started() -> None:
            _log.info("listening", extra={"url": url})
            on_ready(url, service)

        _run(app, service, listener, started)
        _log.info("stopped")


def serve_shard(shard: Shard, listener: socket.socket) -> None:
    _run(ShardApp(shard), shard, listener, lambda: None)


def _run(
    app: App | ShardApp,
    service: Service | Shard,
    listener: socket.socket,
    started: Callable[[], None],
) -> None:
    settings = service.settings
    config = uvicorn.Config(
        app,
        interface="asgi3",
        loop="uvloop",
        http=cast(type[Connection], partial(Connection, bodies=app.bodies)),
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        reset_contextvars=True,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        timeout_graceful_shutdown=_SHUTDOWN_PATIENCE_SECONDS,
    )
    logging.getLogger("uvicorn.error").setLevel(max(logging.root.level, logging.WARNING))
    # What exists now lives as long as the server, and would lengthen every full collection.
    # The models don't, so they load after this.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _Server(config, service, started).run([listener])


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert is None and settings.tls_key is None:
        return
    if settings.tls_cert is None or settings.tls_key is None:
        raise EmbserveError("--tls-cert and --tls-key go together: pass both")
    try:
        # With no password at all, an encrypted key would prompt for one.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise EmbserveError(
            "--tls-cert and --tls-key must be a certificate and its unencrypted key, in PEM: "
            f"{error.strerror}"
        ) from error


def _listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host or None, port, family, flags=socket.AI_PASSIVE)[0][4]
        _require_key_beyond_loopback(settings, str(address[0]))
        is_dual = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        return socket.create_server(address, family=family, dualstack_ipv6=is_dual)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        message = f"can't listen on {host}:{port}: {reason}; change --host or --port"
        raise EmbserveError(message) from error


def _require_key_beyond_loopback(settings: Settings, address: str) -> None:
    is_open = not (settings.api_key or settings.allow_anonymous or settings.serves_only_demo)
    if is_open and not ipaddress.ip_address(address).is_loopback:
        raise EmbserveError(
            f"anyone who reaches {address} could read the models' rows: set --api-key "
            "(EMBSERVE_API_KEY), or --allow-anonymous (EMBSERVE_ALLOW_ANONYMOUS) if they may"
        )
