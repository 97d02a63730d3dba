"""Upper bounds on the magnitude of values, which hold for every request.

A mask of -10000 removes a position only if the scores are much smaller than that. Inputs and tables
may hold anything, so a finite bound starts at a normalization or at a bounded activation.
"""

import math

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.sizes import Size
from embserve.compiler.dense.ir.values import Use

# The search gives up this many operations back from where it started.
_DEPTH = 12


def peak(use: Use, depth: int = _DEPTH) -> float:
    """Bounds the absolute value of each element."""
    value = use.value
    if not depth:
        return math.inf
    if value.dtype == ir.BOOL or value.maps("sigmoid", "tanh", "erf", "sin", "cos"):
        return 1.0
    inner = len(value.shape)
    match value.op, value.operands:
        case ir.Constant(weights), _:
            return float(weights.compute().abs().max())
        case ir.Rowwise(function), _:
            return _root(value.inner[0]) if function == "normalize" else 1.0
        case ir.Map("add" | "sub"), operands:
            return sum(peak(own, depth - 1) for own in operands)
        case ir.Map("mul"), [a, b]:
            return _times(peak(a, depth - 1), peak(b, depth - 1))
        case ir.Map("div"), [a, b] if divisor := b.value.number:
            return peak(a, depth - 1) / abs(divisor)
        case ((ir.Map("relu") | ir.Slice() | ir.Reshape() | ir.Take()), [source, *_]):
            return peak(source, depth - 1)
        case ir.Concat(), operands:
            return max(peak(own, depth - 1) for own in operands)
        case ir.Dot(), [a, b]:
            size = value.inner[0]
            return _times(_length(a, inner, size, depth - 1), _length(b, inner, size, depth - 1))
        case ir.Linear(weights, firsts), operands:
            parts = zip(operands, value.inner_axes.items(), strict=False)
            length = math.hypot(*(_length(own, *axis, depth - 1) for own, axis in parts))
            if math.isfinite(length):
                added = sum(peak(own, depth - 1) for own in operands[len(firsts) :])
                return length * float(weights.compute().norm(dim=1).max()) + added
    return math.inf


def _length(use: Use, label: int, size: Size, depth: int) -> float:
    """Bounds the Euclidean length of each vector along an axis."""
    value = use.value
    if label in use.axes and depth:
        axis, operands = use.axes.index(label), value.operands
        match value.op, operands:
            case ir.Rowwise("normalize"), _ if axis in value.made:
                return _root(size)
            case ir.Map("add" | "sub"), _:
                return sum(_length(own, axis, size, depth - 1) for own in operands)
            case ir.Map("mul"), [a, b] if isinstance(b.value.op, ir.Constant):
                return _times(_length(a, axis, size, depth - 1), peak(b))
            case ((ir.Slice() | ir.Take()), [source, *_]) if axis in source.axes:
                return _length(source, axis, size, depth - 1)
    return _times(_root(size), peak(use, depth))


def _root(size: Size) -> float:
    return math.sqrt(size) if isinstance(size, int) else math.inf


def _times(a: float, b: float) -> float:
    return a * b if math.isfinite(a) and math.isfinite(b) else math.inf
