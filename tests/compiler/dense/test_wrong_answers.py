"""The ways in which graph optimizers are known to change a model's answers."""

from math import inf

import pytest
import torch
from torch import nn

from tests.compiler.dense.networks import Network, draw, run
from tests.helpers.models import engine_of
from tests.helpers.reference import assert_close


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"axis": 2},
        {"axis": 1},
        {"keys": (0, 2, 1, 3)},
        {"keys": (0, 1, 3, 2)},
        {"keys": (0, 3, 2, 1)},
        {"values": (0, 2, 3, 1)},
        {"scale": 0.3},
    ],
)
def test_what_is_nearly_attention_keeps_its_meaning(change):
    """The length, the heads and a head's width are all 4, so no shape tells the axes apart."""
    own = {"axis": 3, "keys": (0, 2, 3, 1), "values": (0, 2, 1, 3), "scale": 0.5} | change

    def body(x, ids, h, *layers):
        q, k, v = (layer(h).view(h.shape[0], 4, 4, 4) for layer in layers)
        scores = q.transpose(1, 2) @ k.permute(own["keys"]) * own["scale"]
        return (scores.softmax(own["axis"]) @ v.permute(own["values"])).transpose(1, 2).flatten(2)

    network = Network(body, *(nn.Linear(16, 16) for _ in "qkv"), length=4)
    kernels = network.check(draw(1, 4), draw(4, 4), draw(9, 4))
    assert change or "attention" in kernels


def masked(scores, is_padding, low):
    return scores + is_padding * low if low == -1e4 else scores.masked_fill(is_padding, low)


@pytest.mark.parametrize("low", [None, -1e4, -inf], ids=["boolean", "-1e4", "-inf"])
@pytest.mark.parametrize("stretch", [1, 9])
def test_a_mask_is_not_taken_for_a_length(low, stretch):
    def body(x, ids, h, norm, *layers):
        for q, k, v in layers[:3], layers[3:]:
            h, is_padding = norm(h), (ids == 0)[:, None]
            if low is None:
                mixed = nn.functional.scaled_dot_product_attention(q(h), k(h), v(h), ~is_padding)
            else:
                mixed = masked(q(h) @ k(h).mT / 4, is_padding, low).softmax(2) @ v(h)
            h = h + mixed
        return h[:, -1]

    histories = torch.tensor([[0, 0, 5, 7], [5, 7, 0, 0], [5, 0, 7, 0], [0, 5, 7, 0]])
    if low != -inf:  # Under the other masks, a history that is all padding has an answer too.
        histories = torch.cat([histories, torch.zeros_like(histories[:1])])
    inputs = {"x": torch.zeros(len(histories), 10), "ids": histories.repeat_interleave(stretch, 1)}
    alone = ({n: t[row : row + 1] for n, t in inputs.items()} for row in range(len(histories)))
    network = Network(body, nn.LayerNorm(16), *(nn.Linear(16, 16) for _ in range(6)))
    # Adding -1e4 rounds a score to three decimals, and an all-padding row keeps that rounding.
    assert "window" in network.check(*alone, inputs, tolerance=1e-3 if low == -1e4 else 1e-5)


def test_a_finite_mask_skips_nothing_that_a_large_score_could_outweigh():
    def body(x, ids, h, k):
        scores = (k(h) * x[:, :1, None]).sum(2)
        return (masked(scores, ids == 0, -1e4).softmax(1)[:, None] @ k(h)).squeeze(1)

    network, inputs = Network(body, nn.Linear(16, 16)), draw(40, 20)
    inputs["ids"][:, :10] = 0
    inputs["x"] *= 1e6
    assert (network(**inputs) - network.layers[0](network.table.weight[0])).abs().sum(
        1
    ).min() < 1e-4
    network.check(inputs)


def test_a_small_variance_does_not_cancel():
    wide, narrow = nn.LayerNorm(256), nn.LayerNorm(4, elementwise_affine=False)
    nn.init.normal_(wide.bias)

    def body(x, ids, h, wide, narrow):
        return wide(x[:, :1] + h[:, 0] * 0), narrow(x[:, 1:5])

    engine = engine_of(Network(body, wide, narrow, dim=256).converted)
    x = torch.tensor([[1234.0, 40000, 40001, 40002, 40003, 0, 0, 0, 0, 0]])
    for scale in 1, 1.1:
        outputs, kernels = run(engine, draw(1, 1) | {"x": x * torch.tensor([scale] + [1] * 9)})
        assert not any(op.startswith("aten.") for op in kernels)
        assert_close(outputs["output_0"][0], wide.bias)
        assert_close(outputs["output_1"][0], [-1.3416, -0.4472, 0.4472, 1.3416], 1e-4)


def test_a_value_used_twice_is_not_activated_in_place():
    def body(x, ids, h, first, second):
        hidden = first(h)
        return second(hidden.relu()) + hidden

    assert "linear_relu" not in Network(body, nn.Linear(16, 16), nn.Linear(16, 16)).check()


@pytest.mark.parametrize(
    "body",
    [
        lambda x, e, last: last(torch.stack([x[:, :6], e], dim=2).flatten(1)),
        lambda x, e, last: last(torch.cat([x[:, ::2], e, x[:, :1]], dim=1)),
        lambda x, e, last: last(torch.cat([e.view(-1, 2, 3), e.view(-1, 2, 3) * 2], 2).flatten(1)),
        lambda x, e, last: last(torch.cat([e, e], 1).view(-1, 4, 3).transpose(1, 2).flatten(1)),
        lambda x, e, last: last(torch.cat([e, e], 1)[:, None].expand(-1, 3, -1)).sum(1),
        lambda x, e, last: (last(torch.cat([e, e], 1)),) * 2 + (e, x),
    ],
)
def test_rearrangements_within_a_row_keep_their_order(body):
    network = Network(lambda x, ids, h, last: body(x, h[:, -1], last), nn.Linear(12, 3), dim=6)
    assert "linear" in network.check()
