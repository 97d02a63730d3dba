"""Prepares values for the kernels that run several operations at once.

Sums and ReLUs move into the matrix product that feeds them. Softmax, normalization and products
with a vector become elementwise operations and reductions, which `backend/loops.py` joins in loops.
"""

from collections.abc import Sequence

import torch

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.rewrite import remake, rewrite
from embserve.compiler.dense.ir.sizes import product
from embserve.compiler.dense.ir.values import FLOAT, Use, Value

_FLOATS = torch.finfo(FLOAT)
_STEPS = ("floor", "ceil", "trunc", "round", "eq", "ne", "lt", "le", "copy")
# A layer with one output uses one lane of the matrix kernel, so a long one runs as a loop instead.
_MOST_INPUTS_FOR_ONE_LANE = 256


def fuse(build: Builder, roots: Sequence[Value]) -> list[Value]:
    roots = rewrite(roots, lambda value, operands: _expand(build, remake(build, value, operands)))
    return rewrite(roots, _Joiner(build, roots).join)


def _expand(build: Builder, use: Use) -> Use:
    value = use.value
    operands, inner = build.open(use)
    match value.op:
        case ir.Rowwise():
            label = use.axes[value.made[0]] if value.made else build.new_label()
            x = operands[0].renamed(dict.fromkeys(inner, label))
            formula = _normalized if value.op.function == "normalize" else _softmax
            return formula(build, value.op, x, {label: value.inner[0]})
        case ir.Dot():
            ours, theirs = (set(own.axes) for own in operands)
            if ours <= theirs or theirs <= ours:
                return build.reduce("sum", build.map("mul", *operands), inner, order=use.axes)
        case ir.Linear(weights, [int(first)], False) if not value.made:
            ((label, size),), source = inner.items(), operands[0].value
            if (
                isinstance(source.op, ir.Map)
                or build.symbols.hint(size) > _MOST_INPUTS_FOR_ONE_LANE
            ):
                row = weights.derive("narrow", 1, first, size)
                vector = build.constant(row, FLOAT, {build.new_label(): 1, label: size})
                result = build.reduce("sum", build.map("mul", operands[0], vector), inner)
                for addend in operands[1:]:
                    result = build.map("add", result, addend)
                return result
    return use


def _softmax(build: Builder, op: ir.Rowwise, x: Use, axis: ir.Axes) -> Use:
    is_safe, one = op.function == "safe_softmax", build.number(1)
    largest = build.reduce("amax", x, axis)
    if is_safe:
        largest = build.map("maximum", largest, build.number(_FLOATS.min))
    powers = build.map("exp", build.map("sub", x, largest))
    total = build.reduce("sum", powers, axis)
    if is_safe:  # The total is 0 if every score is -inf, and otherwise at least 1.
        total = build.map("maximum", total, one)
    return build.map("mul", powers, build.map("div", one, total))


def _normalized(build: Builder, op: ir.Rowwise, x: Use, axis: ir.Axes) -> Use:
    def mean(use: Use) -> Use:
        return build.map(
            "div", build.reduce("sum", use, axis), build.number(product(axis.values()))
        )

    # Subtracting the mean twice removes the first mean's rounding error, which a small variance
    # would otherwise magnify.
    for _ in range(2):
        x = build.map("sub", x, mean(x))
    variance = build.map("add", mean(build.map("mul", x, x)), build.number(op.epsilon))
    return build.map("mul", x, build.map("div", build.number(1), build.map("sqrt", variance)))


class _Joiner:
    def __init__(self, build: Builder, roots: Sequence[Value]) -> None:
        self._build = build
        order = ir.in_order(roots)
        self._uses = ir.count_uses(order)
        # Before a comparison or a rounding, a result's last bit matters, so it must be torch's.
        self._exact: set[Value] = set()
        for value in reversed(order):
            if value.maps(*_STEPS) or (isinstance(value.op, ir.Map) and value in self._exact):
                self._exact.update(use.value for use in value.operands)

    def join(self, value: Value, operands: list[Use]) -> Use:
        joined = None
        if value.maps("add", "relu") and value.dtype == FLOAT:
            for index in range(len(operands)):
                joined = joined or self._into_producer(value, operands, index)
        elif value.maps("div") and value not in self._exact:
            joined = self._by_reciprocal(*operands)
        return joined or remake(self._build, value, operands)

    def _into_producer(self, value: Value, operands: list[Use], index: int) -> Use | None:
        build, use, others = self._build, operands[index], operands[:index] + operands[index + 1 :]
        producer = use.value
        is_only_user = self._uses[value.operands[index].value] == 1
        if not is_only_user or producer.scope != value.scope or len(use.axes) != len(value.shape):
            return None
        if isinstance(producer.op, ir.Linear) and not producer.op.relu:
            inputs, addends = build.open_linear(use, label := build.new_label())
            outputs = {use.axes[axis]: producer.shape[axis] for axis in producer.made}
            if len(addends + others) <= 2 and all(set(outputs) <= set(u.axes) for u in others):
                weights, relu = producer.op.weights, not others
                return build.linear(inputs, label, weights, outputs, addends + others, relu)
        if producer.maps("mul") and others and value not in self._exact:
            return build.map("fma", *build.open(use)[0], *others)
        return None

    def _by_reciprocal(self, x: Use, divisor: Use) -> Use | None:
        """Divides once and multiplies many times, if the reciprocal can't overflow."""
        build, number = self._build, divisor.value.number
        if number and 1e-30 < abs(number) < 1e30:
            return build.map("mul", x, build.number(1 / number))
        if divisor.value.maps("sqrt") and set(divisor.axes) < set(x.axes):
            return build.map("mul", x, build.map("div", build.number(1), divisor))
        return None
