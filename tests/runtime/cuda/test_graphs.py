"""Which batches replay as CUDA graphs, and that a replay gives each batch its own answer."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from embserve.runtime.runners.cuda.graph_cache import MOST_GRAPHS, RUNS_BEFORE_CAPTURE, GraphCache
from embserve.runtime.runners.cuda.lane import Lane
from embserve.runtime.runners.cuda.steps import CheckedStage
from tests.helpers.models import Attender, converted, engine_of
from tests.helpers.reference import assert_close


@pytest.fixture(scope="module")
def attender():
    return converted(Attender)


def replays(engine, module, inputs):
    """Checks the answer, and returns whether a CUDA graph gave it."""
    call, rows = engine.decoder.accept(inputs), len(inputs["item"])
    expected = module(inputs["item"], inputs["history"].expand(rows, -1))
    assert_close(engine.run_here(call)["output_0"], expected.reshape(rows))
    return any(kernel["op"] == "cuda_graph" for kernel in json.loads(call.trace())["kernels"])


def test_the_cache_keeps_the_shapes_that_were_used_last():
    cache = GraphCache()
    for shape in range(MOST_GRAPHS + 1):
        due = [cache.count_run(shape) for _ in range(RUNS_BEFORE_CAPTURE)]
        assert due == [False] * (RUNS_BEFORE_CAPTURE - 1) + [True]
        cache.put(shape, f"graph {shape}")
        assert cache.get(0) == "graph 0"
    assert (cache.get(1), cache.get(2)) == (None, "graph 2")
    assert not cache.count_run(1)  # A dropped shape has to earn its graph again.
    cache.put("failed", None)
    assert not any(cache.count_run("failed") for _ in range(2 * RUNS_BEFORE_CAPTURE))


@pytest.mark.gpu
@pytest.mark.parametrize("on_host", [[], ["item"]])
@pytest.mark.parametrize("shared", [False, True])
def test_each_length_replays_once_it_has_come_back(attender, on_host, shared):
    module, model = attender
    engine = engine_of(model, "cuda", on_host)
    for length in 50, 1, 600, 50:
        seen = []
        for rows in range(17, 19 + RUNS_BEFORE_CAPTURE):
            inputs = Attender.inputs(rows, length)
            inputs["history"] = inputs["history"][: 1 if shared else rows]
            seen.append(replays(engine, module, inputs))
        assert seen[RUNS_BEFORE_CAPTURE:] == [True, True]


@pytest.mark.gpu
def test_lanes_capture_and_drop_graphs_side_by_side(attender):
    module, model = attender
    engine = engine_of(model, "cuda", workers=2)
    requests = [Attender.inputs(3, 1 + turn // 12) for turn in range(12 * (MOST_GRAPHS + 20))]
    with ThreadPoolExecutor(4) as threads:
        assert any(list(threads.map(lambda inputs: replays(engine, module, inputs), requests)))


@pytest.mark.gpu
def test_a_stage_that_cannot_be_captured_runs_op_by_op(attender, monkeypatch, caplog):
    run = CheckedStage.__call__

    def waiting(*arguments):
        torch.ones(1, device="cuda").item()
        return run(*arguments)

    module, model = attender
    with monkeypatch.context() as patched:
        patched.setattr(CheckedStage, "__call__", waiting)
        engine = engine_of(model, "cuda")
        assert not any(replays(engine, module, Attender.inputs(3, 9)) for _ in range(6))
    assert caplog.text.count("without a CUDA graph") == 1
    assert any(replays(engine, module, Attender.inputs(3, 10)) for _ in range(6))


@pytest.mark.gpu
def test_a_lane_stops_capturing_when_its_graphs_hold_too_much(attender, monkeypatch):
    module, model = attender
    engine = engine_of(model, "cuda")
    assert any(replays(engine, module, Attender.inputs(3, 9)) for _ in range(6))
    monkeypatch.setattr("embserve.runtime.runners.cuda.lane.MOST_POOL_BYTES", 1)
    assert not any(replays(engine, module, Attender.inputs(3, 10)) for _ in range(6))
    assert replays(engine, module, Attender.inputs(3, 9))


@pytest.mark.gpu
def test_a_lane_leaves_its_stream_to_the_next():
    device = torch.device("cuda", 0)
    first = Lane(device).stream.handle
    assert Lane(device).stream.handle == first
