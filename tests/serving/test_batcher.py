import asyncio
import threading

import pytest
import torch

from embserve import RequestError
from embserve.serving.batcher import Batcher
from embserve.serving.caller import Caller
from embserve.updates.rows import checked_rows
from tests.helpers.models import T, bare_tables, engine_of


class TakenInTurn:
    """A real queue, which a worker may take from only once the loop has left it a whole wave."""

    def __init__(self, queue):
        self._queue, self._turns = queue, threading.Semaphore(0)

    def __getattr__(self, name):
        return getattr(self._queue, name)

    def take_if_within(self, *most):
        return self._queue.take_if_within(*most) or self._turns.release()

    def take(self, wait):
        self._turns.acquire()
        return self._queue.take(wait)

    def close(self):
        self._queue.close()
        self._turns.release()


def answers(engine, on_loop, *waves):
    """Sends each wave of ids as one batch. A refusal is given as its status."""

    async def ask(batcher, id_):
        call = engine.decoder.accept({"f": torch.tensor([id_])})
        try:
            await batcher.run(call, Caller())
            return call.take_outputs()[0][0, 0]
        except RequestError as error:
            return error.status

    async def main():
        batcher = Batcher(engine, runs_on_loop=on_loop)
        batcher._queue = TakenInTurn(batcher._queue)
        batcher.start()
        try:
            return [await asyncio.gather(*(ask(batcher, id_) for id_ in wave)) for wave in waves]
        finally:
            batcher.stop()

    return asyncio.run(asyncio.wait_for(main(), 30))


pytestmark = pytest.mark.parametrize("on_loop", [False, True], ids=["on a worker", "on the loop"])


@pytest.fixture
def engine():
    return engine_of(bare_tables({"t": T}, {"f": ("t", "sum")}))


def fail_first(count, function):
    calls = iter(range(count))

    def failing(*arguments):
        if next(calls, None) is not None:
            raise MemoryError if count == 1 else RuntimeError("broken")
        return function(*arguments)

    return failing


def test_a_worker_that_loses_a_batch_fails_its_callers_and_lives(engine, on_loop, monkeypatch):
    monkeypatch.setattr(engine.executor, "run", fail_first(1, engine.executor.run))
    assert answers(engine, on_loop, [0, 1], [2]) == [[503, 503], [30]]  # It ran out of memory.


def test_after_a_failed_batch_each_request_is_tried_alone(engine, on_loop, monkeypatch):
    monkeypatch.setattr(engine.executor.runner, "run", fail_first(2, engine.executor.runner.run))
    assert answers(engine, on_loop, [0, 1, 2], [3]) == [[500, 20, 30], [40]]


def test_the_loop_runs_only_brief_batches_and_only_if_it_is_told_to(engine, on_loop, monkeypatch):
    run, ran_on_loop = engine.executor.run, []

    def watched(batch):
        ran_on_loop.append(threading.current_thread() is threading.main_thread())
        return run(batch)

    monkeypatch.setattr(engine.executor, "run", watched)
    assert answers(engine, on_loop, [0, 1], [2] * 65) == [[10, 20], [30] * 65]
    assert ran_on_loop == [on_loop, False]


def test_no_batch_runs_during_an_update(engine, on_loop):
    async def main():
        batcher = Batcher(engine, runs_on_loop=on_loop)
        call = engine.decoder.accept({"f": torch.tensor([1])})
        batcher.start()
        try:
            with batcher.paused():
                asked = asyncio.create_task(batcher.run(call, Caller()))
                await asyncio.sleep(0)  # In this turn of the loop the request is queued,
                await asyncio.sleep(0)  # and in this one the loop would run it or wake a worker.
                assert batcher._queue.take(False) is None
                assert batcher.depth == 1
                rows = checked_rows(engine.manifest, "t", [1], [[7.0, 7.0]]).patch
                rows.write_into(engine.parts.tables["t"])
            await asked
        finally:
            batcher.stop()
        return call.take_outputs()[0].tolist()

    assert asyncio.run(asyncio.wait_for(main(), 30)) == [[7, 7]]
