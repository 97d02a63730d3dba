"""Work on shared rows runs once, and gives the same answers as a request with repeated rows."""

from itertools import combinations

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from embserve.limits import Limits
from tests.compiler.dense.networks import Network, draw, run
from tests.helpers.models import (
    Attender,
    Ranker,
    bare_tables,
    converted,
    engine_of,
    run_together,
)
from tests.helpers.reference import assert_close


class Towers(nn.Module):
    """A user tower that moves, folds and counts the batch, between torch and native steps."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(70, 8)
        self.each, self.user, self.item = nn.Linear(8, 8), nn.Linear(11, 8), nn.Linear(8, 8)

    def forward(self, age, item, history):
        rows, length = item.shape[0], history.shape[1]
        seen, candidate = self.items(history), self.item(self.items(item))
        folded = self.each(seen.reshape(rows * length, 8)).tanh()
        by_time = seen.transpose(0, 1).cumsum(0)
        last = folded.view(rows, length, 8)[torch.arange(rows), (history > 0).sum(1) - 1]
        user = self.user(torch.cat([age, last], dim=1)).atan()
        scores = (
            (user * candidate).sum(1)
            + (by_time * candidate).sum((0, 2))
            + (folded * candidate[:, None].expand(-1, length, -1).flatten(0, 1))
            .view(rows, -1)
            .sum(1)
        )
        return {"score": scores, "user": user, "count": (history > 0).sum(1), "age": age}

    @staticmethod
    def inputs(rows):
        return {"age": torch.randn(rows, 3), **Attender.inputs(rows)}


@pytest.fixture(scope="module")
def models():
    return {kind: converted(kind) for kind in (Ranker, Attender, Towers)}


@pytest.mark.parametrize("kind", [Ranker, Attender, Towers])
def test_any_inputs_may_be_shared(models, kind):
    module, model = models[kind]
    engine = engine_of(model, limits=Limits(max_batch_rows=8))
    inputs = kind.inputs(17)  # The last piece has one row.
    for count in range(1, len(inputs)):
        for shared in combinations(inputs, count):
            repeated = {n: t[:1].expand_as(t) if n in shared else t for n, t in inputs.items()}
            expected = module(**repeated)
            for name, found in run(engine, inputs, shared)[0].items():
                assert_close(found, expected[name] if isinstance(expected, dict) else expected)


def test_a_dlrm_does_its_users_part_once(models):
    _, kernels = run(engine_of(models[Ranker][1]), Ranker.inputs(9), {"dense", "user"})
    shared = {op: calls for op, calls in kernels.items() if op.endswith("_shared")}
    assert shared == {"linear_relu_shared": 2, "dot_interaction_shared": 1, "linear_shared": 1}
    assert kernels["dot_interaction"] == kernels["linear_relu"] == 1


def test_a_user_tower_runs_once_in_torch_too(models):
    engine, inputs = engine_of(models[Towers][1]), Towers.inputs(9)
    _, kernels = run(engine, inputs, {"age", "history"})
    for op in "aten.cumsum", "aten.atan":
        assert kernels[f"{op}_shared"] == 1
        assert op not in kernels
    assert (kernels["linear_shared"], kernels["linear"]) == (2, 1)
    assert not any(op.endswith("_shared") for op in run(engine, inputs)[1])


@pytest.mark.parametrize("kind", [Ranker, Attender, Towers])
def test_requests_with_shared_rows_merge_into_one_batch(models, kind):
    module, model = models[kind]
    requests = [kind.inputs(rows) for rows in (5, 2, 9)]
    shared = [{n: t if n == "item" else t[:1] for n, t in own.items()} for own in requests]
    calls, sizes = run_together(engine_of(model), shared)
    assert sizes == [16]
    for call, inputs in zip(calls, shared, strict=True):
        rows = len(inputs["item"])
        expected = module(**{n: t.expand(rows, *t.shape[1:]) for n, t in inputs.items()})
        assert_close(call.take_outputs()[0], tree_leaves(expected)[0])


def test_a_long_shared_history_is_counted_and_looked_up_once():
    def body(x, ids, h, query):
        return ((query(x)[:, None] @ h.mT).softmax(2) @ h).sum(2)

    network = Network(body, nn.Linear(10, 128), dim=128)
    engine, inputs = engine_of(network.converted), draw(1, 2048) | {"x": torch.randn(1025, 10)}
    outputs, _ = run(engine, inputs)
    h = network.table(inputs["ids"][0])
    expected = ((network.layers[0](inputs["x"]) @ h.T).softmax(1) @ h).sum(1, keepdim=True)
    assert_close(outputs["output_0"], expected, 1e-4)
    assert engine.stats.totals().ids_by_table == [2048]


def test_a_long_shared_bag_is_pooled_once_for_all_pieces(models):
    module, model = models[Ranker]
    engine, tags = engine_of(model), torch.randint(30, (1, 500_000))
    inputs = Ranker.inputs(65_536) | {"tags": tags}
    outputs, kernels = run(engine, inputs)
    first = {name: tensor[:1] for name, tensor in inputs.items()}
    assert_close(outputs["logit"][:1], module(**first)["logit"], 1e-3)
    assert engine.stats.totals().ids_by_table == [65_536, 65_536, 500_000]
    assert kernels["dot_interaction"] >= 128


def test_equal_candidates_tie_exactly_in_any_piece():
    model = converted(Ranker, dim=21, hidden=129)[1]
    inputs = {n: t[:1].expand_as(t).contiguous() for n, t in Ranker.inputs(17).items()}
    outputs, _ = run(engine_of(model, limits=Limits(max_batch_rows=8)), inputs, {"dense", "tags"})
    assert len(outputs["logit"].unique()) == 1


def test_bare_tables_give_a_shared_feature_to_every_row():
    table = torch.randn(5, 3)
    model = bare_tables({"t": table}, {"a": ("t", "none"), "b": ("t", "sum")})
    inputs = {"a": torch.tensor([[4, 1]]), "b": torch.tensor([0, 2, 3])}
    outputs, _ = run(engine_of(model), inputs)
    assert torch.equal(outputs["a"], table[inputs["a"]].expand(3, 2, 3))
    assert torch.equal(outputs["b"], table[inputs["b"]])
