"""Takes a server from its start to its shutdown, in the engine's process."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable

from embserve.front.local import LocalFront
from embserve.front.pool import WorkerPool
from embserve.front.transports import PATIENCE_SECONDS, settle_heap
from embserve.serving.service import Service
from embserve.telemetry import log

_log = logging.getLogger("embserve.http")
_SECONDS_TO_EXIT = 2  # For a worker whose own patience has run out.


async def run(
    service: Service,
    front: LocalFront | WorkerPool,
    drain_seconds: float,
    on_ready: Callable[[], None],
) -> None:
    """Serves until SIGTERM or SIGINT. Call it on the main thread."""
    loop, stopping, forced = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def on_signal(number: int) -> None:
        """The first SIGTERM drains the server. A second SIGINT stops it without any waiting."""
        if service.loading:  # No request has begun, and a load can't be interrupted.
            log.flush()
            os._exit(0)
        if stopping.is_set() and number == signal.SIGINT:
            forced.set()
        if service.draining or number == signal.SIGINT:
            stopping.set()
        if not service.draining:
            _log.info("draining")
            service.draining = True
            front.drain()
            loop.call_later(drain_seconds, stopping.set)

    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, on_signal, number)
    settle_heap()  # Models must stay collectable, so they load after this.
    loading = service.start()
    try:
        await front.start()
        await loading
        front.open()
        on_ready()
        await stopping.wait()
        ends = [asyncio.create_task(front.stop()), asyncio.create_task(forced.wait())]
        patience = PATIENCE_SECONDS + _SECONDS_TO_EXIT
        await asyncio.wait(ends, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await front.close()
    if not forced.is_set():
        await service.stop()
