"""Serves HTTP and gRPC on the engine's own event loop, which is quickest on a few cores."""

import asyncio
import os
import socket
import time

from starlette.types import ASGIApp

from embserve.front.transports import Options, Transports
from embserve.serving.link import Link
from embserve.serving.service import Service

_REPORT_SECONDS = 0.25


class LocalFront:
    """It has the methods of `WorkerPool`."""

    def __init__(
        self, service: Service, api: ASGIApp, options: Options, listener: socket.socket
    ) -> None:
        with service.new_link() as (files, self._port):
            self._link = Link(files)
        self._service = service
        self._transports = Transports(options, listener, self._link, api)
        self.drain, self.stop = self._transports.drain, self._transports.stop

    async def start(self) -> None:
        await self._transports.start()
        self._service.front.processes.add(os.getpid())
        self._report(time.thread_time())

    def open(self) -> None:
        self._link.drive(self._port)

    async def close(self) -> None:
        self._link.close()
        self._service.abandon_link(self._port)

    def _report(self, at_start: float) -> None:
        self._service.front.busy_seconds = time.thread_time() - at_start
        asyncio.get_running_loop().call_later(_REPORT_SECONDS, self._report, at_start)
