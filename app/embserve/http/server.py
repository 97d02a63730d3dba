"""Runs the application on uvicorn."""

import gc
import json
import logging
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from embserve import _native
from embserve.errors import EmbserveError
from embserve.http.app import App
from embserve.serving.batcher import Caller
from embserve.serving.service import Service
from embserve.settings import Settings

_log = logging.getLogger("embserve.http")
_SHUTDOWN_PATIENCE_SECONDS = 25


class _Protocol(HttpToolsProtocol):
    """Tells a waiting request that its caller has left. In ASGI that would take a task for each."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._caller = Caller()
        self.app_state = {"caller": self._caller}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._caller.leave()

    def send_400_response(self, msg: str) -> None:
        """In the form of every other error, for what isn't HTTP at all."""
        body = json.dumps({"error": msg}).encode()
        self.transport.write(
            b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
            b"content-length: %d\r\nx-request-id: %b\r\n\r\n%b"
            % (len(body), _native.new_request_id(), body)
        )
        self.transport.close()


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_start: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_start = on_start

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_start()


def serve(settings: Settings, on_ready: Callable[[str, Service], None]) -> None:
    """Returns after SIGTERM or SIGINT. `on_ready` gets the server's URL once it answers."""
    # Before the models load, so that a port in use is reported at once.
    with _bind(settings.host, settings.port) as listener:
        service = Service(settings)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

        def started() -> None:
            # What exists now lives as long as the server, and would lengthen every full collection.
            gc.freeze()
            _log.info("listening", extra={"url": url})
            on_ready(url, service)

        config = uvicorn.Config(
            App(service),
            interface="asgi3",
            loop="uvloop",
            http=_Protocol,
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            reset_contextvars=True,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=_SHUTDOWN_PATIENCE_SECONDS,
        )
        logging.getLogger("uvicorn.error").setLevel(max(logging.root.level, logging.WARNING))
        server = _Server(config, started)
        # Having shut down, uvicorn raises the signal again for whichever handler it found.
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        server.run([listener])
        _log.info("stopped")


def _bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        message = f"can't listen on {host}:{port}: {error.strerror}; change --host or --port"
        raise EmbserveError(message) from error
    return listener
