import asyncio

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
        await asyncio.sleep(0.05)  # Until the worker waits, so that a wave is one batch.
        try:
            return [await asyncio.gather(*(ask(batcher, id_) for id_ in wave)) for wave in waves]
        finally:
            batcher.stop()

    return asyncio.run(asyncio.wait_for(main(), 30))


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


def test_a_worker_that_loses_a_batch_fails_its_callers_and_lives(engine, monkeypatch):
    monkeypatch.setattr(engine, "run", fail_first(1, engine.run))
    assert answers(engine, [0, 1], [2]) == [[500, 500], [30]]


def test_after_a_failed_batch_each_request_is_tried_alone(engine, monkeypatch):
    monkeypatch.setattr(engine._runner, "run", fail_first(2, engine._runner.run))
    assert answers(engine, [0, 1, 2], [3]) == [[500, 20, 30], [40]]
