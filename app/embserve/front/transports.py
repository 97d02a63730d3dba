"""The HTTP server and the gRPC server of one process. They need no torch."""

import asyncio
import gc
import socket
from collections.abc import MutableSequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.types import ASGIApp

from embserve.http.access import Access
from embserve.http.app import App
from embserve.http.routes.infer import InferHandler
from embserve.http.transport.listening import Tls
from embserve.http.transport.server import ConnectionLimits, HttpServer
from embserve.serving.link import Link

PATIENCE_SECONDS = 25  # How long accepted requests may take to finish at shutdown.
# One batch's live requests exceed Python's default of 700 objects, and would trigger useless GCs.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


@dataclass(frozen=True)
class Options:
    access: Access
    limits: ConnectionLimits
    tls: Tls | None
    grpc_address: str | None
    drain_seconds: float


class Transports:
    """Make it and use it on one event loop."""

    def __init__(
        self,
        options: Options,
        listener: socket.socket,
        link: Link,
        api: ASGIApp,
        counts: MutableSequence[int] | None = None,
        place: int = 0,
    ) -> None:
        """`api` answers every route but inference. `Acceptor` explains `counts` and `place`."""
        limits, tls = options.limits, options.tls
        infer = InferHandler(link, options.access, limits.largest_body)
        self._link, self._grpc = link, None
        self._http = HttpServer(
            App(infer, api), listener, limits, tls, link.hold, counts, place, infer.shortcut
        )
        if options.grpc_address:
            from embserve.grpc.server import GrpcServer

            self._grpc = GrpcServer(options.grpc_address, link, api, options.access, limits, tls)

    async def start(self) -> None:
        self._link.start()
        self._http.start()
        if self._grpc:
            await self._grpc.start()

    def drain(self) -> None:
        self._http.drain()

    async def stop(self) -> None:
        """Closes the ports, and waits for the requests that have been accepted."""
        stops = [self._http.stop(), *([self._grpc.stop(PATIENCE_SECONDS)] if self._grpc else [])]
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await asyncio.gather(*stops)


def settle_heap() -> None:
    """The objects that exist now live as long as the process, so collections can leave them out."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
