"""Fused and unfused graphs agree, and the usual ways of writing a model do get fused."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import embserve
from embserve import _native
from embserve.compiler.dense.native_step import NativeStep
from embserve.compiler.dense.precision import usable_dense_dtype
from embserve.compiler.dry_run import sample_dense_inputs
from embserve.compiler.interpreter import Interpreter
from embserve.runtime.runners.cpu import CpuRunner
from tests.helpers.models import Attender, Ranker, converted, cut, parts_of, store
from tests.helpers.reference import assert_close


class Network(nn.Module):
    def __init__(self, body, *layers, dim=6):
        super().__init__()
        self.table, self.layers, self.body = nn.Embedding(9, dim), nn.ModuleList(layers), body

    def forward(self, x, ids):
        return self.body(x, self.table(ids), *self.layers)


def fused_operations(model):
    """Checks the fused graph against the stored one, and lists each step's operations."""
    parts = parts_of(model)
    fused = CpuRunner(parts, threads=3).dense
    unfused = Interpreter.unfused(model.graph.dense, model.graph.constants, torch.device("cpu"))
    for rows in 1, 2, 3, 5, 6, 7, 13, 200:
        values = sample_dense_inputs(parts, rows, length=3)
        for value in values.values():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                value.normal_()
        expected = unfused(values, [])
        for name, found in fused(values, []).items():
            assert_close(found, expected[name])
    return [
        [kernel.op for kernel in step.kernels] if isinstance(step, NativeStep) else step.node.family
        for step in fused.steps
    ]


def operations_of(body, *layers, width=10, dim=6):
    return fused_operations(
        cut(Network(body, *layers, dim=dim), torch.randn(4, width), torch.arange(4))
    )


@pytest.mark.parametrize(("dim", "hidden"), [(1, 1), (8, 40), (21, 129), (64, 600)])
def test_a_dlrm_becomes_one_program(dim, hidden):
    (program,) = fused_operations(converted(Ranker, dim=dim, hidden=hidden)[1])
    assert program == [
        *["linear_relu"] * 2,
        "dot_interaction",
        "linear_relu",
        "linear",
        "sigmoid",
    ]


def test_batch_norm_is_folded_and_the_rest_is_left_to_torch():
    steps = fused_operations(converted(Attender)[1])
    assert "softmax" in steps
    assert steps[-1] == ["linear_relu", "linear"]


@pytest.mark.parametrize("seed", range(6))
def test_random_mlps(seed):
    rng = random.Random(seed)
    sizes = [6] + [rng.choice([1, 5, 8, 16, 17, 64, 65, 200]) for _ in range(3)]
    layers = [nn.Linear(sizes[i], sizes[i + 1], bias=rng.random() < 0.7) for i in range(3)]
    steps = operations_of(lambda x, e, a, b, c: c(b(a(e).relu())).relu(), *layers)
    assert steps == [["linear_relu", "linear", "linear_relu"]]


def test_slices_and_stacks_cost_nothing():
    def body(x, e, last):
        vectors = torch.stack([x[:, 1:7], e, x[:, -6:]], dim=-2)
        return last((vectors @ vectors.permute(0, 2, 1))[:, [0, 2, -1], [1, 2, 0]]), vectors[:, 1]

    assert operations_of(body, nn.Linear(3, 2)) == [["dot_interaction", "linear"]]


def test_a_value_used_twice_is_not_activated_in_place():
    def body(x, e, first, second):
        hidden = first(e)
        return second(hidden.relu()) + hidden

    steps = operations_of(body, nn.Linear(6, 6), nn.Linear(6, 6))
    assert steps == [["linear", "relu", "linear", "add"]]


class Crosses(nn.Module):
    """A cross layer over 16 columns, written in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.full = nn.Linear(16, 16)
        self.down, self.up = nn.Parameter(torch.randn(3, 16)), nn.Parameter(torch.randn(16, 3))
        self.vector, self.bias = nn.Parameter(torch.randn(16, 1)), nn.Parameter(torch.randn(16, 1))

    def full_rank(self, x0, x):
        return x0 * self.full(x) + x

    def low_rank(self, x0, x):
        return x0 * (F.linear(F.linear(x, self.down), self.up) + self.bias[:, 0]) + x

    def on_columns(self, x0, x):
        x0, x = x0.unsqueeze(2), x.unsqueeze(2)
        return (x0 * (torch.matmul(self.full.weight, x) + self.bias) + x).squeeze(2)

    def by_vector(self, x0, x):
        return x0 * (x @ self.vector) + self.full.bias + x

    def by_vector_on_columns(self, x0, x):
        x0, x = x0.unsqueeze(2), x.unsqueeze(2)
        scale = torch.tensordot(x, self.vector, dims=([1], [0]))
        return (torch.matmul(x0, scale) + self.bias + x).squeeze(2)


@pytest.mark.parametrize(
    ("spelling", "layer"),
    [
        (Crosses.full_rank, ["linear", "multiply_add"]),
        (Crosses.low_rank, ["linear", "linear", "multiply_add"]),
        (Crosses.on_columns, ["linear", "multiply_add"]),
        (Crosses.by_vector, ["linear", "multiply_add", "add"]),
        (Crosses.by_vector_on_columns, ["linear", "multiply_add", "add"]),
    ],
)
def test_cross_layers_become_one_program(spelling, layer):
    def body(x, e, crosses):
        x0 = torch.cat([x, e], dim=1)
        return spelling(crosses, x0, spelling(crosses, x0, x0))

    (program,) = operations_of(body, Crosses())
    assert program.count("concat") == 1
    program.remove("concat")
    assert program == layer * 2


def test_a_deepfm_becomes_one_program():
    def body(x, e, deep, last):
        fields = torch.stack([e, x[:, :6], x[:, 4:]], dim=1)
        pairs = 0.5 * (fields.sum(1) ** 2 - (fields * fields).sum(1)).sum(1, keepdim=True)
        return (last(deep(fields.flatten(1)).relu()) + pairs).sigmoid()

    assert len(operations_of(body, nn.Linear(18, 9), nn.Linear(9, 1))) == 1


def test_a_bare_dot_product_is_fused_only_if_that_leaves_torch_nothing():
    assert operations_of(lambda x, e: (x * e).sum(1), width=6) == [["multiply", "sum"]]
    assert operations_of(lambda x, e: (x * e).sum(1).tanh(), width=6) == ["mul", "sum", "tanh"]


def test_arithmetic_broadcasts_as_torch_does():
    ramp = torch.arange(1.0, 13).view(4, 3)

    def body(x, e, layer):
        grid = layer(x.view(-1, 4, 5))
        return (
            (1 - grid) / ramp * e[:, None, :3] - x[:, :1, None],
            torch.addcmul(-grid, grid.square(), ramp[:, :1]).mean((1, 2)),
            (grid + ramp[0]).sum(-1) / 3,
            layer(x.view(-1, 4, 5)) + ramp,
        )

    assert len(operations_of(body, nn.Linear(5, 3), width=20)) == 1


@pytest.mark.parametrize(
    ("finish", "left_to_torch"),
    [
        (lambda y, e: torch.add(y, e, alpha=2), "add"),
        (lambda y, e: torch.div(y, 1e9, rounding_mode="floor"), "div"),
        (lambda y, e: y**3, "pow"),
        (lambda y, e: y[:, :, None] * e[:, None], "mul"),
        (lambda y, e: torch.cat([y, e], 1).view(-1, 2, 3, 2).sum((1, 3)), "sum"),
    ],
)
def test_what_only_looks_like_a_pattern_is_left_to_torch(finish, left_to_torch):
    assert left_to_torch in operations_of(lambda x, e, last: finish(last(e), e), nn.Linear(6, 6))


def test_bf16_rounds_each_layers_weights_and_inputs():
    layer = nn.Linear(7, 20).requires_grad_(False)
    network = Network(lambda x, e, a: a(torch.cat([x, e], 1)), layer, dim=4)
    parts = parts_of(cut(network, torch.randn(4, 3), torch.arange(4)))
    values, ran = sample_dense_inputs(parts, rows=9, length=1), []
    x, e = (values[ref].normal_() for ref in parts.graph.dense.reads("input", "feature"))
    (found,) = CpuRunner(parts, 1, "bf16").dense(values, ran).values()
    rounded = [tensor.bfloat16().float() for tensor in (torch.cat([x, e], 1), layer.weight)]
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
    with pytest.raises(ValueError, match="'fp32' or 'bf16'"):
        embserve.load(tmp_path, dense_dtype="fp16")


@pytest.mark.parametrize(
    "body",
    [
        lambda x, e, last: last(torch.stack([x[:, :6], e], dim=2).flatten(1)),
        lambda x, e, last: last(torch.cat([x[:, ::2], e, x[:, :1]], dim=1)),
        lambda x, e, last: last(
            torch.cat([e.view(-1, 2, 3), e.view(-1, 2, 3) * 2], dim=2).flatten(1)
        ),
        lambda x, e, last: last(torch.cat([e, e], 1).view(-1, 4, 3).transpose(1, 2).flatten(1)),
        lambda x, e, last: last(torch.cat([e, e], 1)[:, None].expand(-1, 3, -1)).sum(1),
        lambda x, e, last: (last(torch.cat([e, e], 1)),) * 2 + (e, x),
    ],
)
def test_rearrangements_within_a_row_keep_their_order(body):
    assert operations_of(body, nn.Linear(12, 3))
