"""Rules for products, normalization layers, attention, convolution and pooling."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.sizes import Size, product
from embserve.compiler.dense.ir.values import BOOL, FLOAT
from embserve.compiler.dense.lowering.arithmetic import clamp, mean, norm, total, where
from embserve.compiler.dense.lowering.registry import lowers
from embserve.compiler.dense.lowering.tensor import (
    Tensor,
    apply,
    broadcast,
    concat,
    contract,
    require,
)
from embserve.compiler.dense.lowering.views import (
    below_diagonal,
    flatten,
    floor_quotient,
    pad_with,
    transpose,
)

# A convolution or a pooling reads one slice for each place in its kernel.
_MOST_KERNEL_PLACES = 64


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Like `contract`, but refuses to broadcast the summed axis, as torch's products do."""
    require(a.build.symbols.equal(a.shape[-1], b.shape[-1]))
    return contract(a, b)


@lowers("matmul", "mm", "bmm", "mv", "dot")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if b.rank == 1:
        return _dot(a, b)
    columns = transpose(b, -1, -2)
    return _dot(a, columns) if a.rank == 1 else _dot(a.unsqueeze(-2), columns.unsqueeze(-3))


@lowers("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = _dot(x if weight.rank == 1 else x.unsqueeze(-2), weight)
    value, build = result.use.value, x.build
    if not bias:
        return result
    if not isinstance(value.op, ir.Linear) or bias.shape != weight.shape[:1]:
        return result + bias
    inputs, _ = build.open_linear(result.use, label := build.new_label())
    outputs, addend = {result.rank - 1: result.shape[-1]}, bias.expand(result.shape).use
    return replace(result, use=build.linear(inputs, label, value.op.weights, outputs, [addend]))


@lowers("addmm", "baddbmm")
def addmm(x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    result = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return result + (x if beta == 1 else x * beta) if beta else result


@lowers("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = _dot(_dot(b.unsqueeze(-2).unsqueeze(-2), weight), a.unsqueeze(-2))
    return result + bias if bias else result


lowers("outer")(lambda a, b: a.unsqueeze(1) * b)
lowers("linalg_vecdot")(lambda a, b, dim=-1: total(a * b, dim))


@lowers("tensordot")
def tensordot(a: Tensor, b: Tensor, ours: Sequence[int], theirs: Sequence[int]) -> Tensor:
    left = list(range(a.rank))
    shared = {b.axis(dim): a.axis(own) for own, dim in zip(ours, theirs, strict=True)}
    right = [shared.get(axis, a.rank + axis) for axis in range(b.rank)]
    kept = [label for label in left + right if label not in shared.values()]
    return _einsum([a, b], [left, right], kept)


@lowers("einsum")
def einsum(equation: str, tensors: Sequence[Tensor], path: object = None) -> Tensor:
    terms, arrow, wanted = equation.replace(" ", "").partition("->")

    def labels(term: str, rank: int) -> list[int]:
        before, dots, after = term.partition("...")
        hidden = range(len(before) + len(after) - rank, 0) if dots else ()
        return [*map(ord, before), *hidden, *map(ord, after)]

    given = [labels(term, x.rank) for term, x in zip(terms.split(","), tensors, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    hidden = -min(0, *itertools.chain(*given))
    return _einsum(tensors, given, labels(wanted, len(wanted.replace("...", "")) + hidden))


def _einsum(tensors: Sequence[Tensor], given: Sequence[list[int]], wanted: list[int]) -> Tensor:
    def arranged(x: Tensor, own: list[int], labels: list[int]) -> Tensor:
        """Sums the axes that `labels` lacks, and gives `x` one axis for each of the labels."""
        require(len(set(own)) == len(own))
        if summed := [axis for axis, label in enumerate(own) if label not in labels]:
            x, own = total(x, summed), [label for label in own if label in labels]
        sizes = dict(zip(own, x.shape, strict=True))
        x = x.permute([own.index(label) for label in labels if label in own])
        return x.reshape([sizes.get(label, 1) for label in labels])

    result, own = tensors[0], given[0]
    for step, (x, theirs) in enumerate(zip(tensors[1:], given[1:], strict=True), 2):
        needed = dict.fromkeys(itertools.chain(wanted, *given[step:]))
        kept = [label for label in needed if label in own + theirs]
        summed = [label for label in own if label in theirs and label not in needed]
        a, b = broadcast([arranged(result, own, kept + summed), arranged(x, theirs, kept + summed)])
        result = contract(flatten(a, len(kept)), flatten(b, len(kept))) if summed else a * b
        own = kept
    return arranged(result, own, wanted)


@lowers("cosine_similarity")
def cosine_similarity(a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    a, b = (x / clamp(norm(x, 2, dim, True), eps) for x in broadcast([a, b]))
    return total(a * b, dim)


@lowers("pairwise_distance")
def pairwise_distance(
    a: Tensor, b: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return norm(a - b + eps, p, -1, keepdim)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x * weight if weight else x
    return x + bias if bias else x


def _by_channel(x: Tensor, parameter: Tensor | None) -> Tensor | None:
    return parameter and parameter.reshape([*parameter.shape, *[1] * (x.rank - 2)])


@lowers("layer_norm")
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    require(all(map(x.build.symbols.equal, x.shape[::-1], normalized_shape[::-1])))
    normal = flatten(x, -len(normalized_shape)).rowwise("normalize", -1, eps)
    return _affine(normal.reshape(x.shape), weight, bias)


# A result of None is left to torch, if the graph uses it.
lowers("native_layer_norm")(lambda *args: [layer_norm(*args), None, None])


@lowers("rms_norm")
def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[Size],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    squares = mean(x * x, range(-len(normalized_shape), 0), True)
    return _affine(x / (squares + (2.0**-23 if eps is None else eps)).map("sqrt"), weight, None)


@lowers("group_norm")
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = x.reshape(
        [x.shape[0], num_groups, floor_quotient(x.build, product(x.shape[1:]), num_groups)]
    )
    normal = groups.rowwise("normalize", -1, eps).reshape(x.shape)
    return _affine(normal, _by_channel(x, weight), _by_channel(x, bias))


@lowers("_native_batch_norm_legit_no_training")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> list[Tensor | None]:
    scale = apply("div", weight or 1.0, (running_var + eps).map("sqrt"))
    shift = apply("sub", bias or 0.0, running_mean * scale)
    return [_affine(x, _by_channel(x, scale), _by_channel(x, shift)), None, None]


@lowers("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    require(not dropout_p and not enable_gqa)
    scale = query.build.symbols.pin(query.shape[-1]) ** -0.5 if scale is None else scale
    scores = matmul(query, transpose(key, -1, -2)) * scale
    if is_causal:
        scores = where(below_diagonal(scores), scores, -math.inf)
    if attn_mask:
        scores = (
            where(attn_mask, scores, -math.inf) if attn_mask.dtype == BOOL else scores + attn_mask
        )
    # Unlike a plain softmax, torch's attention gives zeros if a query's keys are all masked.
    return matmul(scores.rowwise("safe_softmax", -1), value)


def _per_axis(numbers: Sequence[int], count: int) -> Sequence[int]:
    require(not isinstance(numbers, str))
    return list(numbers) * count if len(numbers) == 1 else numbers


def _kernel_places(
    x: Tensor, kernel: Sequence[Size], stride: Sequence[int], dilation: Sequence[int]
) -> list[Tensor]:
    """Returns, for each place in a kernel over the last axes, the elements that it meets."""
    build, count, places = x.build, len(kernel), [x]
    widths = [build.symbols.pin(width) for width in kernel]
    require(math.prod(widths) <= _MOST_KERNEL_PLACES)
    steps, gaps = _per_axis(stride, count), _per_axis(dilation, count)
    for dim, width, step, gap in zip(range(-count, 0), widths, steps, gaps, strict=True):
        size = floor_quotient(build, x.shape[dim] - (width - 1) * gap - 1, step) + 1
        require(build.symbols.at_most(1, size))
        places = [own.narrow(dim, i * gap, size, step) for own in places for i in range(width)]
    return places


@lowers("conv1d.default", "conv2d.default")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor:
    """A convolution is a linear layer over the channels of every place in the kernel."""
    require(groups == 1 and x.rank == weight.rank)
    x = pad_with(x, [n for n in reversed(_per_axis(padding, x.rank - 2)) for _ in "lr"])
    if x.shape[-1] == weight.shape[-1] != 1:  # An axis that the kernel covers joins the channels.
        x, weight = (flatten(t.movedim(-1, 2), 1, 2).unsqueeze(-1) for t in (x, weight))
    places = _kernel_places(x, weight.shape[2:], stride, dilation)
    inputs = concat([place.movedim(1, -1) for place in places], -1)
    return linear(inputs, flatten(weight.movedim(1, -1), 1), bias).movedim(-1, 1)


def _pool(
    function: str,
    count: int,
    x: Tensor,
    kernel_size: Sequence[Size],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
) -> Tensor:
    kernel = list(kernel_size) * (count // len(kernel_size))
    require(not any(padding) and x.dtype == FLOAT)
    if tuple(kernel) == x.shape[-count:]:
        return _pool_all(function, count, x, [1])
    steps = stride or [x.build.symbols.pin(width) for width in kernel]
    places = _kernel_places(x, kernel, steps, [1])
    result = reduce(partial(apply, "maximum" if function == "max" else "add"), places)
    return result if function == "max" else result / len(places)


def _pool_all(function: str, count: int, x: Tensor, output_size: Sequence[Size]) -> Tensor:
    require(set(output_size) == {1})
    dims = range(-count, 0)
    return x.reduce("amax", dims, True) if function == "max" else mean(x, dims, True)


for _count in 1, 2:
    lowers(f"max_pool{_count}d")(partial(_pool, "max", _count))
    lowers(f"avg_pool{_count}d")(partial(_pool, "avg", _count))
    lowers(f"adaptive_avg_pool{_count}d")(partial(_pool_all, "avg", _count))
