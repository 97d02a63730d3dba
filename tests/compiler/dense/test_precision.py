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
from tests.compiler.dense.networks import Network
from tests.helpers.models import Ranker, converted, parts_of, store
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
