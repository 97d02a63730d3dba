"""Tests which parts of the ids stage run natively, and how the computed ids are checked."""

import json

import pytest
import torch
from torch import nn

from embserve.errors import RequestError
from embserve.runtime.decode.ids_stage import IdsStage
from embserve.runtime.in_process import Model
from tests.helpers.models import cut, engine_of, parts_of

OFFSETS = torch.tensor([0, 10, 30])


class Lookups(nn.Module):
    """A model that outputs the ids that it looked up, because row i of its table holds i."""

    def __init__(self, *computations, rows=35):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.arange(rows * 1.0)[:, None])
        self.computations = computations

    def forward(self, x, y):
        found = [self.table(compute(x, y)) for compute in self.computations]
        return torch.cat([rows.flatten(1) for rows in found], dim=1)


def served(module, **example):
    converted = cut(module, *example.values())
    left = [node.family for node in IdsStage(parts_of(converted)).left.nodes]
    return engine_of(converted), [family for family in left if family != "slice"]


def ids(rows, *shape):
    return torch.randint(5, (rows, *shape), generator=torch.Generator().manual_seed(rows))


@pytest.mark.parametrize(
    ("compute", "left"),
    [
        (lambda x, y: x[:, 1], []),
        (lambda x, y: (x + OFFSETS)[:, 1:3].contiguous().view(-1, 2, 1) % 3, []),
        (lambda x, y: x[:, [2, 0]] * 2 + 1, []),
        (lambda x, y: (x - 7) % torch.tensor([3, 4, 5]), []),
        (lambda x, y: x.unbind(1)[2][:, None].expand(-1, 2), []),
        (lambda x, y: (x + OFFSETS.unsqueeze(0))[:, 1:], []),
        (lambda x, y: (x[:, 0] * 31 + y) % 17, ["select", "mul", "add"]),
        (lambda x, y: (y / 2).long() + 1, ["div", "_to_copy"]),
        (lambda x, y: 9 - y, ["rsub"]),
    ],
)
def test_folded_ids_are_those_of_torch(compute, left):
    module = Lookups(compute)
    engine, found = served(module, x=ids(4, 3), y=ids(4))
    assert found == left
    for rows in 1, 2, 9:
        x, y = ids(rows, 3), ids(rows)
        assert torch.equal(Model(engine).infer({"x": x, "y": y})["output_0"], module(x, y))


def test_a_sequence_is_folded_at_any_length():
    module = Lookups(lambda x, y: x % 3)
    engine, left = served(module, x=ids(4, 6), y=ids(4))
    assert left == []
    for length in 1, 50:
        x = ids(3, length)
        assert torch.equal(Model(engine).infer({"x": x})["output_0"], module(x, None))


@pytest.mark.parametrize(
    "computations",
    [
        [lambda x, y: x + OFFSETS],
        [lambda x, y: x + x.new_tensor([0, 10, 30]).unsqueeze(0)],
        [lambda x, y: torch.stack([x[:, 0], x[:, 1], x[:, 2]], dim=1) + OFFSETS],
        [lambda x, y: torch.cat([x[:, :1], x[:, 1:2] + 10, (x[:, 2] + 30)[:, None]], dim=1)],
        [lambda x, y: x[:, 0], lambda x, y: x[:, 1] + 10, lambda x, y: 30 + x[:, 2]],
    ],
)
def test_an_id_never_reads_another_fields_rows(computations):
    engine, _ = served(Lookups(*computations), x=ids(4, 3), y=ids(4))
    model = Model(engine)
    assert model.infer({"x": [[9, 19, 4], [0, 0, 0]]})["output_0"].tolist() == [
        [9, 29, 34],
        [0, 10, 30],
    ]
    for bad, message in [
        ([15, 0, 0], "row 1: id 15 .* 0 to 9"),
        ([0, -3, 0], "row 1: id -3 .* 0 to 19"),
        ([0, 0, 5], "row 1: id 5 .* 0 to 4"),
    ]:
        with pytest.raises(RequestError, match=message):
            model.infer({"x": [[0, 0, 0], bad]})
    assert engine.stats.unknown_ids() == [3]


def test_a_shift_past_a_padding_row_is_not_a_field():
    engine, _ = served(Lookups(lambda x, y: x + 2, lambda x, y: y), x=ids(4, 3), y=ids(4))
    assert Model(engine).infer({"x": [[-2, 32, -1]], "y": [34]})["output_0"].tolist() == [
        [0, 34, 1, 34]
    ]


@pytest.mark.parametrize(
    "compute", [lambda x, y: x[:, 0].long() % 7, lambda x, y: (x[:, 0].long() + y) % 7]
)
def test_ids_carried_as_floats_must_be_whole_and_exact(compute):
    engine, _ = served(Lookups(compute), x=ids(4, 3).float(), y=ids(4))

    def infer(id_, dtype=torch.float32):
        x = torch.tensor([[id_, 0.5, 1e30]], dtype=dtype)
        return Model(engine).infer({"x": x, "y": [0]})["output_0"].item()

    assert infer(2**24 - 1) == (2**24 - 1) % 7
    for id_ in 2.5, 2**24 + 1:
        with pytest.raises(RequestError, match=r"'x' holds .* must be whole and below 16777216"):
            infer(id_)


def test_a_wide_float_id_is_never_downcast_and_a_shared_row_is_looked_up_once():
    module = Lookups(lambda x, y: x[:, 0].long() % 7, lambda x, y: y)
    engine, _ = served(module, x=ids(4, 3).float(), y=ids(4))
    x = torch.tensor([[2**24 + 1, 0, 0]], dtype=torch.float64)
    call = engine.decoder.accept({"x": x, "y": ids(20)})
    assert engine.run_here(call)["output_0"][:, 0].tolist() == [(2**24 + 1) % 7] * 20
    assert engine.stats.totals().ids_by_table == [21]
    assert "ids" in [kernel["op"] for kernel in json.loads(call.trace())["kernels"]]


@pytest.mark.parametrize("shared", ["history", "weights", "history weights"])
@pytest.mark.parametrize("masks", [False, True])
def test_ids_and_their_weights_may_each_be_shared(shared, masks):
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.EmbeddingBag(5, 2, mode="sum")

        def forward(self, history, weights, y):
            weights = weights * (history != 0) if masks else weights
            return self.table(history, per_sample_weights=weights) + y[:, None]

    module, inputs = Weighted(), {"history": ids(6, 3), "weights": torch.rand(6, 3), "y": ids(6)}
    engine, _ = served(module, **inputs)
    sent = inputs | {name: inputs[name][:1] for name in shared.split()}
    expected = module(*(sent[name].expand(given.shape).clone() for name, given in inputs.items()))
    assert torch.allclose(Model(engine).infer(sent)["output_0"], expected)
