"""Hands requests from the event loop to a model's workers, and their endings back."""

import asyncio
import logging
import threading

from embserve import _native
from embserve.errors import RequestError
from embserve.model.engine import Engine

_log = logging.getLogger("embserve.serving")


class Caller:
    """One connection, which has one request under way at a time. For the event loop only."""

    __slots__ = ("gone", "waiting")

    def __init__(self) -> None:
        self.gone = False
        self.waiting: asyncio.Future[None] | None = None

    def leave(self) -> None:
        self.gone = True
        if self.waiting:
            _fail(self.waiting, caller_left())


def caller_left() -> RequestError:
    return RequestError("the caller disconnected", 499, "disconnected")


class Batcher:
    """All methods are for the event loop's thread, which alone touches `_waiting`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._queue = engine.new_queue()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._last_ticket = 0
        self._wake_is_due = False
        self._workers: list[threading.Thread] = []

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        for _ in range(self._engine.options.workers):
            worker = threading.Thread(
                target=self._work, name=f"worker-{self._engine.name}", daemon=True
            )
            worker.start()
            self._workers.append(worker)

    def stop(self) -> None:
        """Lets the workers finish what is queued."""
        self._queue.close()
        for worker in self._workers:
            worker.join()

    @property
    def depth(self) -> int:
        return self._queue.depth()

    async def run(self, call: _native.Call, caller: Caller) -> None:
        """Returns once the call has its answer or its failure. Raises if it won't get either."""
        if caller.gone:
            raise caller_left()
        self._last_ticket = ticket = self._last_ticket + 1
        if not self._queue.push(call, ticket):
            message = f"model {self._engine.name!r} has too much work waiting: try again shortly"
            raise RequestError(message, 503, "overloaded")
        # At the end of this turn of the loop, so that the requests read in it share a batch.
        if not self._wake_is_due:
            self._wake_is_due = True
            self._loop.call_soon(self._wake)

        caller.waiting = self._waiting[ticket] = ended = self._loop.create_future()
        timer = None
        if (seconds := call.seconds_left) is not None:
            # uvloop counts whole milliseconds, and would otherwise fire up to one early.
            timer = self._loop.call_later(seconds + 0.0015, _time_out, ended)
        try:
            await ended
        finally:
            del self._waiting[ticket]
            caller.waiting = None
            if timer:
                timer.cancel()

    def _wake(self) -> None:
        self._wake_is_due = False
        self._queue.wake()

    def _end(self, tickets: list[int]) -> None:
        for ticket in tickets:
            ended = self._waiting.get(ticket)
            if ended and not ended.done():
                ended.set_result(None)

    def _fail_all(self) -> None:
        for ended in self._waiting.values():
            _fail(ended, RequestError("a worker failed: try again", 500, "internal"))

    def _work(self) -> None:
        while True:
            try:
                batch = self._queue.take(True)
                if batch is None:
                    return
                tickets = self._engine.run(batch)
                del batch  # Or its requests would stay in memory until the next one comes.
                if tickets:
                    self._loop.call_soon_threadsafe(self._end, tickets)
            except Exception:
                # The batch is lost, and with it which requests it held.
                _log.exception("a worker failed", extra={"model": self._engine.name})
                self._loop.call_soon_threadsafe(self._fail_all)


def _time_out(ended: asyncio.Future[None]) -> None:
    _fail(
        ended, RequestError("the request's timeout passed before it was answered", 504, "timeout")
    )


def _fail(ended: asyncio.Future[None], error: RequestError) -> None:
    if not ended.done():
        ended.set_exception(error)
