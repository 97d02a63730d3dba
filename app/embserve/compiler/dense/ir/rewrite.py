"""Rebuilds values on new operands. Values never change, so this is how every pass works."""

from collections.abc import Callable, Sequence

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder, Part
from embserve.compiler.dense.ir.values import Use, Value

# Takes a value and its new operands, and returns its replacement. All labels are the value's axes.
Rule = Callable[[Value, list[Use]], Use]


def rewrite(roots: Sequence[Value], rule: Rule) -> list[Value]:
    """Replaces every value, operands first, and returns the new roots."""
    replaced: dict[Value, Use] = {}
    for value in ir.in_order(roots):
        replaced[value] = rule(value, [replaced[u.value].within(u.axes) for u in value.operands])
    return [replaced[root].value for root in roots]


def remake(build: Builder, value: Value, operands: Sequence[Use]) -> Use:
    """Applies a value's operation to other operands, in which axes may be shorter or missing."""
    if tuple(operands) == value.operands:
        return value.whole
    made = {axis: value.shape[axis] for axis in value.made}
    sizes = {label: size for use in operands for label, size in use.sizes.items()}
    inner = {label: sizes.get(label, size) for label, size in value.inner_axes.items()}
    label, size = next(iter(inner.items()), (0, 1))
    # An operation that makes an axis of length 1 has no label for it.
    result = value.made[0] if made else build.new_label()
    moved = [use.renamed(dict.fromkeys(inner, result)) for use in operands]
    match value.op:
        case ir.Map() if made:
            return build.spread(operands[0], made)
        case ir.Map(function):
            return build.map(function, *operands, dtype=value.dtype)
        case ir.Reduce(function):
            return build.reduce(function, operands[0], inner, order=value.whole.axes)
        case ir.Rowwise():
            return build.rowwise(value.op, moved[0], result, size)
        case ir.Dot():
            return build.dot(operands[0], operands[1], label, size)
        case ir.Linear(weights, firsts, relu):
            inputs = (use.renamed(dict.fromkeys(inner, label)) for use in operands)
            parts = list(map(Part, inputs, firsts, inner.values()))
            return build.linear(parts, label, weights, made, operands[len(parts) :], relu)
        case ir.Slice(start, step):
            return build.slice(moved[0], result, start, made.get(result, 1), step)
        case ir.Reshape():
            return build.reshape(operands[0], inner, made)
        case ir.Concat():
            return build.concat(zip(moved, value.inner, strict=True), result)
        case ir.Take():
            return build.take(value.op, operands[0], label, size, operands[1])
        case ir.Pairs() | ir.Recurrence():
            had = ({n: inner[n] for n in old.axes if n in inner} for old in value.operands)
            operands = list(map(build.spread, operands, had))
        case ir.Output():
            made = {axis: size for axis, size in enumerate(value.shape) if axis not in sizes}
    return build.make(value.op, value.dtype, operands, inner=inner, made=made, scope=value.scope)
