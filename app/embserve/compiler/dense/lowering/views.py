"""Rules for the operations that make, rearrange and pick elements, and for arithmetic on sizes."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.sizes import Polynomial, Size, product, quotient
from embserve.compiler.dense.ir.values import BOOL, FLOAT, INTEGER
from embserve.compiler.dense.lowering.registry import lowers
from embserve.compiler.dense.lowering.tensor import (
    Operand,
    Tensor,
    apply,
    concat,
    promoted,
    require,
    scalar,
)

Dtype = torch.dtype | None
# A rule that makes a value for each position along an axis takes axes up to this long.
_MOST_PIECES = 256

lowers("alias", "clone", "detach", "lift_fresh_copy")(lambda x: x)
lowers("_to_copy")(lambda x, dtype=None: x.to(dtype or x.dtype))
lowers("permute")(Tensor.permute)
lowers("unsqueeze")(Tensor.unsqueeze)
lowers("t")(lambda x: x.permute(range(x.rank)[::-1]))
lowers("sym_size")(lambda x, dim: x.shape[x.axis(dim)])
lowers("sym_numel")(lambda x: product(x.shape))
lowers("operator.getitem")(lambda results, index: results[index])
lowers("cat", "concat", "concatenate")(lambda tensors, dim=0: concat(tensors, dim))
lowers("stack")(lambda tensors, dim=0: concat([x.unsqueeze(dim) for x in tensors], dim))
lowers("hstack")(lambda tensors: concat(tensors, min(tensors[0].rank - 1, 1)))
lowers("copy")(lambda x, source, non_blocking=False: source.to(x.dtype).expand(x.shape))


def _size_arithmetic(function: Callable[..., Any], build: Builder, *operands: Any) -> Any:
    """Keeps sums and products of sizes symbolic. Other arithmetic needs the sizes as numbers."""
    require(all(isinstance(n, Size | float) for n in operands))
    is_exact = function in (operator.add, operator.sub, operator.mul, operator.neg)
    if is_exact and all(isinstance(n, Size) for n in operands):
        return function(*operands)
    return function(*(build.symbols.pin(n) if isinstance(n, Polynomial) else n for n in operands))


for _name in "add", "sub", "mul", "neg", "mod", "pow", "truediv":
    lowers(f"operator.{_name}")(partial(_size_arithmetic, getattr(operator, _name)))
lowers("torch.sym_float")(partial(_size_arithmetic, float))
lowers("torch.sym_max")(lambda build, a, b: b if build.symbols.at_most(a, b) else a)
lowers("torch.sym_min")(lambda build, a, b: a if build.symbols.at_most(a, b) else b)


@lowers("operator.floordiv")
def floor_quotient(build: Builder, a: Size, b: Size) -> Size:
    require(isinstance(a, Size) and isinstance(b, Size) and build.symbols.hint(b))
    exact = quotient(a, b)
    return build.symbols.pin(a) // build.symbols.pin(b) if exact is None else exact


@lowers("view.default", "_unsafe_view", "reshape")
def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    known = product(size for size in shape if size != -1)
    rest = floor_quotient(x.build, product(x.shape), known) if -1 in shape else 1
    return x.reshape([rest if size == -1 else size for size in shape])


@lowers("flatten.using_ints")
def flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end = x.axis(start_dim), x.axis(end_dim) + 1
    return x.reshape([*x.shape[:start], product(x.shape[start:end]), *x.shape[end:]])


@lowers("squeeze.dim", "squeeze.dims")
def squeeze(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    axes = x.axes(dim) if dim != [] and x.rank else []
    return x.without([axis for axis in axes if x.build.symbols.equal(x.shape[axis], 1)])


@lowers("transpose.int")
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    swapped = {x.axis(dim0): dim1, x.axis(dim1): dim0}
    return x.permute([swapped.get(axis, axis) for axis in range(x.rank)])


@lowers("expand")
def expand(x: Tensor, size: Sequence[Size], implicit: bool = False) -> Tensor:
    return x.expand([x.shape[i - len(size)] if n == -1 else n for i, n in enumerate(size)])


@lowers("repeat", "tile")
def repeat(x: Tensor, repeats: Sequence[Size]) -> Tensor:
    counts = [1] * (x.rank - len(repeats)) + list(repeats)
    x = x.reshape([1] * (len(counts) - x.rank) + list(x.shape))
    for axis, count in enumerate(counts):
        x = _repeated(x, axis, count, new_axis=axis)
    return x


@lowers("repeat_interleave.self_int")
def repeat_interleave(
    x: Tensor, repeats: Size, dim: int, output_size: Size | None = None
) -> Tensor:
    return _repeated(x, x.axis(dim), repeats, new_axis=x.axis(dim) + 1)


def _repeated(x: Tensor, axis: int, count: Size, new_axis: int) -> Tensor:
    wider = x.unsqueeze(new_axis)
    return flatten(wider.resized(wider.use, new_axis, count), axis, axis + 1)


@lowers("slice.Tensor")
def slice_of(
    x: Tensor, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Tensor:
    start, end = _bounds(x, dim, start, end)
    return x.narrow(dim, start, floor_quotient(x.build, end - start + step - 1, step), step)


def _bounds(x: Tensor, dim: int, start: Size | None, end: Size | None) -> tuple[Size, Size]:
    at_most, length = x.build.symbols.at_most, x.shape[x.axis(dim)]

    def clamped(bound: Size) -> Size:
        if isinstance(bound, int) and bound >= 2**62:
            return length
        if not at_most(0, bound):
            return bound + length if at_most(0, bound + length) else 0
        return bound if at_most(bound, length) else length

    first, last = clamped(start or 0), length if end is None else clamped(end)
    return first, last if at_most(first + 1, last) else first


@lowers("narrow.default")
def narrow(x: Tensor, dim: int, start: Size, length: Size) -> Tensor:
    at_most, size = x.build.symbols.at_most, x.shape[x.axis(dim)]
    start = start if at_most(0, start) else start + size
    require(at_most(0, start) and at_most(1, length) and at_most(start + length, size))
    return x.narrow(dim, start, length)


@lowers("select.int")
def select(x: Tensor, dim: int, index: Size) -> Tensor:
    return narrow(x, dim, index, 1).without([x.axis(dim)])


@lowers("split_with_sizes")
def split_with_sizes(x: Tensor, split_sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    require(x.build.symbols.equal(sum(split_sizes), x.shape[x.axis(dim)]))
    starts = accumulate(split_sizes, initial=0)
    return [x.narrow(dim, start, size) for start, size in zip(starts, split_sizes, strict=False)]


@lowers("split.Tensor")
def split(x: Tensor, split_size: Size, dim: int = 0) -> list[Tensor]:
    length, size = map(x.build.symbols.pin, (x.shape[x.axis(dim)], split_size))
    require(length <= size * _MOST_PIECES)
    return [x.narrow(dim, start, min(size, length - start)) for start in range(0, length, size)]


@lowers("unbind")
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [piece.without([x.axis(dim)]) for piece in split(x, 1, dim)]


@lowers("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.narrow(dim, x.shape[x.axis(dim)] - 1, x.shape[x.axis(dim)], -1)
    return x


@lowers("slice_scatter")
def slice_scatter(
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: int = 1,
) -> Tensor:
    start, end = _bounds(x, dim, start, end)
    require(step == 1 and x.build.symbols.equal(end - start, source.shape[source.axis(dim)]))
    return concat([slice_of(x, dim, 0, start), source.to(x.dtype), slice_of(x, dim, end)], dim)


@lowers("select_scatter")
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    return slice_scatter(x, source.unsqueeze(x.axis(dim)), dim, index, index + 1 or None)


@lowers("constant_pad_nd")
def pad_with(x: Tensor, pad: Sequence[Size], value: float | None = 0) -> Tensor:
    filler = scalar(x.build, value or 0, x.dtype)
    for axis, before, after in zip(reversed(range(x.rank)), pad[::2], pad[1::2], strict=False):
        require(all(x.build.symbols.at_most(0, size) for size in (before, after)))
        ends = [x.resized(filler.use, axis, size) for size in (before, after)]
        x = concat([ends[0], x, ends[1]], axis)
    return x


@lowers("pad")
def pad(x: Tensor, pad: Sequence[Size], mode: str = "constant", value: float | None = 0) -> Tensor:
    require(mode == "constant")
    return pad_with(x, pad, value)


@lowers("full")
def full(build: Builder, size: Sequence[Size], fill_value: Operand, dtype: Dtype = None) -> Tensor:
    return scalar(build, fill_value, dtype).expand(size)


@lowers("new_full")
def new_full(x: Tensor, size: Sequence[Size], fill_value: Operand, dtype: Dtype = None) -> Tensor:
    return full(x.build, size, fill_value, dtype or x.dtype)


lowers("scalar_tensor")(lambda build, value, dtype=None: scalar(build, value, dtype or FLOAT))
lowers("full_like", "fill")(lambda x, value, dtype=None: new_full(x, x.shape, value, dtype))
lowers("zeros")(lambda build, size, dtype=None: full(build, size, 0.0, dtype))
lowers("ones")(lambda build, size, dtype=None: full(build, size, 1.0, dtype))
lowers("new_zeros")(lambda x, size, dtype=None: new_full(x, size, 0, dtype))
lowers("new_ones")(lambda x, size, dtype=None: new_full(x, size, 1, dtype))
lowers("zeros_like")(lambda x, dtype=None: new_full(x, x.shape, 0, dtype))
lowers("ones_like")(lambda x, dtype=None: new_full(x, x.shape, 1, dtype))


@lowers("arange")
def arange(build: Builder, *bounds: Size, dtype: Dtype = None) -> Tensor:
    require(all(isinstance(bound, Size) for bound in bounds))
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    sign = 1 if build.symbols.at_most(0, step) else -1
    count = floor_quotient(build, end - start + step - sign, step)
    require(build.symbols.at_most(1, count))
    ramp = Tensor(build, build.ramp(start, step, {0: count}), (count,), INTEGER)
    return ramp.to(dtype or INTEGER)


def below_diagonal(x: Tensor, diagonal: Size = 0) -> Tensor:
    """Returns a mask of the places in the last two axes that `tril` keeps."""
    rows, columns = (arange(x.build, size, dtype=FLOAT) for size in x.shape[-2:])
    return apply("le", columns, (rows + diagonal).unsqueeze(1))


@lowers("tril")
def tril(x: Tensor, diagonal: Size = 0) -> Tensor:
    return apply("where", below_diagonal(x, diagonal), x, scalar(x.build, 0, x.dtype))


@lowers("triu")
def triu(x: Tensor, diagonal: Size = 0) -> Tensor:
    return apply("where", below_diagonal(x, diagonal - 1), scalar(x.build, 0, x.dtype), x)


@lowers("eye")
def eye(build: Builder, n: Size, m: Size | None = None, dtype: Dtype = None) -> Tensor:
    rows, columns = (arange(build, size, dtype=FLOAT) for size in (n, m or n))
    return apply("eq", rows.unsqueeze(1), columns).to(dtype or FLOAT)


@lowers("index_put")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """Handles `x[mask] = number`."""
    mask = indices[0]
    require(len(indices) == 1 and mask and mask.dtype == BOOL and not accumulate)
    assert mask
    require(not values.rank and promoted([x, values]) == x.dtype)
    return apply("where", mask.reshape([*mask.shape, *[1] * (x.rank - mask.rank)]), values, x)
