"""Sends the load from one thread, as a closed loop or as an open loop with Poisson arrivals."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event
from time import monotonic

import numpy as np

from embserve.errors import first_line
from embserve.loadgen.alarm import Alarm
from embserve.loadgen.connection import Connection
from embserve.loadgen.recorder import Latencies, Recorder
from embserve.loadgen.target import Target

_TICK = 0.1
_PATIENCE_ONCE_STOPPED = 1.0
# Shorter than servers' idle timeouts, so that no server closes a connection just as it is reused.
_LONGEST_IDLE = 3.0
_MOST_CONNECTING = 64
# An open loop starts with enough connections to keep sending if the server pauses this long.
_FIRST_POOL_SECONDS = 0.01


class Generator(ABC):
    """Manages the connections and the timeouts. A subclass decides when to send requests."""

    def __init__(
        self, target: Target, requests: Iterator[bytes], recorder: Recorder, most_connections: int
    ) -> None:
        self.busy = 0.0
        self.lateness = Latencies()
        self.peak_connections = 0
        self.held_back = 0  # Requests that waited because no more connections were allowed.
        self._target, self._requests, self._recorder = target, requests, recorder
        self._most_connections = most_connections
        self._open: set[Connection] = set()
        # Idle connections are used round-robin, so that those opened for a burst stay open.
        self._idle: deque[Connection] = deque()
        self._connecting: set[asyncio.Task[None]] = set()

    async def run(
        self, warmup: float, duration: float, stop: Event, on_tick: Callable[[], None]
    ) -> None:
        """Ends at most one request timeout after the duration, or a second after `stop` is set."""
        recorder = self._recorder

        async def tick_until(moment: float, done: Callable[[], bool]) -> None:
            while (now := monotonic()) < moment and not done():
                self._expire(now)
                self._pump()
                on_tick()
                await asyncio.sleep(min(_TICK, moment - now))

        recorder.start = monotonic() + warmup
        recorder.end = recorder.start + duration
        try:
            await tick_until(recorder.start, stop.is_set)
            began, worked = monotonic(), _seconds_not_idle()
            await tick_until(recorder.end, stop.is_set)
            self.busy = min(1, (_seconds_not_idle() - worked) / (monotonic() - began))
            recorder.end = min(recorder.end, monotonic())
            last_moment = recorder.end + self._target.timeout
            await tick_until(last_moment, lambda: stop.is_set() or self._is_drained())
            await tick_until(
                min(last_moment, monotonic() + _PATIENCE_ONCE_STOPPED), self._is_drained
            )
        finally:
            self._finish("interrupted" if stop.is_set() else "timeout")

    def freed(self, connection: Connection) -> None:
        self._idle.append(connection)
        self._pump()

    def lost(self, connection: Connection) -> None:
        if connection in self._open:
            self._open.remove(connection)
            with suppress(ValueError):
                self._idle.remove(connection)
            self._pump()

    @abstractmethod
    def _pump(self) -> None:
        """Sends the requests that are due, as far as there are idle connections."""

    @abstractmethod
    def _could_not_connect(self, message: str) -> None: ...

    def _is_drained(self) -> bool:
        return len(self._idle) == len(self._open)

    def _expire(self, now: float) -> None:
        for connection in list(self._open):
            if connection.due is not None and now - connection.used_at > self._target.timeout:
                self._give_up(connection, "timeout")
        for connection in list(self._idle)[:-1]:
            if now - connection.used_at > _LONGEST_IDLE:
                connection.abort()

    def _finish(self, kind: str) -> None:
        self._most_connections = 0
        self._idle.clear()
        for task in self._connecting:
            task.cancel()
        for connection in list(self._open):
            self._give_up(connection, kind)

    def _give_up(self, connection: Connection, kind: str) -> None:
        if (due := connection.due) is not None:
            self._recorder.error(due, kind, "it was sent, and no reply came", monotonic() - due)
        connection.abort()

    def _grow(self, wanted: int) -> None:
        """Starts connecting until `wanted` connections are pending, or a limit is reached."""
        allowed = min(wanted, _MOST_CONNECTING, self._most_connections - len(self._open))
        while len(self._connecting) < allowed:
            self._connecting.add(asyncio.create_task(self._connect()))

    async def _connect(self) -> None:
        target, connection = self._target, Connection(self, self._recorder)
        try:
            try:
                async with asyncio.timeout(target.timeout):
                    await asyncio.get_running_loop().create_connection(
                        lambda: connection, target.host, target.port, ssl=target.tls
                    )
            finally:
                self._connecting.discard(asyncio.current_task())
        except OSError as error:
            self._could_not_connect(error.strerror or first_line(error))
            return
        if connection.is_open():
            connection.used_at = monotonic()
            self._open.add(connection)
            self.peak_connections = max(self.peak_connections, len(self._open))
            self.freed(connection)
        else:
            self._could_not_connect("the server closed the connection at once")


class ClosedLoop(Generator):
    """Each connection sends again as soon as it has a reply, so a slow server gets less load."""

    def _pump(self) -> None:
        if (now := monotonic()) < self._recorder.end:
            while self._idle:
                self._idle.popleft().send(next(self._requests), now, now)
            if len(self._open) < self._most_connections:
                self._grow(self._most_connections)

    def _could_not_connect(self, message: str) -> None:
        # The next tick retries. Retrying at once would spin while the server is down.
        if (now := monotonic()) < self._recorder.end:
            self._recorder.error(now, "connect", message)


class OpenLoop(Generator):
    """Requests fall due on a schedule, whatever the server does. Latency counts from the due time.

    There is no queue: the requests that wait for a connection are those due from `_due` until now.
    """

    def __init__(
        self,
        target: Target,
        requests: Iterator[bytes],
        recorder: Recorder,
        most_connections: int,
        rate: float,
        seed: int,
    ) -> None:
        super().__init__(target, requests, recorder, most_connections)
        self._rate, self._random = rate, np.random.default_rng(seed)
        self._gaps = self._exponential_gaps()
        self._alarm = Alarm(self._pump)
        self._due = monotonic() + next(self._gaps)
        # When requests began to wait for a connection. That wait isn't the generator's lateness.
        self._starved_at: float | None = None
        self._grow(math.ceil(rate * _FIRST_POOL_SECONDS))

    def _pump(self) -> None:
        recorder, now = self._recorder, monotonic()
        if self._due < recorder.start <= now and self._starved_at:
            # Drop the warm-up's backlog, or an overloaded step would never send its own requests.
            self._due = recorder.start + next(self._gaps)
        while (due := self._due) <= now and due < recorder.end:
            if not self._idle:
                self._starved_at = self._starved_at or now
                self._grow(1 + int((now - due) * self._rate))
                self._alarm.clear()
                return
            self._due += next(self._gaps)
            self._idle.popleft().send(next(self._requests), due, now)
            if due >= recorder.start:
                self.lateness.record(max(0, (self._starved_at or now) - due))
                if self._starved_at and len(self._open) == self._most_connections:
                    self.held_back += 1
        self._starved_at = None
        self._alarm.set(self._due if self._due < recorder.end else 0)

    def _could_not_connect(self, message: str) -> None:
        if not self._open and self._due < min(monotonic(), self._recorder.end):
            self._recorder.error(self._due, "connect", message)
            self._due += next(self._gaps)
            self._pump()

    def _is_drained(self) -> bool:
        return self._due >= self._recorder.end and super()._is_drained()

    def _expire(self, now: float) -> None:
        self._abandon_until(now - self._target.timeout, "timeout")
        super()._expire(now)

    def _finish(self, kind: str) -> None:
        self._abandon_until(self._recorder.end, kind)
        self._due = math.inf
        super()._finish(kind)
        self._alarm.close()

    def _abandon_until(self, moment: float, kind: str) -> None:
        """Fails the unsent requests due before `moment`, in bulk so a high rate costs no more."""
        while (due := self._due) < (last := min(moment, self._recorder.end, due + _TICK / 10)):
            count = 1 + int(self._random.poisson((last - due) * self._rate))
            waited = monotonic() - (due + last) / 2
            self._recorder.error(due, kind, "no connection came free for it", waited, count)
            if due >= self._recorder.start and len(self._open) == self._most_connections:
                self.held_back += count
            self._due = last + next(self._gaps)

    def _exponential_gaps(self) -> Iterator[float]:
        while True:
            yield from self._random.exponential(1 / self._rate, 1024).tolist()


def _seconds_not_idle() -> float:
    """Returns the time that this thread has run or, if the kernel tracks it, waited for a core."""
    queued = 0.0
    with suppress(OSError):
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.thread_time() + queued
