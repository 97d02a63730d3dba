"""Fused and unfused graphs agree, and the usual ways of writing a model do get fused."""

import random

import pytest
import torch
from torch import nn

from embserve.model.cpu_runner import CpuRunner
from embserve.model.interpreter import Interpreter
from embserve.model.native_step import NativeStep
from embserve.model.samples import sample_dense_inputs
from tests.helpers.models import Attender, Ranker, converted, cut, parts_of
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
        s.program.operations() if isinstance(s, NativeStep) else s.node.family for s in fused.steps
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
        "concat",
        "linear_relu",
        "linear",
        "sigmoid",
    ]


def test_batch_norm_is_folded_and_the_rest_is_left_to_torch():
    steps = fused_operations(converted(Attender)[1])
    assert "softmax" in steps
    assert steps[-1] == ["concat", "linear_relu", "linear"]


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

    assert operations_of(body, nn.Linear(6, 6), nn.Linear(6, 6)) == [
        ["linear"],
        "relu",
        ["linear"],
        "add",
    ]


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
