import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import embserve
from embserve import _native
from embserve.compiler.dense.compiler import DenseCompiler
from embserve.compiler.dense.precision import Precision, usable_dense_dtype
from embserve.compiler.dense.standalone import CompiledStage
from embserve.model.graph import ROWS
from embserve.runtime.runners.cpu import CpuRunner
from tests.compiler.dense.networks import Network, draw, run
from tests.helpers.models import Ranker, converted, engine_of, parts_of, store
from tests.helpers.reference import assert_close


def test_bf16_rounds_each_layers_weights_and_inputs():
    layer = nn.Linear(17, 20)
    network = Network(lambda x, ids, h, a: a(torch.cat([x, h[:, 0]], 1)), layer, dim=7)
    compiler, ran = DenseCompiler.of_dense_stage(parts_of(network.converted), Precision("bf16")), []
    x, h = torch.randn(9, 10), torch.randn(9, 1, 7)
    inputs = {ROWS: 9} | dict(zip(compiler.inputs, (x, h), strict=True))
    (found,) = CompiledStage(compiler)(inputs, ran).values()
    rounded = [tensor.bfloat16().float() for tensor in (torch.cat([x, h[:, 0]], 1), layer.weight)]
    assert_close(found, F.linear(*rounded, layer.bias))
    assert [(k.op, k.rows, k.accumulator) for k in ran] == [("linear", "bf16", "fp32")]


def test_bf16_is_used_only_where_it_pays(tmp_path, caplog):
    module, model = converted(Ranker)
    inputs = Ranker.inputs(5)
    found = embserve.load(store(model, tmp_path), dense_dtype="bf16").infer(inputs)["logit"]
    exact = torch.equal(found, embserve.load(tmp_path).infer(inputs)["logit"])
    assert_close(found, module(**inputs)["logit"], 0.03)
    assert exact == ("run in fp32, not bf16" in caplog.text) != _native.has_bf16_instructions()

    assert usable_dense_dtype("bf16", torch.device("cuda")) == "fp32"
    assert "only for the CPU" in caplog.text
    with pytest.raises(ValueError, match="'fp32', 'bf16' or 'int8'"):
        embserve.load(tmp_path, dense_dtype="fp16")


def test_int8_needs_no_special_cpu_but_falls_back_on_a_gpu(caplog):
    assert usable_dense_dtype("int8", torch.device("cpu")) == "int8" and not caplog.text
    assert usable_dense_dtype("int8", torch.device("cuda")) == "fp32"
    assert "not int8: it is only for the CPU" in caplog.text


def joined(x, ids, h, user, top):
    return top(torch.cat([10 * user(x), h.sum(1), h[:, -1]], dim=1))


def target_attention(x, ids, h, candidate, score):
    query = candidate(x)[:, None].expand_as(h)
    weights = score(torch.cat([query, h, query - h, query * h], dim=2)).sum(2, keepdim=True)
    return (weights.masked_fill(ids[..., None] == 0, -torch.inf).softmax(1) * h).sum(1)


def transformer(x, ids, h, layer):
    return layer(h, src_key_padding_mask=ids == 0)[:, -1] * x[:, :1]


def recurrent(x, ids, h, gru):
    return gru(h)[0][:, -1] * x[:, :1]


@pytest.fixture(scope="module")
def sequence_models():
    """Gives each network with the number of its steps that are large enough for int8."""
    torch.manual_seed(0)
    encoder = nn.TransformerEncoderLayer(64, 2, 96, dropout=0, batch_first=True)
    return {
        "joined": (Network(joined, nn.Linear(10, 19), nn.Linear(147, 40), dim=64), 1),
        "din": (Network(target_attention, nn.Linear(10, 64), nn.Linear(256, 36), dim=64), 2),
        "sasrec": (Network(transformer, encoder, dim=64), 6),
        "gru": (Network(recurrent, nn.GRU(64, 48, batch_first=True), dim=64, length=13), 2),
    }


@pytest.mark.parametrize("dtype", ["int8", "bf16"])
@pytest.mark.parametrize("name", ["joined", "din", "sasrec", "gru"])
def test_sequence_models_run_in_lower_precision(sequence_models, name, dtype):
    network, large_steps = sequence_models[name]
    engine = engine_of(network.converted)
    # A load would refuse bf16 on a CPU that has to emulate it.
    engine.executor.runner = CpuRunner(engine.parts, 1, Precision(dtype))
    inputs = draw(20, 13)
    call = engine.decoder.accept(inputs)
    (found,), expected = engine.run_here(call).values(), network(**inputs)
    assert 1e-4 < (found - expected).norm() / expected.norm() < (0.03 if dtype == "int8" else 0.01)
    kernels = json.loads(call.trace())["kernels"]
    layers = [own for own in kernels if own["op"].startswith(("linear", "gru"))]
    lowered = [own for own in layers if own.get("rows") == dtype]
    if dtype == "bf16":
        assert lowered == layers != []
    else:
        assert sum(own["calls"] for own in lowered) == large_steps
        assert {own["accumulator"] for own in lowered} == {"int32"}


@pytest.mark.parametrize("name", ["joined", "din", "sasrec", "gru"])
def test_in_int8_a_rows_answer_ignores_its_batch_and_what_is_shared(sequence_models, name):
    engine = engine_of(sequence_models[name][0].converted, threads=2, dense_dtype="int8")
    assert engine.executor.runner.int8_layers

    def answer(inputs, shared=()):
        return next(iter(run(engine, inputs, shared)[0].values()))

    inputs = draw(150, 13)
    inputs["x"][1::7] *= 1000
    together = answer(inputs)
    for rows in slice(10), slice(10, 12), slice(140, 150), slice(149, 150):
        assert torch.equal(answer({n: t[rows] for n, t in inputs.items()}), together[rows])
    for shared in inputs:
        repeated = inputs | {shared: inputs[shared][:1].repeat(150, 1)}
        assert torch.equal(answer(inputs, [shared]), answer(repeated))
