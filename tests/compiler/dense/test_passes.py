"""Each pass removes the work that it is meant to, as the compiled program shows."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from embserve.compiler.dense.ir.sizes import Polynomial
from embserve.compiler.dense.ir.values import Scope
from embserve.compiler.interpreter import Interpreter
from embserve.model.graph import ROWS, Node, Ref, Stage
from tests.compiler.dense.networks import Network, draw, run
from tests.helpers.models import Attender, Ranker, converted, engine_of


def degree(size):
    """Returns the power of the sequence's length in a size."""
    return len(size.terms[-1][0]) if isinstance(size, Polynomial) else 0


def layers_of(plan, scope=Scope.ROW):
    """Lists each linear step's number of weights, and whether it runs for each token."""
    steps = (step for group in plan.phases[scope].groups for step in group.steps)
    return sorted((s.weight_count, degree(s.work) > 0) for s in steps if s.weight_count)


def mlp(inputs, outputs=8):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def test_a_layer_over_user_and_item_does_the_users_half_once():
    network = Network(lambda x, ids, h, top: top(torch.cat([h.mean(1), x], 1)), mlp(26))
    network.check(draw(9, 5) | {"ids": draw(1, 5)["ids"]})
    plan = network.plan(shared={"ids"})
    assert layers_of(plan, Scope.REQUEST) == [(16 * 32, False)]
    assert layers_of(plan) == [(32 * 8, False), (10 * 32, False)]


def test_a_layer_over_candidate_and_token_does_the_candidates_half_once():
    def body(x, ids, h, top):
        return top(torch.cat([h, x[:, None].expand(-1, h.shape[1], -1)], 2)).sum(1)

    network = Network(body, mlp(26))
    network.check()
    assert layers_of(network.plan()) == [(32 * 8, True), (10 * 32, False), (16 * 32, True)]


@pytest.mark.parametrize(
    "pick",
    [
        lambda h, ids: h[:, -1],
        lambda h, ids: h[torch.arange(h.shape[0]), (ids != 0).sum(1) - 1],
        lambda h, ids: h.gather(1, ((ids != 0).sum(1) - 1).view(-1, 1, 1).expand(-1, 1, 8)),
    ],
)
def test_the_last_layer_runs_only_for_the_position_that_is_read(pick):
    def body(x, ids, h, q, k, top):
        return pick(top(F.scaled_dot_product_attention(q(h), k(h), h, is_causal=True)), ids)

    network = Network(body, nn.Linear(16, 4), nn.Linear(16, 4), mlp(16))
    network.check()
    assert [count for count, per_token in layers_of(network.plan()) if per_token] == [16 * 4]
    assert degree(network.plan().phases[Scope.ROW].work) == 1


def test_padding_skips_the_layers_before_its_mask():
    network = Network(lambda x, ids, h, top: (top(h) * (ids != 0)[..., None]).sum(1), mlp(16))
    network.check()
    steps = [step for group in network.plan().phases[Scope.ROW].groups for step in group.steps]
    assert [bool(step.windows) for step in steps if step.weight_count] == [True, True]


def test_attention_takes_memory_in_proportion_to_the_length():
    def body(x, ids, h, q, k):
        places = torch.arange(h.shape[1])
        allowed = (places[:, None] >= places) & (ids != 0)[:, None]
        return (q(h) @ k(h).mT + torch.where(allowed, 0.0, -1e9)).softmax(2) @ h

    network = Network(body, nn.Linear(16, 4), nn.Linear(16, 4))
    network.check(draw(2, 1), draw(2, 700))
    assert max(degree(buffer.pitch) for buffer in network.plan().buffers) == 1


def test_a_chain_with_a_norm_and_a_softmax_is_one_loop():
    def body(x, ids, h, norm):
        return F.gelu(norm(h * 2 + 1)).masked_fill(h > 1, -9).softmax(2)

    assert Network(body, nn.LayerNorm(16)).check() == ["reduction"]


def test_a_long_chain_reuses_its_memory():
    network = Network(
        lambda x, ids, h, top: top(h), nn.Sequential(*(mlp(16, 16) for _ in range(8)))
    )
    (group,) = network.plan().phases[Scope.ROW].groups
    assert len(group.steps) == 16
    assert len(group.slots) == 2


@pytest.mark.parametrize(("dim", "hidden"), [(1, 1), (8, 40), (21, 129), (64, 600)])
def test_a_dlrm_computes_only_the_pairs_that_it_reads(dim, hidden):
    module, model = converted(Ranker, dim=dim, hidden=hidden)
    outputs, kernels = run(engine_of(model), inputs := Ranker.inputs(13))
    torch.testing.assert_close(outputs, module(**inputs))
    assert dim == 1 or "dot_interaction" in kernels


def test_batch_norm_is_folded_into_the_layer_before_it():
    _, kernels = run(engine_of(converted(Attender)[1]), Attender.inputs(3))
    assert "linear_relu" in kernels


class Crosses(nn.Module):
    """A cross layer over 26 columns, written in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.full = nn.Linear(26, 26)
        self.down, self.up = nn.Parameter(torch.randn(3, 26)), nn.Parameter(torch.randn(26, 3))
        self.vector, self.bias = nn.Parameter(torch.randn(26, 1)), nn.Parameter(torch.randn(26, 1))

    def full_rank(self, x0, x):
        return x0 * self.full(x) + x

    def low_rank(self, x0, x):
        return x0 * (F.linear(F.linear(x, self.down), self.up) + self.bias[:, 0]) + x

    def on_columns(self, x0, x):
        x0, x = x0.unsqueeze(2), x.unsqueeze(2)
        return (x0 * (torch.matmul(self.full.weight, x) + self.bias) + x).squeeze(2)

    def by_vector_on_columns(self, x0, x):
        x0, x = x0.unsqueeze(2), x.unsqueeze(2)
        scale = torch.tensordot(x, self.vector, dims=([1], [0]))
        return (torch.matmul(x0, scale) + self.bias + x).squeeze(2)


@pytest.mark.parametrize(
    "spelling", ["full_rank", "low_rank", "on_columns", "by_vector_on_columns"]
)
def test_any_spelling_of_a_cross_layer_reads_packed_weights(spelling):
    def body(x, ids, h, crosses):
        x0, cross = torch.cat([x, h[:, -1]], dim=1), getattr(crosses, spelling)
        return cross(x0, cross(x0, x0))

    kernels = Network(body, Crosses()).check()
    assert "linear" in kernels
    assert not any(op == "matmul" or op.startswith("aten.") for op in kernels)


def test_the_interpreter_frees_each_value_after_its_last_use():
    nodes = [Node("n0", "aten.exp.default", [Ref("input", "x")])]
    for index in range(1, 20):
        nodes.append(Node(f"n{index}", "aten.sin.default", [nodes[-1].ref]))
    interpreter = Interpreter(Stage(nodes, {"y": nodes[-1].ref}), {})
    with torch.profiler.profile(profile_memory=True) as profile:
        interpreter({ROWS: 1, Ref("input", "x"): torch.zeros(1, 1000)}, [])
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    held = torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0)
    assert 4000 < held.max() <= 3 * 4000


def test_a_transpose_is_right_for_whole_and_partial_blocks():
    network = Network(lambda x, ids, h: h.mT.flatten(1) * 2, dim=37)
    network.check(*(draw(3, length) for length in (1, 4, 16, 17, 70)))
