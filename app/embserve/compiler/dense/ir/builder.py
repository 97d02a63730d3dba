"""Makes IR values, and applies the simplifications that always pay as it does.

Methods take and return `Use`s. The caller chooses the labels, and axes with one label are one axis.
A label that an operand lacks means that the operand repeats along it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import NamedTuple

import torch

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.sizes import (
    Polynomial,
    Size,
    Symbols,
    product,
    quotient,
    symbols_in,
)
from embserve.compiler.dense.ir.values import FLOAT, INTEGER, Axes, Op, Scope, Use, Value
from embserve.compiler.dense.ir.weights import Weights

# Weights with a further axis, such as one for each expert, become up to this many linear layers.
_MOST_LAYERS = 64
_MOST_ADDENDS = 2
_NO_AXES: Axes = {}


class Part(NamedTuple):
    """Some of the positions along an axis: `size` of them, starting at `first`."""

    use: Use
    first: Size
    size: Size


class Builder:
    def __init__(self) -> None:
        self.symbols = Symbols()
        self._known: dict[object, Value] = {}
        self._labels = count(1000)  # Callers use small numbers for their own labels.
        self._symbol_scopes: dict[int, Scope] = {}

    def new_label(self) -> int:
        return next(self._labels)

    def make(
        self,
        op: Op,
        dtype: torch.dtype,
        operands: Sequence[Use] = (),
        *,
        inner: Axes = _NO_AXES,
        made: Axes = _NO_AXES,
        order: Iterable[int] | None = None,
        scope: Scope = Scope.CONSTANT,
    ) -> Use:
        """Adds an operation as it is. `order` is the order of the result's axes in memory."""
        sizes = {label: size for use in reversed(operands) for label, size in use.sizes.items()}
        sizes = {label: size for label, size in sizes.items() if label not in inner}
        sizes |= {label: size for label, size in made.items() if size != 1}
        labels = [label for label in (sorted(sizes) if order is None else order) if label in sizes]
        numbers = {label: number for number, label in enumerate([*labels, *inner])}
        shape, inner_shape = tuple(sizes[label] for label in labels), tuple(inner.values())
        made_axes = tuple(numbers[label] for label in made if label in sizes)
        uses = tuple(use.renamed(numbers) for use in operands)
        key = op, dtype, shape, inner_shape, made_axes, uses
        if key not in self._known:
            free = [s for s in (*shape, *inner_shape, *vars(op).values()) if type(s) is Polynomial]
            scopes = [self._symbol_scopes.get(s, scope) for size in free for s in symbols_in(size)]
            scope = max([scope, *scopes, *(use.value.scope for use in uses)])
            self._known[key] = Value(op, dtype, scope, shape, inner_shape, made_axes, uses)
        return Use(self._known[key], tuple(labels))

    def open(self, use: Use) -> tuple[list[Use], dict[int, Size]]:
        """Returns a value's operands in the caller's labels, and new labels for its inner axes."""
        inner = {self.new_label(): size for size in use.value.inner}
        return [operand.within([*use.axes, *inner]) for operand in use.value.operands], inner

    def constant(self, weights: Weights, dtype: torch.dtype, axes: Axes) -> Use:
        if 1 in axes.values():
            weights = weights.derive("reshape", tuple(n for n in axes.values() if n != 1))
        return self.make(ir.Constant(weights), dtype, made=axes, order=axes)

    def number(self, value: float | Polynomial, dtype: torch.dtype = FLOAT) -> Use:
        if isinstance(value, Polynomial):
            return self.cast(self.ramp(value, 0, {}), dtype)
        return self.constant(Weights.number(value, dtype), dtype, {})

    def ramp(self, start: Size, step: Size, axis: Axes) -> Use:
        if isinstance(start, int) and product(axis.values()) == 1:
            return self.number(start, INTEGER)
        return self.make(ir.Ramp(start, step), INTEGER, made=axis)

    def map(self, function: str, *operands: Use, dtype: torch.dtype = FLOAT) -> Use:
        return self.make(ir.Map(function), dtype, operands, order=_joint_order(operands))

    def cast(self, use: Use, dtype: torch.dtype) -> Use:
        value = use.value
        if value.maps("copy") and not value.made and value.operands[0].value.dtype == ir.BOOL:
            use = value.operands[0].within(use.axes)
        if use.value.dtype == dtype or (use.value.dtype, dtype) == (ir.BOOL, FLOAT):
            return use
        if isinstance(value.op, ir.Constant):
            return self.constant(value.op.weights.derive("to", dtype), dtype, use.sizes)
        return self.map("copy", use, dtype=dtype)

    def spread(self, use: Use, axes: Axes) -> Use:
        """Returns a value that really has the axes, for an operation that reads along them."""
        missing = {n: size for n, size in axes.items() if n not in use.axes and size != 1}
        return self.make(ir.Map("copy"), use.value.dtype, [use], made=missing) if missing else use

    def reduce(self, function: str, use: Use, axes: Axes, order: Sequence[int] = ()) -> Use:
        inner = {label: size for label, size in use.sizes.items() if label in axes}
        if inner:
            dtype = FLOAT if function == "sum" else use.value.dtype
            use = self.make(ir.Reduce(function), dtype, [use], inner=inner, order=order or use.axes)
        repeats = product(size for label, size in axes.items() if label not in inner)
        return (
            self.map("mul", use, self.number(repeats))
            if function == "sum" and repeats != 1
            else use
        )

    def rowwise(self, op: ir.Rowwise, use: Use, label: int, size: Size) -> Use:
        use, inner = self.spread(use, {label: size}), self.new_label()
        operands, order = [use.renamed({label: inner})], use.axes
        return self.make(op, FLOAT, operands, inner={inner: size}, made={label: size}, order=order)

    def parts(self, use: Use, label: int, size: Size) -> list[Part]:
        """Undoes a concatenation along the axis. Any other value is a single part."""
        if not isinstance(use.value.op, ir.Concat) or use.axes[use.value.made[0]] != label:
            return [Part(use, 0, size)]
        operands, inner = self.open(use)
        parts: list[Part] = []
        for operand, (own, length) in zip(operands, inner.items(), strict=True):
            first = parts[-1].first + parts[-1].size if parts else 0
            parts.append(Part(operand.renamed({own: label}), first, length))
        return parts

    def concat(self, pieces: Iterable[tuple[Use, Size]], label: int) -> Use:
        parts = [part for use, size in pieces if size != 0 for part in self.parts(use, label, size)]
        if len(parts) == 1:
            return parts[0].use
        inner = {self.new_label(): part.size for part in parts}
        operands = [part.use.renamed({label: own}) for part, own in zip(parts, inner, strict=True)]
        dtypes = {use.value.dtype for use in operands}
        made = {label: sum(inner.values())}
        dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT
        # The result has its parts' layout. Parts that lack the axis lie one after another.
        order = _joint_order([part.use for part in parts])
        order = order if label in order else [label, *order]
        return self.make(ir.Concat(), dtype, operands, inner=inner, made=made, order=order)

    def slice(self, use: Use, label: int, start: Size, size: Size, step: Size = 1) -> Use:
        length = use.sizes.get(label)
        if length is None or (start, size, step) == (0, length, 1):
            return use
        if use.value.is_outer_product:
            return self._map_again(use, lambda own: self.slice(own, label, start, size, step))
        if use.axes.index(label) in use.value.made and (
            simpler := self._slice_of_made_axis(use, label, start, size, step)
        ):
            return simpler
        inner = self.new_label()
        operands, op = [use.renamed({label: inner})], ir.Slice(start, step)
        made, dtype = {label: size}, use.value.dtype
        return self.make(op, dtype, operands, inner={inner: length}, made=made, order=use.axes)

    def _slice_of_made_axis(
        self, use: Use, label: int, start: Size, size: Size, step: Size
    ) -> Use | None:
        value, axis = use.value, use.axes.index(label)
        operands, inner = self.open(use)
        if isinstance(value.op, ir.Slice):
            source, by = operands[0].renamed(dict.fromkeys(inner, label)), value.op.step
            return self.slice(source, label, value.op.start + start * by, size, step * by)
        if step != 1:
            return None
        if isinstance(value.op, ir.Concat):
            return self._slice_of_parts(
                self.parts(use, label, value.shape[axis]), label, start, size
            )
        if not isinstance(start, int) or not isinstance(size, int):
            return None
        if isinstance(value.op, ir.Constant):
            weights = value.op.weights.derive("narrow", axis, start, size)
            return self.constant(weights, value.dtype, use.sizes | {label: size})
        if isinstance(value.op, ir.Linear):
            inputs, addends = self.open_linear(use, own := self.new_label())
            addends = [self.slice(addend, label, start, size) for addend in addends]
            weights = value.op.weights.derive("narrow", 0, start, size)
            return self.linear(inputs, own, weights, {label: size}, addends, value.op.relu)
        if isinstance(value.op, ir.Reshape) and len(inner) == 1 and axis == value.made[0]:
            rest = {use.axes[made]: value.shape[made] for made in value.made[1:]}
            (flat,), run = inner, product(rest.values())
            source = self.slice(operands[0], flat, start * run, size * run)
            return self.reshape(source, {flat: size * run}, {label: size} | rest)
        return None

    def _slice_of_parts(self, parts: list[Part], label: int, start: Size, size: Size) -> Use | None:
        ordered, pieces = self.symbols.is_surely_ordered, []
        for use, first, length in parts:
            low, high = start - first, start + size - first
            if ordered(high, 0) or ordered(length, low):
                continue
            if not (ordered(low, 0) or ordered(0, low)):
                return None
            if not (ordered(length, high) or ordered(high, length)):
                return None
            low, high = 0 if ordered(low, 0) else low, length if ordered(length, high) else high
            pieces.append((self.slice(use, label, low, high - low), high - low))
        return self.concat(pieces, label)

    def reshape(self, use: Use, old: Axes, new: Axes) -> Use:
        """Regroups the axes `old` as `new`. The labels of `new` must not be in use."""
        old, new = ({n: size for n, size in axes.items() if size != 1} for axes in (old, new))
        if not any(label in use.axes for label in old):
            return use
        if list(old.values()) == list(new.values()):
            return use.renamed(dict(zip(old, new, strict=True)))
        use = self.spread(use, old)
        value, others = use.value, {n: size for n, size in use.sizes.items() if n not in old}
        if isinstance(value.op, ir.Constant) and all(type(n) is int for n in new.values()):
            weights = value.op.weights.derive(
                "permute", tuple(map(use.axes.index, [*others, *old]))
            )
            axes = others | dict(new)
            return self.constant(weights.derive("reshape", tuple(axes.values())), value.dtype, axes)
        if isinstance(value.op, ir.Reshape) and [use.axes[a] for a in value.made] == list(old):
            (source,), inner = self.open(use)
            if (
                source.value.maps("copy") and source.value.made
            ):  # It was spread only to be reshaped.
                (source,), _ = self.open(source)
            return self.reshape(source, inner, new)
        if joined := self._reshape_each_part(use, old, new):
            return joined
        inner = {self.new_label(): size for size in old.values()}
        order = [n for label in use.axes for n in (new if label == [*old][-1] else [label])]
        order = [label for label in order if label in new or label in others]
        operands = [use.renamed(dict(zip(old, inner, strict=True)))]
        return self.make(ir.Reshape(), value.dtype, operands, inner=inner, made=new, order=order)

    def _reshape_each_part(self, use: Use, old: Axes, new: Axes) -> Use | None:
        (label, size), *old_rest = old.items()
        (new_label, _), *new_rest = new.items()
        parts, pieces = self.parts(use, label, size), []
        for part in parts if len(parts) > 1 else ():
            elements = part.size * product(size for _, size in old_rest)
            length = quotient(elements, product(size for _, size in new_rest))
            if length is None:
                return None
            axes = dict([(label, part.size), *old_rest]), dict([(new_label, length), *new_rest])
            pieces.append((self.reshape(part.use, *axes), length))
        return self.concat(pieces, new_label) if pieces else None

    def take(self, op: ir.Take, use: Use, label: int, length: Size, index: Use) -> Use:
        """Replaces the axis `label` by the axes of `index`."""
        number, ordered = index.value.number, self.symbols.is_surely_ordered
        if isinstance(number, int):
            start = number + length if number < 0 and op.wraps else number
            if ordered(0, start) and ordered(start + 1, length):
                return self.slice(use, label, start, 1)
        if use.value.is_outer_product and label in use.axes:
            return self._map_again(
                use,
                lambda own: self.take(op, own, label, length, index) if label in own.axes else own,
            )
        inner = self.new_label()
        operands = [use.renamed({label: inner}), index]
        order = None if index.axes else use.axes
        return self.make(op, use.value.dtype, operands, inner={inner: length}, order=order)

    def _map_again(self, use: Use, change: Callable[[Use], Use]) -> Use:
        assert isinstance(use.value.op, ir.Map)
        return self.map(
            use.value.op.function, *map(change, self.open(use)[0]), dtype=use.value.dtype
        )

    def dot(self, a: Use, b: Use, label: int, size: Size) -> Use:
        if label not in a.axes or label not in b.axes:
            return self.reduce("sum", self.map("mul", a, b), {label: size})
        if layer := self._as_linear(a, b, label) or self._as_linear(b, a, label):
            return layer
        order = [n for n in a.axes if n in b.axes] + [*a.axes, *b.axes]
        return self.make(ir.Dot(), FLOAT, [a, b], inner={label: size}, order=dict.fromkeys(order))

    def _as_linear(self, x: Use, constant: Use, label: int) -> Use | None:
        op, others = constant.value.op, constant.sizes
        if not isinstance(op, ir.Constant):
            return None
        size, own = others.pop(label), [n for n in others if n not in x.axes]
        outputs = {n: others.pop(n) for n in own[-1:]}
        if others:
            split, count = next(iter(others.items()))
            if not outputs or not isinstance(count, int) or count > _MOST_LAYERS:
                return None
            pairs = [[self.slice(u, split, i, 1) for u in (x, constant)] for i in range(count)]
            layers = [(self.dot(left, right, label, size), 1) for left, right in pairs]
            return self.concat(layers, split)
        weights = op.weights.derive("movedim", constant.axes.index(label), -1)
        return self.linear(
            [Part(x, 0, size)], label, weights.derive("reshape", (-1, size)), outputs
        )

    def linear(
        self,
        inputs: Iterable[Part],
        label: int,
        weights: Weights,
        outputs: Axes,
        addends: Sequence[Use] = (),
        relu: bool = False,
    ) -> Use:
        """Multiplies the inputs, which lie along `label`. A concatenation's parts stay apart."""
        operands, firsts, inner = [], [], {}
        for whole in inputs:
            parts = self.parts(whole.use, label, whole.size)
            is_fixed = all(isinstance(part.size, int) for part in parts)
            for use, first, size in parts if is_fixed else [whole._replace(first=0)]:
                inner[own := self.new_label()] = size
                operands.append(self.spread(use, {label: size}).renamed({label: own}))
                firsts.append(self.symbols.hint(whole.first + first))
        while len(addends) > _MOST_ADDENDS:
            addends = [self.map("add", *addends[:2]), *addends[2:]]
        operands += [self.spread(addend, outputs) for addend in addends]
        vectors = [Use(u.value, tuple(n for n in u.axes if n not in inner)) for u in operands]
        order = [
            *(n for n in _joint_order(vectors[: len(firsts)], vectors) if n not in outputs),
            *outputs,
        ]
        op = ir.Linear(weights, tuple(firsts), relu)
        return self.make(op, FLOAT, operands, inner=inner, made=outputs, order=order)

    def open_linear(self, use: Use, label: int) -> tuple[list[Part], list[Use]]:
        """Returns a linear layer's inputs, along `label`, and its addends."""
        assert isinstance(use.value.op, ir.Linear)
        operands, inner = self.open(use)
        spans = zip(operands, use.value.op.firsts, inner.items(), strict=False)
        parts = [Part(x.renamed({own: label}), first, size) for x, first, (own, size) in spans]
        return parts, operands[len(parts) :]

    def window(self, masks: Sequence[Use], label: int, length: Size) -> tuple[Value, Size, Size]:
        """Returns a window over the masks, with the symbols of its start and its length."""
        start, size = self.symbols.window(length)
        (symbol,) = symbols_in(start)
        value = self.make(ir.Window(symbol), INTEGER, masks, inner={label: length}).value
        self._symbol_scopes |= dict.fromkeys([symbol, symbol + 1], value.scope)
        return value, start, size


def _joint_order(preferred: Sequence[Use], operands: Sequence[Use] = ()) -> Sequence[int]:
    """Follows the layout of an operand that has every axis, so that it is read in order."""
    labels = {label for use in (*preferred, *operands) for label in use.axes}
    return next((use.axes for use in preferred if len(use.axes) == len(labels)), sorted(labels))
