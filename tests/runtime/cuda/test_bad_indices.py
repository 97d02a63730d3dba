"""An index that is out of range fails its own request, and never reaches a GPU's kernels."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from embserve import RequestError
from embserve.compiler.interpreter import Interpreter
from embserve.errors import BadIndexError
from embserve.model.graph import ROWS, Ref
from embserve.runtime.runners.cuda.graph_cache import RUNS_BEFORE_CAPTURE
from embserve.runtime.runners.cuda.steps import CheckedStage
from tests.helpers.models import cut, engine_of, run_together
from tests.helpers.reference import assert_close

# `x` is [B, 4], and `k` is [B, 1]. Each comes with the lowest valid index.
INDEXINGS = {
    "gather": (lambda x, k: x.gather(1, k), 0),
    "index": (lambda x, k: x[torch.arange(x.shape[0]), k[:, 0]], -4),
    "one_hot": (lambda x, k: x * F.one_hot(k[:, 0], 4), 0),
    "scatter": (lambda x, k: x.scatter(1, k, 1.0), 0),
    "scatter_add": (lambda x, k: x.scatter_add(1, k, x), 0),
    "scatter_reduce": (lambda x, k: x.scatter_reduce(1, k, x, "amax"), 0),
}


class Picker(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.body = nn.Embedding(9, 4).requires_grad_(False), body
        self.converted = cut(self, torch.tensor([1, 2, 3]), torch.tensor([[1], [2], [3]]))

    def forward(self, ids, k):
        return self.body(self.table(ids), k)


def request(k):
    return {"ids": torch.tensor([5]), "k": torch.tensor([[k]])}


def run_checked(module, k):
    """Runs the GPU's steps on the CPU, which would raise for any index that they let through."""
    graph = module.converted.graph
    (feature,) = graph.dense.reads("feature")
    values = {ROWS: 1, Ref("input", "k"): torch.tensor([[k]]), feature: module.table.weight[5:6]}
    outputs, checks = CheckedStage(graph.dense, graph.constants, torch.device("cpu"))(values, [])
    errors = [type(check.error()) for check in checks if check.failed]
    if not errors:
        torch.testing.assert_close(outputs, Interpreter(graph.dense, graph.constants)(values, []))
    return errors


@pytest.mark.parametrize("kind", INDEXINGS)
def test_the_checks_flag_exactly_the_indices_that_torch_refuses(kind):
    body, least = INDEXINGS[kind]
    module = Picker(body)
    for k in -(2**62), -5, -4, -1, 0, 3, 4, 2**32 + 1:
        assert run_checked(module, k) == ([] if least <= k < 4 else [BadIndexError])


def test_the_checks_flag_an_integer_that_is_divided_by_zero(device):
    module = Picker(lambda x, k: x * (7 // k))
    engine = engine_of(module.converted, device)
    with pytest.raises(RequestError, match=r"ZeroDivision|divided by zero"):
        engine.infer(request(0))
    assert_close(engine.infer(request(2))["output_0"], module(**request(2)))


@pytest.mark.parametrize("kind", INDEXINGS)
def test_a_bad_index_fails_only_its_own_request(kind, device):
    module = Picker(INDEXINGS[kind][0])
    engine = engine_of(module.converted, device)
    for bad in 4, -5, 2**32 + 1:
        calls, sizes = run_together(engine, [request(0), request(bad), request(3)])
        assert sizes == [3]
        with pytest.raises(RequestError, match="too large for what it indexes") as refusal:
            calls[1].take_outputs()
        assert refusal.value.status == 400
        assert_close(calls[2].take_outputs()[0], module(**request(3)))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.places = nn.Embedding(9, 4), nn.Embedding(8, 4)

    def forward(self, history):
        rows = self.items(history) + self.places(torch.arange(history.shape[1]))
        return rows[:, [0, 2]].sum(1)


def test_a_sequence_must_fit_its_positions_and_its_constant_indices(device):
    module = Positions().requires_grad_(False)
    engine = engine_of(cut(module, torch.randint(9, (3, 5))), device)
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        for length in 9, 2:
            with pytest.raises(RequestError, match="too long or too large"):
                engine.infer({"history": torch.randint(9, (2, length))})
        history = torch.randint(9, (2, 8))
        assert_close(engine.infer({"history": history})["output_0"], module(history))
