"""Finds the nodes that native code can compute: linear layers, dot interactions, elementwise
arithmetic (which covers cross layers), sums, and the concatenations between them.

Matching depends on what a node computes, not on how the model wrote it. Any mix of `cat`, `stack`,
views and slices that only rearranges whole columns is resolved at load, and costs nothing to run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch

from embserve._native import cut_spans
from embserve.compiler.dense.native_step import Fused, Spans
from embserve.compiler.shapes import Sizes
from embserve.compiler.simplify import Constants
from embserve.model import allowed_ops
from embserve.model.graph import Node, Ref, Stage

# Native code applies a layer to a row's vectors one by one. With more vectors, torch is faster.
_MOST_VECTORS = 64


@dataclass(frozen=True)
class Match:
    """How to compute a node's result in a native graph, from the tensors in `reads`."""

    reads: list[Ref]
    emit: Callable[[Fused], Spans]
    computes: bool = False  # Heavy work. Other matches are worth fusing only next to heavy work.


@dataclass(frozen=True)
class _Affine:
    """`weight @ x + bias`, applied to each consecutive vector `x` in a row of `source`."""

    source: Ref
    weight: torch.Tensor
    bias: torch.Tensor | None = None


def find_matches(
    stage: Stage, constants: Constants, row_shapes: dict[Ref, Sizes]
) -> dict[Ref, Match]:
    matcher = _Matcher(stage, constants, row_shapes)
    return {node.ref: match for node in stage.nodes if (match := matcher.match(node))}


class _Matcher:
    def __init__(self, stage: Stage, constants: Constants, row_shapes: dict[Ref, Sizes]) -> None:
        self._nodes = {node.ref: node for node in stage.nodes}
        self._constants = constants
        self._shapes = row_shapes
        self._uses = stage.uses()

    def match(self, node: Node) -> Match | None:
        if node.ref not in self._shapes:
            return None
        rules = [self._linear, self._multiply_add, self._arithmetic, self._sum, self._interaction]
        for rule in *rules, self._join, self._part, self._reshape:
            match = rule(node)
            if match and all(read in self._shapes for read in match.reads):
                return match
        return None

    def _constant(self, ref: Any) -> torch.Tensor | None:
        is_constant = isinstance(ref, Ref) and ref.kind == "constant"
        return self._constants[ref.name] if is_constant else None

    def _constant_row(self, value: Any, shape: Sizes) -> torch.Tensor | None:
        """Broadcasts a number or a constant to one flattened row. Returns None for other values."""
        is_number = isinstance(value, int | float)
        tensor = torch.tensor(value, dtype=torch.float32) if is_number else self._constant(value)
        if tensor is None:
            return None
        return tensor.float().broadcast_to(1, *shape).flatten().contiguous()

    def _sole_maker(self, ref: Any) -> Node | None:
        return self._nodes.get(ref) if self._uses[ref] == 1 else None

    def _is_outermost(self, ref: Ref, axis: Any) -> bool:
        """Whether each index along `axis` selects a contiguous part of the flattened row."""
        shape = self._shapes.get(ref)
        if shape is None or not isinstance(axis, int):
            return False
        axis %= len(shape) + 1
        return axis > 0 and prod(shape[: axis - 1]) == 1

    def _linear(self, node: Node) -> Match | None:
        relu = node.family == "relu"
        affine = self._affine(self._sole_maker(node.args[0]) if relu else node)
        if not affine:
            return None
        outputs, inputs = affine.weight.shape
        if prod(self._shapes[affine.source]) > _MOST_VECTORS * inputs:
            return None

        def emit(fused: Fused) -> Spans:
            weight = affine.weight.contiguous()
            bias = 0 if affine.bias is None else affine.bias.data_ptr()
            layer = fused.graph.add_layer(weight.data_ptr(), bias, inputs, outputs)
            runs = fused.runs(affine.source, inputs)
            return [fused.graph.add_linear(run, layer, relu) for run in runs]

        return Match([affine.source], emit, computes=True)

    def _affine(self, node: Node | None) -> _Affine | None:
        if not node or node.ref not in self._shapes:
            return None
        match node.family, node.args:
            case "linear", [source, weight, *_]:
                product, bias = self._product(source, -1, weight, -1), node.argument(2, "bias")
                return product if bias is None else self._with_bias(product, bias, node)
            case _ if node.kwargs:
                return None
            case "addmm", [bias, source, weight]:
                return self._with_bias(self._product(source, -1, weight, 0), bias, node)
            case "matmul" | "mm" | "mv", [left, right]:
                return self._product(left, -1, right, 0) or self._product(right, -2, left, -1)
            case "tensordot", [source, weight, [source_axis], [weight_axis]]:
                return self._product(source, source_axis, weight, weight_axis)
            case "add", [left, right]:
                made, bias = (left, right) if left in self._shapes else (right, left)
                if bias not in self._shapes and self._shapes.get(made) == self._shapes[node.ref]:
                    return self._with_bias(self._affine(self._sole_maker(made)), bias, node)
        return None

    def _product(self, source: Ref, axis: int, weights: Any, weight_axis: int) -> _Affine | None:
        """Matches the product of a tensor and a constant matrix or vector, along the given axes."""
        shape, weight = self._shapes.get(source), self._constant(weights)
        if shape is None or weight is None or weight.dim() > 2:
            return None
        axis %= len(shape) + 1
        if axis == 0 or prod(shape[axis:]) != 1 or weight.shape[weight_axis] != shape[axis - 1]:
            return None
        return _Affine(source, weight.movedim(weight_axis, -1).reshape(-1, shape[axis - 1]))

    def _with_bias(self, affine: _Affine | None, bias: Any, node: Node) -> _Affine | None:
        row = self._constant_row(bias, self._shapes[node.ref]) if affine else None
        if not affine or row is None:
            return None
        biases = row.view(-1, len(affine.weight))
        if not bool((biases == biases[0]).all()):
            return None
        return replace(affine, bias=biases[0] + (0 if affine.bias is None else affine.bias))

    def _multiply_add(self, node: Node) -> Match | None:
        match self._as_arithmetic(node):
            case "add", [left, right]:
                for product, addend in (left, right), (right, left):
                    match self._as_arithmetic(self._sole_maker(product)):
                        case "mul", factors if self._shapes[product] == self._shapes[node.ref]:
                            return self._elementwise(node, "fma", [*factors, addend])
        return None

    def _arithmetic(self, node: Node) -> Match | None:
        found = self._as_arithmetic(node)
        return self._elementwise(node, *found) if found else None

    def _as_arithmetic(self, node: Node | None) -> tuple[str, list[Any]] | None:
        """Returns the native elementwise operation that equals the node, and its operands."""
        if not node or node.kwargs or node.ref not in self._shapes:
            return None
        match node.family, node.args:
            case ("add" | "sub" | "mul" | "div", [_, _]) | ("relu" | "sigmoid", [_]):
                return node.family, node.args
            case ("square", [x]) | ("pow", [x, 2]):
                return "mul", [x, x]
            case "neg", [x]:
                return "mul", [x, -1]
            case "rsub", [x, y]:
                return "sub", [y, x]
            case "addcmul", [addend, x, y]:
                return "fma", [x, y, addend]
            case "matmul" | "bmm", [x, y] if self._shapes.get(y, ())[-2:] == (1, 1):
                return "mul", [x, y]  # A product with a 1 x 1 matrix only scales a column.
        return None

    def _elementwise(self, node: Node, name: str, arguments: list[Any]) -> Match | None:
        found = [self._operand(argument, self._shapes[node.ref]) for argument in arguments]
        operands = [operand for operand in found if operand]
        if len(operands) < len(found):
            return None
        return Match(
            [ref for operand in operands for ref in operand.reads],
            lambda fused: [fused.graph.add_elementwise(name, [x.emit(fused) for x in operands])],
        )

    def _operand(self, value: Any, shape: Sizes) -> Match | None:
        """Matches an operand that is one number, or that can be broadcast to a row of `shape`."""
        if (row := self._constant_row(value, shape)) is not None:
            return Match([], lambda fused: [fused.graph.add_constant(row.data_ptr(), len(row))])
        own = self._shapes.get(value)
        if own is None or len(own) != len(shape):
            return None
        first = next((axis for axis, size in enumerate(own) if size > 1), len(own))
        if own[first:] != shape[first:]:
            return None
        repeats = prod(shape[:first]) if prod(own) > 1 else 1
        return Match([value], lambda fused: fused.spans(value) * repeats)

    def _sum(self, node: Node) -> Match | None:
        if node.family not in ("sum", "mean") or node.args[0] not in self._shapes:
            return None
        source, shape = node.args[0], self._shapes[node.args[0]]
        axes = sorted(axis % (len(shape) + 1) for axis in node.argument(1, "dim"))
        if axes != list(range(axes[0], axes[-1] + 1)):
            return None
        terms, width = prod(shape[axes[0] - 1 : axes[-1]]), prod(shape[axes[-1] :])

        def emit(fused: Fused) -> Spans:
            total = fused.spans(source)
            if terms > 1:
                total = [fused.graph.add_sum(total, terms, width)]
            if terms > 1 and node.family == "mean":
                count = torch.tensor(terms, dtype=torch.float32)
                divisor = fused.graph.add_constant(count.data_ptr(), 1)
                total = [fused.graph.add_elementwise("div", [total, [divisor]])]
            return total

        return Match([source], emit)

    def _interaction(self, node: Node) -> Match | None:
        """Matches the dot interaction `bmm(x, x.transpose(1, 2))[:, i, j]`, for constant i, j."""
        product = self._sole_maker(node.args[0]) if node.family == "index" else None
        if not product or product.family not in ("bmm", "matmul"):
            return None
        indices = node.args[1]
        if len(indices) != 3 or indices[0] is not None:
            return None
        source, flip = product.args[0], self._nodes.get(product.args[1])
        first, second = self._constant(indices[1]), self._constant(indices[2])
        if first is None or second is None or first.shape != second.shape:
            return None
        if len(self._shapes.get(source, ())) != 2 or not flip or flip.args[0] != source:
            return None
        swaps = flip.family == "transpose" and {axis % 3 for axis in flip.args[1:]} == {1, 2}
        permutes = flip.family == "permute" and [axis % 3 for axis in flip.args[1]] == [0, 2, 1]
        if not (swaps or permutes):
            return None
        count, dim = self._shapes[source]
        pairs = (torch.stack([first.flatten(), second.flatten()], dim=1) % count).tolist()
        return Match(
            [source],
            lambda fused: [fused.graph.add_interaction(fused.runs(source, dim), pairs)],
            computes=True,
        )

    def _join(self, node: Node) -> Match | None:
        is_join = node.family in ("cat", "stack")
        if not is_join or not self._is_outermost(node.ref, node.argument(1, "dim", 0)):
            return None
        parts = node.args[0]
        return Match(parts, lambda fused: [span for part in parts for span in fused.spans(part)])

    def _part(self, node: Node) -> Match | None:
        if node.family not in ("slice", "select"):
            return None
        source, axis = node.args[0], node.argument(1, "dim", 0)
        start = node.argument(2, "start" if node.family == "slice" else "index") or 0
        stepped = node.family == "slice" and node.argument(4, "step", 1) != 1
        if stepped or not isinstance(start, int) or not self._is_outermost(source, axis):
            return None
        shape = self._shapes[source]
        size = shape[axis % (len(shape) + 1) - 1]
        first = (max(start + size, 0) if start < 0 else start) * prod(shape) // size
        count = prod(self._shapes[node.ref])
        return Match([source], lambda fused: cut_spans(fused.spans(source), first, count))

    def _reshape(self, node: Node) -> Match | None:
        is_vector = sum(size > 1 for size in self._shapes[node.ref]) <= 1
        turns_vector = is_vector and node.family in ("transpose", "permute")
        if not turns_vector and node.family not in allowed_ops.RESHAPES:
            return None
        return Match([node.args[0]], lambda fused: fused.spans(node.args[0]))
