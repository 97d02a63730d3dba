"""Compares whole models, on each device, with the modules that they were imported from."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from embserve import Model, ModelError, RequestError
from embserve.limits import Limits
from embserve.runtime.runners.cuda.batch_views import BatchViews
from embserve.runtime.runners.placement import tables_on_gpu
from embserve.tables.rows import ROW_TYPES
from tests.helpers.models import (
    Attender,
    Ranker,
    T,
    bare_tables,
    converted,
    engine_of,
    run_together,
)
from tests.helpers.reference import assert_close


@pytest.fixture(scope="module")
def ranker():
    return converted(Ranker)


@pytest.fixture(scope="module")
def attender():
    return converted(Attender)


def traced(engine, inputs):
    call = engine.decoder.accept(inputs)
    return engine.run_here(call), json.loads(call.trace())


def test_any_batch_matches_the_module(ranker, device):
    module, model = ranker
    served = Model(engine_of(model, device, threads=2))
    for rows in 10, 2, 10, 1, 7, 8, 9, 33, 512, 1300:
        inputs = Ranker.inputs(rows, tags=3 if rows % 2 else 2)
        found, expected = served.infer(inputs), module(**inputs)
        assert list(found) == ["probability", "logit"]
        for name in found:
            assert_close(found[name], expected[name])


@pytest.mark.parametrize(
    "held_as",
    [
        lambda t: t.numpy(),
        lambda t: t.numpy().copy(order="F"),
        lambda t: t.flip(0).numpy()[::-1],
        lambda t: torch.stack([t, t + 1], -1)[..., 0],
        lambda t: torch.cat([t, t])[len(t) :],
        lambda t: t.double() if t.is_floating_point() else t.int(),
        lambda t: torch._neg_view(-t) if t.is_floating_point() else t,
        lambda t: t.clone().requires_grad_(t.is_floating_point()),
    ],
)
def test_the_layout_of_a_callers_tensors_changes_nothing(ranker, held_as):
    served, inputs = Model(engine_of(ranker[1])), Ranker.inputs(6)
    found = served.infer({name: held_as(tensor) for name, tensor in inputs.items()})
    assert torch.equal(found["logit"], served.infer(inputs)["logit"])


def test_sequences_of_any_length_match_the_module(attender, device):
    module, model = attender
    served = Model(engine_of(model, device))
    for rows, length in (1, 1), (1, 9), (6, 2), (40, 20), (700, 3):
        inputs = Attender.inputs(rows, length)
        assert_close(served.infer(inputs)["output_0"], module(**inputs).reshape(rows))


def test_only_like_requests_merge(attender, device):
    module, model = attender
    requests = [
        Attender.inputs(rows, length) for rows, length in [(2, 5), (1, 20), (3, 5), (7, 20)]
    ]
    calls, sizes = run_together(engine_of(model, device), requests)
    assert sizes == [5, 8]
    for call, inputs in zip(calls, requests, strict=True):
        assert_close(call.take_outputs()[0], module(**inputs).reshape(-1))


def test_a_non_finite_output_fails_only_its_own_request(attender, device):
    module, model = attender
    good, padding = Attender.inputs(2), Attender.inputs(1)
    padding["history"].zero_()
    calls, sizes = run_together(engine_of(model, device), [good, padding, good])
    assert sizes == [5]
    with pytest.raises(RequestError, match="'output_0' is not finite"):
        calls[1].take_outputs()
    assert_close(calls[2].take_outputs()[0], module(**good))


@pytest.mark.parametrize("on_host", [[], ["user"], ["user", "item", "tags"]])
def test_a_shared_row_equals_a_repeated_one(ranker, device, on_host):
    module, model = ranker
    engine = engine_of(model, device, on_host, limits=Limits(max_batch_rows=16))
    inputs = Ranker.inputs(40)
    inputs |= {name: inputs[name][:1] for name in ("dense", "user", "tags")}
    repeated = {name: tensor.expand(40, *tensor.shape[1:]) for name, tensor in inputs.items()}
    assert_close(Model(engine).infer(inputs)["logit"], module(**repeated)["logit"])
    # The CPU looks the shared id up once, and a GPU once for each piece.
    assert engine.stats.totals().ids_by_table[0] == (1 if device == "cpu" else 3)


@pytest.mark.parametrize("dtype", ROW_TYPES)
def test_bare_tables_of_each_type(dtype, device):
    features = {"a": ("t", "mean"), "b": ("t", "none"), "c": ("u", "sum", {"weighted": True})}
    model = bare_tables({"t": T, "u": T[:, :1]}, features, {"t": dtype})
    served = Model(engine_of(model, device))
    inputs = {
        "a": [1, 3],
        "a.lengths": [0, 2],
        "c": [[1, 2], [0, 0]],
        "c.weights": [[10.0, 100], [1, 1]],
    }
    found = served.infer(inputs | {"b": [[0, 1, 2], [3, 3, 0]]})
    assert found["a"].tolist() == [[0, 0], [30, 30]]
    assert found["b"][..., 1].tolist() == [[10, 20, 30], [40, 40, 10]]
    assert found["c"].tolist() == [[3200], [20]]
    assert served.infer(inputs | {"b": [2, 0]})["b"].tolist() == [[30, 30], [10, 10]]


def test_a_bad_id_poisons_nothing(device):
    served = Model(engine_of(bare_tables({"t": T}, {"f": ("t", "sum")}), device))
    for bad in 4, -2, 2**32 + 1, 2**63 - 1:
        with pytest.raises(RequestError, match=f"feature 'f', row 0: id {bad} "):
            served.infer({"f": [bad]})
        assert served.infer({"f": [1]})["f"].tolist() == [[20, 20]]


def test_batches_keep_to_both_budgets(device):
    limits = Limits(max_batch_rows=32, max_batch_ids=100)
    engine = engine_of(bare_tables({"t": T}, {"f": ("t", "sum")}), device, limits=limits)
    shapes = [(32, 1)] * 3 + [(33, 1), (10, 30), (1, 5000)]
    calls, sizes = run_together(
        engine, [{"f": torch.ones(shape, dtype=torch.int64)} for shape in shapes]
    )
    assert sizes == [32, 32, 32, 32, 1, 3, 3, 3, 1, 1]
    for call, (rows, length) in zip(calls, shapes, strict=True):
        assert call.take_outputs()[0].tolist() == [[20 * length] * 2] * rows


def test_many_threads_get_their_own_answers(ranker, device):
    module, model = ranker
    served = Model(engine_of(model, device, workers=3))
    requests = [Ranker.inputs(1 + index % 50, tags=2) for index in range(300)]
    with ThreadPoolExecutor(8) as threads:
        for inputs, found in zip(requests, threads.map(served.infer, requests), strict=True):
            assert_close(found["logit"], module(**inputs)["logit"])


def test_loads_in_inference_mode_and_takes_an_empty_sequence_from_the_host(device):
    model = bare_tables({"t": T, "u": T}, {"f": ("t", "none"), "g": ("u", "sum")})
    with torch.inference_mode():
        served = Model(engine_of(model, device, on_host=["t"]))
    found = served.infer({"f": torch.zeros(2, 0, dtype=torch.int64), "g": [1, 2]})
    assert (found["f"].shape, found["g"][:, 0].tolist()) == ((2, 0, 2), [20, 30])


def test_small_tables_go_to_the_gpu_first(ranker):
    manifest = ranker[1].manifest
    assert tables_on_gpu(manifest, 0) == set()
    assert tables_on_gpu(manifest, (30 + 50) * 32) == {"tags", "user"}
    assert tables_on_gpu(manifest, 2**30) == {"tags", "user", "item"}


@pytest.mark.gpu
def test_the_trace_shows_the_device_and_each_move(ranker):
    module, model = ranker
    tables = [
        replace(t, dtype="fp16" if t.name == "item" else "fp32") for t in model.manifest.tables
    ]
    model = replace(model, manifest=replace(model.manifest, tables=tuple(tables)))
    inputs = Ranker.inputs(5, tags=2)
    found, trace = traced(engine_of(model, "cuda", on_host=["item"]), inputs)
    assert_close(found["logit"], module(**inputs)["logit"], 1e-2)
    lookups = {(k["device"], k["rows"]) for k in trace["kernels"] if k["op"] == "lookup"}
    assert lookups == {("cpu", "fp16"), ("cuda:0", "fp32")}
    assert {("cuda_graph", "cuda:0"), ("aten.linear", "cuda:0")} <= {
        (k["op"], k["device"]) for k in trace["kernels"]
    }
    assert [(move["from"], move["to"]) for move in trace["moves"]] == [
        ("cpu", "cuda:0"),
        ("cuda:0", "cpu"),
    ]


@pytest.mark.gpu
def test_a_gpu_that_disagrees_with_the_cpu_refuses_the_load(ranker, monkeypatch):
    outputs = BatchViews.outputs
    monkeypatch.setattr(BatchViews, "outputs", lambda *args: [out + 0.1 for out in outputs(*args)])
    with pytest.raises(ModelError, match=r"on the GPU, against the CPU, .* is off by 0\.1"):
        engine_of(ranker[1], "cuda")


@pytest.mark.gpu
def test_running_out_of_memory_fails_only_that_batch():
    served = Model(engine_of(bare_tables({"t": torch.ones(4, 1024)}, {"f": ("t", "none")}), "cuda"))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (64 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(RequestError, match="memory ran out") as refusal:
            served.infer({"f": torch.zeros(1, 200_000, dtype=torch.int64)})
        assert refusal.value.status == 503
        assert served.infer({"f": [1]})["f"].sum() == 1024
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
