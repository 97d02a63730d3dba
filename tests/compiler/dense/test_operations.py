"""Each lowering rule gives torch's answer, and what only resembles a rule is left to torch."""

from functools import partial
from math import inf

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from embserve.compiler.dense.backend.packing import Packer
from embserve.compiler.dense.compiler import DenseCompiler
from embserve.compiler.dense.precision import FP32
from embserve.compiler.dense.standalone import CompiledStage
from embserve.compiler.interpreter import Interpreter
from embserve.compiler.simplify import simplify
from embserve.convert.export.entry import Entry
from embserve.convert.export.live import cut_live
from embserve.model.graph import ROWS, Ref, Stage
from embserve.runtime.runners.cuda.lane import Lane
from embserve.runtime.runners.cuda.steps import CheckedStage

# `x` and `y` are [B, 4, 6], `v` is [B, 6], the integers `n` are [B, 6], `h` is [B, L, 6], and
# the booleans `pad` are [B, L]. `m` has the layers.
NATIVE = """
x.abs().sqrt() ; x.exp() ; x.expm1() ; x.abs().log() ; x.abs().log1p() ; x.sin() * x.cos() ; x.erf()
x.floor() ; x.ceil() ; x.trunc() ; (x * 2).round() ; n.floor() ; n.exp() ; -x ; -n ; n.abs()
x.sign() ; n.sign() ; x.reciprocal() ; x.abs().rsqrt() ; x.abs().log2() ; x.abs().log10()
x.square() ; x == y ; x > y ; x >= 0 ; n < 2 ; n <= 1.5 ; n != v.long() ; (x > 0) & (y > 0)
(x > 0) | (y > 0) ; (x > 0) ^ (y > 0) ; ~pad ; torch.logical_and(n, v) ; n.logical_not()
x.log().isnan() ; (1 / n).isinf() ; (1 / n).isfinite() ; (x.log() / n[:, None]).nan_to_num(1.0, 2.0)
torch.maximum(x, y) ; torch.min(n, n.flip(1)) ; torch.add(x, y, alpha=2) ; torch.sub(n, 3, alpha=2)
1 - x ; 2 / x ; n / 2 ; n * 0.5 ; n * (v > 0) ; n // 2 ; n % 3
torch.div(n, 2, rounding_mode="floor") ; n.int() * 2**30 ; n * 2**62 + n ; n.int() + n
(x * 3).long() ; x.bool() ; pad.float() ; pad.long() ; pad * 2.5 ; torch.addcmul(x, y, y, value=2)
torch.addcdiv(x, x, y) ; torch.lerp(x, y, 0.3) ; x**2 ; x**3 ; n**2 ; x.abs() ** 0.5
x.abs() ** -1.3 ; 2**x ; x.clamp(-0.5, 0.5) ; n.clamp(min=1) ; x.clamp(max=y)
torch.where(x > 0, x, 2.0) ; torch.where(v > 0, n, -1) ; torch.where(v > 0, 1.0, 0.0)
h.masked_fill(pad[..., None], -inf) ; n.masked_fill(v > 0, 7) ; assigned(x, y > 0, 3.0)
assigned(x, (slice(None), 1), v) ; assigned(h, (slice(None), slice(None), slice(1, 3)), 0.5)
F.relu(x) ; F.relu(n) ; F.relu6(x * 5) ; F.silu(x) ; F.mish(x) ; F.hardtanh(x)
F.hardsigmoid(x * 3) ; F.hardswish(x * 3) ; F.logsigmoid(x * 50) ; F.threshold(x, 0.2, 5)
F.selu(x) ; F.celu(x, 0.5) ; F.elu(x, 2) ; F.leaky_relu(x, 0.3) ; m.prelu(x)
F.softplus(x * 20, beta=2) ; F.gelu(x) ; F.gelu(x, approximate="tanh") ; F.glu(x, 1) ; x.sigmoid()
x.tanh() ; x.sum((1, 2)) ; h.sum(1, keepdim=True) ; pad.sum(1) ; h.mean(1) ; h.mean((1, 2))
h.amax(1) ; x.amin(2) ; pad.any(1) ; (x > -1).all(2) ; n.count_nonzero(1) ; h.max(1).values
h.floor().max(1).indices ; x.min(2, keepdim=True).indices ; h.argmax(2) ; x.log().argmin(1)
x.var(2) ; h.var(1, unbiased=False) ; x.std(1, keepdim=True) ; x.norm(dim=2) ; x.norm(p=1, dim=1)
x.norm(p=3, dim=(1, 2)) ; x.norm(p=inf, dim=2) ; torch.linalg.norm(x, dim=(1, 2))
F.normalize(h, dim=2) ; h.softmax(1) ; x.softmax(2) ; h.log_softmax(1)
h.masked_fill(pad[..., None], -inf).logsumexp(1) ; h @ x.mT ; h @ h.mT @ h ; x @ m.linear.bias[:6]
m.linear.bias[:4] @ x ; torch.baddbmm(x[..., :4], x, y.mT, beta=2, alpha=3)
torch.addmm(m.linear.bias, v, m.linear.weight.T) ; m.linear(h) ; m.bilinear(x, y)
torch.linalg.vecdot(x, y, dim=1) ; torch.tensordot(x, m.bilinear.weight, ([2], [1]))
torch.einsum("bld,bfd->blf", h, x) ; torch.einsum("...ij,...kj", x, y)
torch.einsum("bfd,ode,bfe->bo", x, m.bilinear.weight, y) ; torch.einsum("bld->bd", h)
x[:, :, None] * h[:, None] ; F.cosine_similarity(h, v[:, None], dim=2) ; F.pairwise_distance(x, y)
F.layer_norm(x, (4, 6)) ; m.norm(h) ; F.rms_norm(h, (6,)) ; m.group_norm(h.mT) ; m.batch_norm(h.mT)
m.batch_norm(v) ; F.scaled_dot_product_attention(h, h, h, is_causal=True)
F.scaled_dot_product_attention(x, h, h, ~pad[:, None], scale=0.3)
F.scaled_dot_product_attention(x, y, y, x[..., :4]) ; m.conv1d(h.mT) ; m.conv2d(x[:, None])
m.whole_rows(x[:, None]) ; F.max_pool1d(x, 2) ; F.avg_pool2d(x[:, None], 3, 1)
F.adaptive_avg_pool1d(h.mT, 1) ; m.gru(h)[0] ; m.gru(h)[1].transpose(0, 1)
m.lstm(h.transpose(0, 1))[1][1].sum(0) ; m.lstm(h.transpose(0, 1))[0][-1]
m.plain_gru(h, v[None])[0] ; torch.cat([h, x], 1) ; torch.cat([n, v], 1)
torch.stack([x, y], 3).flatten(1) ; torch.hstack([v, v]) ; x.permute(0, 2, 1).reshape(-1, 3, 8)
h.flatten(1) ; v[:, None].expand(-1, h.shape[1], -1) ; h.repeat(1, 2, 2) ; x.repeat_interleave(2, 1)
x[:, 1::2, -4:-1] ; h[:, -1] ; h[:, -3:] ; x.narrow(2, -3, 2) ; x.split([1, 3], 1)[1]
x.chunk(4, 2)[2] ; x.unbind(1)[2] ; h.flip(1, 2) ; F.pad(h, (1, 0, 2, 1), value=3)
x.new_zeros(x.shape[0], 2) + v[:, :2] ; torch.ones_like(n) * n ; torch.full_like(h, 2) - h
torch.arange(h.shape[1]) * pad ; torch.arange(h.shape[1], 0, -1) + pad ; (h @ h.mT).tril(-1)
x.triu(1) ; (h @ h.mT) * torch.eye(h.shape[1]) ; h / h.shape[1] ** 0.5 ; x[:, [3, 0, -1]]
x[:, [0, 1], [5, 2]] ; x.index_select(2, torch.tensor([1, 1, 4])) ; x.gather(1, (n % 4)[:, None])
h[torch.arange(h.shape[0]), n[:, 0] % 1 - 1] ; (x @ x.mT)[:, [1, 2, 3], [0, 0, -2]]
h + m.places(torch.arange(h.shape[1]))
"""
IN_TORCH = """
h.flip(1).cumsum(1)
h.cumsum(1) ; x.topk(2).values ; x.sort(1).indices ; torch.atan2(x, y)
torch.div(x, 0.3, rounding_mode="floor") ; torch.div(n, 2, rounding_mode="trunc") ; n % -3 ; x % 0.7
n & 5 ; n.sum(1) ; n.amax(1) ; x.round(decimals=1) ; (x.double() / 3).float()
F.pad(x, (1, 1), "reflect") ; F.max_pool1d(x, 2, padding=1) ; F.avg_pool1d(x, 4, ceil_mode=True)
F.adaptive_avg_pool1d(x, 4) ; m.grouped(h.mT) ; torch.einsum("bii->b", x[..., :4])
x.scatter(1, (n % 4)[:, None], 1.0) ; h.transpose(0, 1).cumsum(0).transpose(0, 1)
h.flatten(0, 1).cumprod(1).view(h.shape)
"""
CASES = {
    formula.strip(): is_native
    for text, is_native in ((NATIVE, True), (IN_TORCH, False))
    for formula in text.strip().replace("\n", ";").split(";")
}


def assigned(x, index, value):
    x = x.clone()
    x[index] = value
    return x


class Formulas(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.places, self.prelu = nn.Embedding(9, 6), nn.Embedding(40, 6), nn.PReLU(4)
        self.linear, self.bilinear = nn.Linear(6, 19), nn.Bilinear(6, 6, 3)
        self.norm, self.group_norm = nn.LayerNorm(6), nn.GroupNorm(2, 6)
        self.batch_norm = nn.BatchNorm1d(6)
        self.conv1d = nn.Conv1d(6, 5, 3, padding=2, dilation=2)
        self.grouped = nn.Conv1d(6, 4, 1, groups=2)
        self.conv2d, self.whole_rows = nn.Conv2d(1, 3, 2, stride=(1, 2)), nn.Conv2d(1, 3, (2, 6))
        self.gru = nn.GRU(6, 19, 2, batch_first=True, bidirectional=True)
        self.plain_gru = nn.GRU(6, 6, bias=False, batch_first=True)
        self.lstm = nn.LSTM(6, 5, 2, bidirectional=True)
        for tensor in *self.parameters(), self.batch_norm.running_mean:
            tensor.data.normal_(0, 0.5)
        self.eval()

    def forward(self, x, y, v, n, ids, pad):
        names = globals() | locals() | {"m": self, "h": self.table(ids), "F": F, "inf": inf}
        return {f"case_{index}": eval(formula, names) for index, formula in enumerate(CASES)}


def draw(rows, length):
    return {
        "x": torch.randn(rows, 4, 6),
        "y": torch.randn(rows, 4, 6),
        "v": torch.randn(rows, 6),
        "n": torch.randint(-4, 5, (rows, 6)),
        "ids": torch.randint(9, (rows, length)),
        "pad": torch.rand(rows, length) < 0.4,
    }


def dense_inputs(feature, rows, length):
    values = {Ref("input", name): tensor for name, tensor in draw(rows, length).items()}
    return values | {feature: torch.randn(rows, length, 6), ROWS: rows}


def alike(values):
    return {ref: torch.ones_like(t) if torch.is_tensor(t) else t for ref, t in values.items()}


@pytest.fixture(scope="module")
def graph():
    module = Formulas()
    return cut_live(Entry(module, module, draw(3, 7)), [])[0].converted().graph


def stage_of(graph, formula):
    result = graph.dense.outputs[f"case_{list(CASES).index(formula)}"]
    return Stage(graph.dense.nodes, {"result": result}).pruned()


@pytest.mark.slow
@pytest.mark.parametrize("formula", CASES)
def test_a_formula_matches_the_interpreter(graph, formula):
    stage = stage_of(graph, formula)
    sample = partial(dense_inputs, *graph.dense.reads("feature"))
    inputs, packer = stage.reads("input", "feature"), Packer(FP32)
    compiler = DenseCompiler(stage, graph.constants, inputs, lambda *s: alike(sample(*s)), packer)
    assert compiler.plan(compiler.usual_feeds).calls_torch != CASES[formula]
    compiled, oracle = CompiledStage(compiler), Interpreter(stage, graph.constants)
    for values in sample(9, 21), sample(1, 1), sample(2, 2):
        found, expected = compiled(values, []), oracle(values, [])
        torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5, equal_nan=True)


def replayed(stage, first, then):
    """Captures a CUDA graph on the values `first`, and returns its results for `then`."""
    lane = Lane(torch.device("cuda", 0))
    with lane.current():
        held = {ref: t.cuda() if torch.is_tensor(t) else t for ref, t in first.items()}
        stage(held, [])
        graph, results = lane.capture(lambda: stage(held, []))
        for ref in held.keys() - {ROWS}:
            held[ref].copy_(then[ref])
        graph.enqueue(lane.stream)
    lane.stream.synchronize()
    return results


@pytest.mark.slow
@pytest.mark.parametrize("formula", CASES)
def test_a_formula_keeps_its_answer_under_a_gpus_checks(graph, formula, device):
    stage, sample = stage_of(graph, formula), partial(dense_inputs, *graph.dense.reads("feature"))
    values = sample(9, 21)
    checked = CheckedStage(*simplify(stage, graph.constants, values), torch.device(device))
    found, checks = (
        checked(values, []) if device == "cpu" else replayed(checked, sample(9, 21), values)
    )
    assert not any(check.failed for check in checks)
    expected = Interpreter(stage, graph.constants)(values, [])
    # cuDNN rounds a long recurrence differently.
    bound = 2e-5 if device == "cpu" else 1e-4
    close = {"rtol": bound, "atol": bound, "equal_nan": True, "check_device": False}
    torch.testing.assert_close(found, expected, **close)
