"""Starts the HTTP workers, serves their links, and replaces a worker that dies.

Only a worker's exit counts as its death. There is no heartbeat, so a busy one is never killed.
"""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

from starlette.types import ASGIApp

from embserve.errors import EmbserveError
from embserve.front.channel import Channel
from embserve.front.relay import RemoteCallers
from embserve.front.transports import Options
from embserve.front.worker import Assignment, mapped_counts
from embserve.http.transport.acceptor import ABSENT
from embserve.serving.service import Service
from embserve.telemetry import log

_log = logging.getLogger("embserve.http")
_COMMAND = sys.executable, "-P", "-c", "from embserve.front.worker import main; main()"
_SECONDS_BETWEEN_FAILED_STARTS = 1.0
_FINISHED = "exited with code 0"
_SECONDS_TO_EXIT = 1.0  # For a worker that has closed its channel.


class WorkerPool:
    """Use it on the main thread's loop, because a worker dies with the thread that starts it."""

    def __init__(
        self, service: Service, api: ASGIApp, options: Options, listener: socket.socket, count: int
    ) -> None:
        self._service, self._api, self._options, self._listener = service, api, options, listener
        self._counts_file = os.memfd_create("embserve-connections")
        os.write(self._counts_file, ABSENT.to_bytes(4, sys.byteorder) * count)
        self._counts = mapped_counts(self._counts_file)
        self._channels: set[Channel] = set()
        self._keepers: list[asyncio.Task[None]] = []
        self._handlers: set[asyncio.Task[None]] = set()  # Those that dead workers have left.
        self._is_draining = self._is_stopping = False
        self._is_open = threading.Event()

    async def start(self) -> None:
        """Returns once every worker accepts connections, or raises if one can't start."""
        starts = [asyncio.get_running_loop().create_future() for _ in self._counts]
        self._keepers = [asyncio.create_task(self._keep(*own)) for own in enumerate(starts)]
        for problem in filter(None, await asyncio.gather(*starts)):
            raise EmbserveError(problem)

    def open(self) -> None:
        self._is_open.set()

    def drain(self) -> None:
        self._is_draining = True
        for channel in self._channels:
            channel.send("drain")

    async def stop(self) -> None:
        self._is_stopping = True
        self._listener.close()
        for channel in self._channels:
            channel.send("stop")
        await asyncio.wait([*self._keepers, *self._handlers])

    async def close(self) -> None:
        """Kills the workers that are left."""
        self._is_open.set()
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        os.close(self._counts_file)

    async def _keep(self, place: int, first_start: asyncio.Future[str]) -> None:
        """Keeps a worker running. `first_start` gets why the first one failed to start, or ""."""
        started = first_start
        while True:
            try:
                ending = await self._run(place, started)
            except OSError as error:
                ending = f"could not be started: {error}"
            has_served = started.done() and not started.result()
            if not started.done():
                started.set_result(f"an HTTP worker {ending}")
            if self._is_stopping or first_start.result():
                return
            # A worker that is sent SIGTERM along with the engine may finish its drain first.
            if not (self._is_draining and ending == _FINISHED):
                _log.error(f"an HTTP worker {ending}, and will be replaced")
                self._service.front.restarts += 1
            await asyncio.sleep(0 if has_served else _SECONDS_BETWEEN_FAILED_STARTS)
            if self._is_stopping:
                return
            started = asyncio.get_running_loop().create_future()

    async def _run(self, place: int, started: asyncio.Future[str]) -> str:
        """Runs one worker until it exits, and returns how it did."""
        with ExitStack() as cleanup:
            own_end, other_end = socket.socketpair()
            cleanup.enter_context(own_end)
            with other_end, self._service.new_link() as (files, port):
                inherited = self._listener.fileno(), self._counts_file, files.descriptors
                process = subprocess.Popen(
                    [*_COMMAND, str(other_end.fileno())],
                    pass_fds=[other_end.fileno(), *inherited[:2], *files.descriptors],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            cleanup.callback(port.stop)
            channel = await Channel.over(own_end)
            channel.send(Assignment(self._options, logging.root.level, place, *inherited))

            def serve_link() -> None:
                self._is_open.wait()
                self._service.serve_link(port)

            link = threading.Thread(target=serve_link, name="embserve-link", daemon=True)
            try:
                link.start()
            except RuntimeError as error:
                raise OSError(error) from error
            await self._listen(channel, started, process.pid)
            self._counts[place] = ABSENT
            with suppress(subprocess.TimeoutExpired):
                await asyncio.to_thread(process.wait, _SECONDS_TO_EXIT)
        if self._is_open.is_set():
            await asyncio.to_thread(link.join)
        code = process.returncode
        return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"

    async def _listen(self, channel: Channel, started: asyncio.Future[str], pid: int) -> None:
        callers, front = RemoteCallers(channel, self._api), self._service.front
        self._channels.add(channel)
        if self._is_draining or self._is_stopping:
            channel.send("stop" if self._is_stopping else "drain")
        try:
            async for message in channel.messages():
                match message:
                    case "request", number, scope:
                        callers.begin(number, scope)
                    case "received" | "abandoned", *received:
                        callers.take(*received)
                    case "log", record:
                        log.write(record)
                    case "busy", seconds:
                        front.busy_seconds += seconds / len(self._counts)
                    case "failed", problem:
                        started.set_result(problem)
                    case ("ready",):
                        front.processes.add(pid)
                        started.set_result("")
        finally:
            front.processes.discard(pid)
            self._channels.discard(channel)
            callers.disconnect_all()
            self._handlers = {task for task in self._handlers | callers.tasks if not task.done()}
        await channel.close()
