"""The values and operations of the IR.

A value describes one row, so it has no batch axis. It also has no axis of length 1, and none along
which it only repeats. Instead, an operation says which of its own axes each axis of an operand is.
Transposing and broadcasting therefore need no operation, and a value's axes show how often it is
computed: a value without the history's axis is computed once for a row, not once for each token.

An operation numbers its axes from 0: first the result's, then its inner axes, which it consumes.
Of the result's axes, it *makes* some, and the others pass through from the operands.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch

from embserve import _native
from embserve.compiler.dense.ir.sizes import Polynomial, Shape, Size
from embserve.compiler.dense.ir.weights import Weights

# Booleans are held as the floats 0 and 1. Inputs and outputs may have other dtypes than these.
FLOAT, INTEGER, BOOL = torch.float32, torch.int64, torch.bool


class Scope(IntEnum):
    """What a value depends on, and so how often a batch computes it."""

    CONSTANT = 0
    REQUEST = 1
    ROW = 2


@dataclass(frozen=True)
class Input:
    index: int


@dataclass(frozen=True)
class Output:
    """Stores its operand in the layout and the dtype of one of the program's outputs."""

    index: int


@dataclass(frozen=True)
class Constant:
    weights: Weights


@dataclass(frozen=True)
class Ramp:
    """The integers `start + i * step`."""

    start: Size
    step: Size


@dataclass(frozen=True)
class Map:
    """An elementwise function. "copy" converts the dtype, and repeats along the axes it makes."""

    function: str


@dataclass(frozen=True)
class Reduce:
    function: str


@dataclass(frozen=True)
class Rowwise:
    """A softmax or a normalization of the inner axis, which it makes again."""

    function: str
    epsilon: float = 0.0


@dataclass(frozen=True)
class Dot:
    """The sum of two operands' products along the inner axis."""


@dataclass(frozen=True)
class Linear:
    """A product with constant [outputs, inputs] weights. Each of the first operands holds some
    inputs, starting at its entry of `firsts`. The other operands are added to the result."""

    weights: Weights
    firsts: tuple[int, ...]
    relu: bool


@dataclass(frozen=True)
class Pairs:
    """The dot products of some pairs of the operands, which are vectors."""

    pairs: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Recurrence:
    """The state of a GRU or an LSTM after each step.

    Its inner axes are the steps, the gates and the state. Its operands are the inputs' share of the
    gates, the state's bias, and the first state.
    """

    cell: str
    weights: Weights


@dataclass(frozen=True)
class Slice:
    start: Size
    step: Size


@dataclass(frozen=True)
class Reshape:
    """Regroups the elements of its inner axes as the axes that it makes."""


@dataclass(frozen=True)
class Concat:
    """Joins the operands. Each has an inner axis of its own."""


@dataclass(frozen=True)
class Take:
    """Picks from the first operand's inner axis, at the indices that the second operand holds."""

    wraps: bool
    node: str


@dataclass(frozen=True)
class Window:
    """The part of the inner axis in which some operand is true. It sets two symbols for each row:
    this one to the start, and the next to the length."""

    symbol: int


@dataclass(frozen=True)
class Foreign:
    """Work that no pass may look into: a call of torch, or a product with a table's rows. Its inner
    axes are all the axes of each operand in turn."""

    call: Callable[[list[Any]], None] | _native.TableRows
    operations: tuple[str, ...]
    kernels: tuple[Any, ...]
    operand_ranks: tuple[int, ...]
    results: tuple[tuple[Shape, torch.dtype], ...]


@dataclass(frozen=True)
class Result:
    """One of the results of its operand, which is `Foreign`."""

    index: int


Op = (
    Input | Output | Constant | Ramp | Map | Reduce | Rowwise | Dot | Linear | Pairs | Recurrence
    | Slice | Reshape | Concat | Take | Window | Foreign | Result
)  # fmt: skip

# Maps labels of axes to their sizes, in the axes' order.
Axes = Mapping[int, Size]


class Use(NamedTuple):
    """A value with a label for each of its axes. In an operand, a label is the user's own axis."""

    value: "Value"
    axes: tuple[int, ...]

    @property
    def sizes(self) -> dict[int, Size]:
        return dict(zip(self.axes, self.value.shape, strict=True))

    def renamed(self, labels: Mapping[int, int]) -> "Use":
        return Use(self.value, tuple(labels.get(axis, axis) for axis in self.axes))

    def within(self, outer: Sequence[int]) -> "Use":
        """Translates labels that are the axes of some user into the labels that this user has."""
        return Use(self.value, tuple(outer[axis] for axis in self.axes))


@dataclass(frozen=True, eq=False)
class Value:
    """A value never changes. The builder returns the same object for the same computation."""

    op: Op
    dtype: torch.dtype
    scope: Scope
    shape: Shape
    inner: Shape
    made: tuple[int, ...]
    operands: tuple[Use, ...]

    def __repr__(self) -> str:
        return f"{type(self.op).__name__}{list(self.shape)}"

    @property
    def whole(self) -> Use:
        return Use(self, tuple(range(len(self.shape))))

    @property
    def inner_axes(self) -> dict[int, Size]:
        return dict(enumerate(self.inner, len(self.shape)))

    @property
    def number(self) -> float | None:
        """The value itself, if it is one constant number."""
        is_number = isinstance(self.op, Constant) and not self.shape
        return self.op.weights.compute().item() if is_number else None  # type: ignore[union-attr]

    @cached_property
    def is_outer_product(self) -> bool:
        """Whether it spans two free lengths but comes from smaller values, as an attention mask
        does. Such a value is computed again wherever it is used, so that it takes no memory."""
        return (
            isinstance(self.op, Map)
            and not self.made
            and sum(isinstance(size, Polynomial) for size in self.shape) > 1
            and all(
                len(u.axes) < len(self.shape) or u.value.is_outer_product for u in self.operands
            )
        )

    def maps(self, *functions: str) -> bool:
        return isinstance(self.op, Map) and self.op.function in functions


def in_order(roots: Iterable[Value]) -> list[Value]:
    """Returns the roots and all that they depend on, with each value after its operands."""
    done: dict[Value, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        needed = [use.value for use in waiting[-1].operands if use.value not in done]
        if needed:
            waiting += reversed(needed)
        else:
            done[waiting.pop()] = None
    return list(done)


def count_uses(values: Iterable[Value]) -> Counter[Value]:
    return Counter(use.value for value in values for use in value.operands)
