"""An HTTP worker's process. It has no torch, no tables and no state that outlives a request.

The engine starts it with the number of its end of the channel, and sends the rest over that.
"""

import asyncio
import ctypes
import mmap
import os
import signal
import socket
import sys
import time
from collections.abc import MutableSequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, cast

import uvloop

from embserve import _native
from embserve.errors import EmbserveError
from embserve.front.channel import Channel
from embserve.front.relay import RemoteApp
from embserve.front.transports import Options, Transports, settle_heap
from embserve.serving.link import Link
from embserve.telemetry import log

_PR_SET_PDEATHSIG = 1
_REPORT_SECONDS = 1.0


@dataclass(frozen=True)
class Assignment:
    """What a worker is told at its start. The numbers of files are those that it has inherited."""

    options: Options
    log_level: int
    place: int
    listener: int
    counts: int
    link: tuple[int, int, int]


def mapped_counts(file: int) -> MutableSequence[int]:
    """Maps the workers' counts of connections. They only steer accepting, so they need no lock."""
    return cast(MutableSequence[int], memoryview(mmap.mmap(file, 0)).cast("i"))


async def _work(end: socket.socket) -> NoReturn:
    loop, channel = asyncio.get_running_loop(), await Channel.over(end)
    messages = channel.messages()
    given: Assignment = (await anext(messages))[0]
    log.forward(given.log_level, partial(loop.call_soon_threadsafe, channel.send, "log"))
    api, stopping = RemoteApp(channel), asyncio.Event()
    try:
        transports = Transports(
            given.options,
            socket.socket(fileno=given.listener),
            Link(_native.LinkFiles(*given.link)),
            api,
            mapped_counts(given.counts),
            given.place,
        )
        settle_heap()
        await transports.start()
    except EmbserveError as error:
        channel.send("failed", str(error))
        await channel.close()
        os._exit(1)

    def leave() -> None:
        """A service manager may signal every process, and the drain must still take its time."""
        transports.drain()
        loop.call_later(given.options.drain_seconds, stopping.set)

    async def obey() -> None:
        actions = {"order": api.obey, "drain": transports.drain, "stop": stopping.set}
        async for kind, *arguments in messages:
            actions[kind](*arguments)  # type: ignore[operator]
        os._exit(int(not stopping.is_set()))  # The engine has gone.

    def report(before: float) -> None:
        now = time.thread_time()
        channel.send("busy", now - before)
        loop.call_later(_REPORT_SECONDS, report, now)

    loop.add_signal_handler(signal.SIGTERM, leave)
    obeying = asyncio.create_task(obey())
    report(time.thread_time())
    channel.send("ready")
    await stopping.wait()
    await transports.stop()
    await asyncio.sleep(0)  # The last log records reach the channel in this turn.
    obeying.cancel()
    await channel.close()
    os._exit(0)


def main() -> None:
    # The closed channel tells of the engine's death too, but not to a worker that is stuck.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the engine as well.
    uvloop.run(_work(socket.socket(fileno=int(sys.argv[1]))))
