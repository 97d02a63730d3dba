"""A torch tensor of a batch of one row, as the IR holds it. Its methods follow torch's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.sizes import Polynomial, Shape, Size, product, quotient
from embserve.compiler.dense.ir.values import BOOL, FLOAT, INTEGER, Use

Scalar = bool | int | float | Polynomial
# The IR's dtype for each torch dtype that native code computes in.
HELD_AS = {torch.float32: FLOAT, torch.int64: INTEGER, torch.int32: INTEGER, torch.bool: BOOL}
MOST_EXACT_INTEGER = 1 << 24  # In fp32.


class Unsupported(Exception):
    """Native code can't do this, or torch would refuse it. Either way, it is left to torch."""


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


@dataclass(frozen=True, eq=False)
class Tensor:
    build: Builder
    use: Use  # Each label is an index into `shape`.
    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, dim: int) -> int:
        require(isinstance(dim, int) and -self.rank <= dim < self.rank)
        return dim % self.rank

    def resized(self, use: Use, axis: int, size: Size) -> "Tensor":
        return replace(self, use=use, shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def permute(self, order: Sequence[int]) -> "Tensor":
        order = [self.axis(dim) for dim in order]
        use = self.use.renamed({old: new for new, old in enumerate(order)})
        return replace(self, use=use, shape=tuple(self.shape[old] for old in order))

    def movedim(self, source: int, destination: int) -> "Tensor":
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), source)
        return self.permute(order)

    def unsqueeze(self, dim: int) -> "Tensor":
        axis = dim % (self.rank + 1)
        return self.reshape([*self.shape[:axis], 1, *self.shape[axis:]])

    def without(self, axes: Sequence[int]) -> "Tensor":
        """Drops axes of length 1."""
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def reshape(self, shape: Sequence[Size]) -> "Tensor":
        symbols = self.build.symbols
        require(symbols.equal(product(self.shape), product(shape)))
        labels = [self.build.new_label() for _ in shape]
        old = [(axis, size) for axis, size in enumerate(self.shape) if size != 1]
        new = [(label, size) for label, size in zip(labels, shape, strict=True) if size != 1]
        use = self.use
        while old and new:
            ours, theirs = _smallest_group([size for _, size in old], [size for _, size in new])
            use = self.build.reshape(use, dict(old[:ours]), dict(new[:theirs]))
            old, new = old[ours:], new[theirs:]
        for axis, _ in old:  # The guard above says that each length that is left over is 1.
            use = self.build.slice(use, axis, 0, 1)
        use = use.renamed({label: axis for axis, label in enumerate(labels)})
        return replace(self, use=use, shape=tuple(shape))

    def expand(self, shape: Sequence[Size]) -> "Tensor":
        added, symbols = len(shape) - self.rank, self.build.symbols
        require(added >= 0)
        use = self.use.renamed({axis: axis + added for axis in range(self.rank)})
        for axis, own in enumerate(self.shape, added):
            if own != 1 and not symbols.equal(own, shape[axis]):
                require(symbols.equal(own, 1))
                use = self.build.slice(use, axis, 0, 1)
        for axis in use.axes:
            use = self.build.slice(use, axis, 0, 1) if shape[axis] == 1 else use
        return replace(self, use=use, shape=tuple(shape))

    def narrow(self, dim: int, start: Size, size: Size, step: int = 1) -> "Tensor":
        axis = self.axis(dim)
        if size == 0:
            return self.resized(self.build.number(0, HELD_AS[self.dtype]), axis, 0)
        return self.resized(self.build.slice(self.use, axis, start, size, step), axis, size)

    def to(self, dtype: torch.dtype) -> "Tensor":
        if dtype == self.dtype:
            return self
        require(dtype in HELD_AS)
        if dtype == BOOL:
            return apply("ne", self, 0)
        use = self.build.cast(self.use, HELD_AS[dtype])
        if dtype == torch.int32 and self.dtype != BOOL:
            use = self.build.map("wrap_to_int32", use, dtype=INTEGER)
        return replace(self, use=use, dtype=dtype)

    def map(self, function: str) -> "Tensor":
        """Applies a function that gives floats."""
        return replace(self, use=self.build.map(function, self.to(FLOAT).use), dtype=FLOAT)

    def axes(self, dims: int | Sequence[int] | None) -> list[int]:
        """Reads the axes of a reduction, where none means all."""
        listed = [dims] if isinstance(dims, int) else dims or range(self.rank)
        return [self.axis(dim) for dim in listed]

    def reduce(self, function: str, dims: int | Sequence[int] | None, keep: bool) -> "Tensor":
        require(self.use.value.dtype != INTEGER)
        axes = {axis: self.shape[axis] for axis in self.axes(dims)}
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(self.shape))
        result = replace(self, use=self.build.reduce(function, self.use, axes), shape=shape)
        return result if keep else result.without(list(axes))

    def rowwise(self, function: str, dim: int, epsilon: float = 0.0) -> "Tensor":
        axis, op = self.axis(dim), ir.Rowwise(function, epsilon)
        return replace(self, use=self.build.rowwise(op, self.use, axis, self.shape[axis]))

    def __add__(self, other: "Operand") -> "Tensor":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Tensor":
        return apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Tensor":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Tensor":
        return apply("div", self, other)


Operand = Tensor | Scalar
_COMPARISONS = ("eq", "ne", "lt", "le")


def scalar(build: Builder, value: Operand, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a number as a tensor of no axes. A tensor is only converted."""
    dtype = dtype or _own_dtype(value)
    if isinstance(value, Tensor):
        return value.to(dtype)
    require(dtype in HELD_AS and isinstance(value, Scalar))
    if isinstance(value, Polynomial):
        return Tensor(build, build.number(value, INTEGER), (), INTEGER).to(dtype)
    return Tensor(build, build.number(value, HELD_AS[dtype]), (), dtype)


def promoted(operands: Sequence[Operand]) -> torch.dtype:
    """Returns the dtype in which torch would combine the operands."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != BOOL)

    # Among operands of the highest kind, tensors with axes decide, then other tensors.
    ranked = [
        (kind(dtype := _own_dtype(x)), min(x.rank, 1) if isinstance(x, Tensor) else -1, dtype)
        for x in operands
    ]
    return max(ranked, key=lambda entry: (*entry[:2], entry[2].itemsize))[2]


def broadcast(tensors: Sequence[Tensor]) -> list[Tensor]:
    rank, hint = max(tensor.rank for tensor in tensors), tensors[0].build.symbols.hint
    shapes = [(1,) * (rank - tensor.rank) + tensor.shape for tensor in tensors]
    shape = [max(own, key=lambda n: (hint(n), n != 1)) for own in zip(*shapes, strict=True)]
    return [tensor.expand(shape) for tensor in tensors]


def apply(function: str, *operands: Operand) -> Tensor:
    """Applies an elementwise function, with torch's promotion and broadcasting."""
    build = next(x.build for x in operands if isinstance(x, Tensor))
    condition = [scalar(build, operands[0])] if function == "where" else []
    operands = operands[len(condition) :]
    dtype = promoted([*operands, 1.0] if function in ("div", "pow") else operands)
    # Only a loop over floats can make a causal mask as it goes, instead of storing it.
    if function in _COMPARISONS and all(map(_is_short_ramp, operands)):
        dtype = FLOAT
    require(dtype != BOOL or function not in ("add", "sub"))
    tensors = broadcast([*condition, *(scalar(build, x, dtype) for x in operands)])
    dtype = BOOL if function in _COMPARISONS else dtype
    use = build.map(function, *(tensor.use for tensor in tensors), dtype=HELD_AS[dtype])
    result = Tensor(build, use, tensors[0].shape, INTEGER if dtype == torch.int32 else dtype)
    return result.to(dtype)


def concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    tensors = [tensor for tensor in tensors if 0 not in tensor.shape]
    require(tensors)
    first, dtype = tensors[0], promoted(tensors)
    axis, build = first.axis(dim), first.build
    pieces = []
    for tensor in tensors:
        size = tensor.shape[axis] if tensor.rank == first.rank else 0
        shape = first.resized(first.use, axis, size).shape
        require(size != 0 and all(map(build.symbols.equal, shape, tensor.shape)))
        pieces.append((tensor.to(dtype).expand(shape).use, size))
    joined = first.resized(build.concat(pieces, axis), axis, sum(size for _, size in pieces))
    return replace(joined, dtype=dtype)


def contract(a: Tensor, b: Tensor) -> Tensor:
    """Returns `(a * b).sum(-1)`, as a matrix product where it is one."""
    require(a.dtype == b.dtype == FLOAT)
    a, b = broadcast([a, b])
    use = a.build.dot(a.use, b.use, a.rank - 1, a.shape[-1])
    return replace(a, use=use, shape=a.shape[:-1])


def _is_short_ramp(x: Operand) -> bool:
    """Whether `x` is an `arange` whose numbers are exact as floats."""
    if not isinstance(x, Tensor) or not isinstance(op := x.use.value.op, ir.Ramp):
        return False
    ends, at_most = (
        (op.start, op.start + op.step * product(x.use.value.shape)),
        x.build.symbols.at_most,
    )
    return all(at_most(-MOST_EXACT_INTEGER, n) and at_most(n, MOST_EXACT_INTEGER) for n in ends)


def _own_dtype(value: Operand) -> torch.dtype:
    if isinstance(value, Tensor):
        return value.dtype
    return BOOL if isinstance(value, bool) else FLOAT if isinstance(value, float) else INTEGER


def _smallest_group(old: Sequence[Size], new: Sequence[Size]) -> tuple[int, int]:
    """Returns how many leading axes of each shape hold the same elements."""
    ours = theirs = 1
    while ours < len(old) or theirs < len(new):
        a, b = product(old[:ours]), product(new[:theirs])
        if a == b:
            return ours, theirs
        if ours < len(old) and quotient(b, a) is not None:
            ours += 1
        elif theirs < len(new) and quotient(a, b) is not None:
            theirs += 1
        else:
            break
    return len(old), len(new)
