"""A request's way from the link to a worker and back, and what happens if its batch fails."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import torch

import embserve
from embserve.serving import helper
from embserve.updates.rows import checked_rows
from tests.helpers.dispatch import dispatching
from tests.helpers.models import T, bare_tables, engine_of


@pytest.fixture
def engine():
    return engine_of(bare_tables({"t": T}, {"f": ("t", "sum")}))


def run(main):
    return asyncio.run(asyncio.wait_for(main, 30))


def answers(engine, *waves, runs_on_port=False):
    """Sends each wave of ids as one batch. A refusal is given as its status."""

    async def main():
        async with dispatching(engine, runs_on_port=runs_on_port) as server:
            asked = ([server.ask({"f": [id_]}) for id_ in wave] for wave in waves)
            return [await asyncio.gather(*wave) for wave in asked]

    return [[r if type(r) is int else r["f"][0, 0] for r in wave] for wave in run(main())]


def fail_first(count, function):
    calls = iter(range(count))

    def failing(*arguments):
        if next(calls, None) is not None:
            raise MemoryError if count == 1 else RuntimeError("broken")
        return function(*arguments)

    return failing


def test_a_worker_that_loses_a_batch_fails_its_callers_and_lives(engine, monkeypatch):
    engine.executor.runner.native = None
    monkeypatch.setattr(engine.executor, "run", fail_first(1, engine.executor.run))
    assert answers(engine, [0, 1], [2]) == [[503, 503], [30]]  # It ran out of memory.


def test_after_a_failed_batch_each_request_is_tried_alone(engine, monkeypatch):
    engine.executor.runner.native = None
    monkeypatch.setattr(engine.executor.runner, "run", fail_first(2, engine.executor.runner.run))
    assert answers(engine, [0, 1, 2], [3]) == [[500, 20, 30], [40]]


@pytest.mark.parametrize("runs_on_port", [False, True])
def test_a_native_model_needs_no_python_in_the_engine(engine, runs_on_port, monkeypatch):
    for name in "bind", "run", "count_labels":
        monkeypatch.delattr(helper.Helper, name)
    found = answers(engine, [0, 1, 9], [2] * 65, runs_on_port=runs_on_port)
    assert found == [[10, 20, 400], [30] * 65]
    assert engine.stats.totals().batch_rows.sum == 67
    assert sum(engine.stats.totals().batch_rows.counts) == 2


@pytest.mark.parametrize("changes_ids", [False, True])
@pytest.mark.parametrize("runs_on_port", [False, True])
def test_no_batch_runs_during_an_update(engine, runs_on_port, changes_ids):
    async def main():
        async with dispatching(engine, runs_on_port=runs_on_port) as server:
            with server.served.updater.pause(changes_ids):
                asked = asyncio.create_task(server.ask({"f": [1]}))
                assert not (await asyncio.wait([asked], timeout=0.05))[0]
                assert server.served.native.open == 1
                rows = checked_rows(engine.manifest, "t", [1], [[7.0, 7.0]]).patch
                rows.write_into(engine.parts.tables["t"])
            return (await asked)["f"].tolist()

    assert run(main()) == [[7, 7]]


def test_a_timeout_is_kept_while_a_large_body_waits_to_be_decoded(engine, monkeypatch):
    release, bind = threading.Event(), engine.decoder.bind
    monkeypatch.setattr(engine.decoder, "ids_stage", SimpleNamespace(program=None))

    def held(call):
        release.wait(30)
        engine.decoder.ids_stage = None
        return bind(call)

    async def main():
        async with dispatching(engine) as server:
            first = asyncio.create_task(server.ask({"f": [1]}))
            await asyncio.sleep(0)
            late = await server.ask({"f": [1] * 20_000}, timeout=20_000)
            assert (late, first.done()) == (504, False)
            release.set()
            return (await first)["f"].tolist()

    monkeypatch.setattr(engine.decoder, "bind", held)
    assert run(main()) == [[20, 20]]


@pytest.mark.parametrize("runs_on_port", [False, True])
def test_an_ids_stage_that_needs_torch_never_runs_on_the_event_loop(
    tmp_path, runs_on_port, monkeypatch
):
    class Crossed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = torch.nn.EmbeddingBag(1000, 4)

        def forward(self, history, item):
            return self.bag((history * 31 + item[:, None] * 17) % 1000)

    model, threads = Crossed(), []
    example = torch.randint(99, (3, 5)), torch.randint(99, (3,))
    engine = embserve.load(embserve.save(model, tmp_path / "m", example))._engine
    bind, history, item = engine.decoder.bind, torch.arange(5)[None], torch.arange(2000)

    def watched(call):
        threads.append(threading.current_thread().name)
        return bind(call)

    async def main():
        async with dispatching(engine, runs_on_port=runs_on_port) as server:
            return await server.ask({"history": history, "item": item})

    monkeypatch.setattr(engine.decoder, "bind", watched)
    (found,) = run(main()).values()
    assert torch.allclose(torch.tensor(found).float(), model(history, item), atol=1e-6)
    assert threads == ["embserve-worker"]
