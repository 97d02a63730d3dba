import asyncio
import threading

import pytest
import torch

from embserve import RequestError
from embserve.serving.batcher import Batcher, Caller
from tests.helpers.models import T, bare_tables, engine_of


def answers(engine, *waves):
    """Sends each wave of ids at once. A refusal is given as its status."""

    async def ask(batcher, id_):
        call = engine.accept({"f": torch.tensor([id_])})
        try:
            await batcher.run(call, Caller())
            return call.take_outputs()[0][0, 0]
        except RequestError as error:
            return error.status

    async def main():
        batcher = Batcher(engine)
        batcher.start()
        await asyncio.sleep(0.25)  # Until the worker waits, so that a wave is one batch.
        try:
            return [await asyncio.gather(*(ask(batcher, id_) for id_ in wave)) for wave in waves]
        finally:
            batcher.stop()

    return asyncio.run(asyncio.wait_for(main(), 30))


@pytest.fixture(params=[False, True], ids=["on a worker", "on the loop"])
def engine(request):
    return engine_of(bare_tables({"t": T}, {"f": ("t", "sum")}), lone_cpu=request.param)


def fail_first(count, function):
    calls = iter(range(count))

    def failing(*arguments):
        if next(calls, None) is not None:
            raise MemoryError if count == 1 else RuntimeError("broken")
        return function(*arguments)

    return failing


def test_a_worker_that_loses_a_batch_fails_its_callers_and_lives(engine, monkeypatch):
    monkeypatch.setattr(engine, "run", fail_first(1, engine.run))
    assert answers(engine, [0, 1], [2]) == [[503, 503], [30]]  # It ran out of memory.


def test_after_a_failed_batch_each_request_is_tried_alone(engine, monkeypatch):
    monkeypatch.setattr(engine._runner, "run", fail_first(2, engine._runner.run))
    assert answers(engine, [0, 1, 2], [3]) == [[500, 20, 30], [40]]


def test_only_a_lone_cpu_runs_batches_on_the_loop_and_only_brief_ones(engine, monkeypatch):
    run, on_loop = engine.run, []

    def watched(batch):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return run(batch)

    monkeypatch.setattr(engine, "run", watched)
    assert answers(engine, [0, 1], [2] * 65) == [[10, 20], [30] * 65]
    assert on_loop == [engine.options.lone_cpu, False]


def test_no_batch_runs_during_an_update(engine):
    async def main():
        batcher = Batcher(engine)
        batcher.start()
        with batcher.paused():
            asked = asyncio.create_task(
                batcher.run(engine.accept({"f": torch.tensor([1])}), Caller())
            )
            await asyncio.sleep(0.05)
            assert not asked.done()
        await asked
        batcher.stop()

    asyncio.run(asyncio.wait_for(main(), 30))
