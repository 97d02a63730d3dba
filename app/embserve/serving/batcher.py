"""Passes requests from the event loop to a model's worker threads, and reports when they end."""

import asyncio
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embserve import _native
from embserve.errors import RequestError, failure_of, overloaded, timed_out
from embserve.runtime.engine import Engine
from embserve.runtime.recommend.pipeline import Job
from embserve.runtime.recommend.recommender import Recommender
from embserve.serving.caller import Caller, caller_left
from embserve.serving.job_queue import JobQueue, Taken
from embserve.telemetry.failures import FailureLog

_failures = FailureLog("embserve.serving")
# uvloop counts whole milliseconds, and would otherwise fire a timer up to one early.
_TIMER_SLACK_SECONDS = 0.0015
_SECONDS_BETWEEN_SWEEPS = 0.004


class Batcher:
    """Call `start` and `run` on the event loop's thread. No other thread may touch `_waiting`."""

    def __init__(self, engine: Engine, workers: int = 1, runs_on_loop: bool = False) -> None:
        """With `runs_on_loop`, the event loop runs small batches itself, instead of a worker."""
        self.workers = workers
        self._engine = engine
        self._queue = self._new_queue()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._deadlines: dict[int, float] = {}
        self._sweep: asyncio.TimerHandle | None = None
        self._sweep_at = math.inf
        self._last_ticket = 0
        self._wake_is_due = False
        self._most_on_loop = engine.executor.runner.brief_work if runs_on_loop else (0, 0)
        self.longest_wait_ns = self._queue.longest_wait_ns
        self._threads: list[threading.Thread] = []

    def _new_queue(self) -> Any:
        return self._engine.executor.new_queue()

    def _execute(self, batch: Any) -> list[int]:
        """Returns the tickets of the requests that have ended."""
        return self._engine.executor.run(batch)

    @property
    def thread_count(self) -> int:
        return len(self._threads)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        for _ in range(self.workers):
            worker = threading.Thread(
                target=self._work, name=f"worker-{self._engine.name}", daemon=True
            )
            worker.start()
            self._threads.append(worker)

    def stop(self) -> None:
        """Waits for the workers to finish the queued requests and exit."""
        self._queue.close()
        for worker in self._threads:
            worker.join()

    @property
    def depth(self) -> int:
        return int(self._queue.depth())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for running requests, and holds back the rest. Only one thread may pause."""
        self._queue.pause()
        try:
            yield
        finally:
            self._queue.resume()

    def cancel_sweep(self) -> None:
        """Cancels the timeout timer, which would otherwise keep a retired model in memory."""
        if self._sweep:
            self._sweep.cancel()
        self._sweep, self._sweep_at = None, math.inf

    async def run(self, call: _native.Call | Job, caller: Caller) -> None:
        """Waits for `call` to run. Raises on overload, timeout, disconnect or a worker's crash."""
        if caller.gone:
            raise caller_left()
        self._last_ticket = ticket = self._last_ticket + 1
        if not self._queue.push(call, ticket):
            raise overloaded(f"model {self._engine.name!r} has too much work waiting")
        # Wakes a worker after this loop iteration, so that requests read together share a batch.
        if not self._wake_is_due:
            self._wake_is_due = True
            self._loop.call_soon(self._wake)

        caller.waiting = self._waiting[ticket] = ended = self._loop.create_future()
        if (seconds := call.seconds_left) is not None:
            self._deadlines[ticket] = deadline = time.monotonic() + seconds
            if deadline < self._sweep_at:
                self._plan_sweep(deadline)
        try:
            await ended
        finally:
            del self._waiting[ticket]
            caller.waiting = None
            if seconds is not None:
                del self._deadlines[ticket]

    def _plan_sweep(self, at: float) -> None:
        """Sets the one timer that all deadlines share. It stays set if a request ends in time."""
        self.cancel_sweep()
        delay = at - time.monotonic() + _TIMER_SLACK_SECONDS
        self._sweep, self._sweep_at = self._loop.call_later(delay, self._expire), at

    def _expire(self) -> None:
        self.cancel_sweep()
        now, earliest = time.monotonic(), math.inf
        for ticket, deadline in self._deadlines.items():
            if deadline <= now:
                _fail(self._waiting[ticket], timed_out())
            else:
                earliest = min(earliest, deadline)
        if earliest < math.inf:
            self._plan_sweep(max(earliest, now + _SECONDS_BETWEEN_SWEEPS))

    def _wake(self) -> None:
        self._wake_is_due = False
        try:
            if batch := self._queue.take_if_within(*self._most_on_loop):
                self._end(self._run(batch))
        except Exception as error:
            self._lose_batch(error)

    def _end(self, tickets: list[int]) -> None:
        for ticket in tickets:
            ended = self._waiting.get(ticket)
            if ended and not ended.done():
                ended.set_result(None)

    def _fail_all(self, refusal: RequestError) -> None:
        for ended in self._waiting.values():
            _fail(ended, RequestError(str(refusal), refusal.kind))

    def _work(self) -> None:
        while True:
            try:
                batch = self._queue.take(True)
                if batch is None:
                    return
                tickets = self._run(batch)
                del batch  # Frees the batch's requests before this thread waits for the next batch.
                if tickets:
                    self._loop.call_soon_threadsafe(self._end, tickets)
            except Exception as error:
                self._lose_batch(error)

    def _run(self, batch: Any) -> list[int]:
        try:
            tickets = self._execute(batch)
            if self._engine.health.suspect:
                self._engine.check_health()
        finally:
            self._queue.done()
        return tickets

    def _lose_batch(self, error: Exception) -> None:
        """Fails every waiting request, because it isn't known which ones were in the lost batch."""
        refusal = failure_of(error, "a worker failed: try again")
        _failures.write("a worker failed", refusal, error, self._engine.name)
        self._loop.call_soon_threadsafe(self._fail_all, refusal)


class JobBatcher(Batcher):
    """Runs recommendations. Its workers start with the first one, since most models get none."""

    def __init__(self, engine: Engine, recommender: Recommender, workers: int) -> None:
        self._recommender = recommender
        super().__init__(engine, workers)

    def _new_queue(self) -> JobQueue:
        return JobQueue(self.workers, self._recommender.most_jobs)

    def _execute(self, batch: Taken) -> list[int]:
        started = time.monotonic_ns()
        self._recommender.run([job for job, _ in batch])
        self._engine.stats.add_busy_ns(time.monotonic_ns() - started)
        return [ticket for _, ticket in batch]

    async def run(self, call: _native.Call | Job, caller: Caller) -> None:
        if not self._threads:
            self.start()
        await super().run(call, caller)


def _fail(ended: asyncio.Future[None], error: RequestError) -> None:
    if not ended.done():
        ended.set_exception(error)
