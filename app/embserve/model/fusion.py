"""Turns MLP stacks, dot interactions and the joins between them into native programs.

Fusion goes by what a graph computes, not by how its author spelt it: any mix of `cat`, `stack`,
views and slices that only rearranges whole columns is followed symbolically, and costs nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from embserve.model import operations
from embserve.model.graph import ROWS, Node, Ref, Stage
from embserve.model.interpreter import Interpreter, Step, TorchStep, Values
from embserve.model.native_step import NativeStep, Sizes, Spans, cut_spans
from embserve.model.simplify import Constants

_CPU = torch.device("cpu")


def fuse(
    stage: Stage, constants: Constants, samples: Sequence[Values], threads: int
) -> Interpreter:
    """`samples` are the stage's inputs for batches that differ in every size that can differ."""
    unfused = Interpreter.unfused(stage, constants, _CPU)
    row_shapes = _fixed_row_shapes([unfused.evaluate(sample, []) for sample in samples])
    stage = _use_known_rows(stage, row_shapes)
    steps = _schedule(stage, _Matcher(stage, constants, row_shapes).find(), row_shapes, threads)
    needed = [ref for step in steps if isinstance(step, TorchStep) for ref in step.node.reads()]
    used = {
        r: constants[r.name] for r in [*needed, *stage.outputs.values()] if r.kind == "constant"
    }
    return Interpreter(steps, stage.outputs, used, _CPU)


def _fixed_row_shapes(runs: Sequence[Values]) -> dict[Ref, Sizes]:
    """The fp32 tensors whose first axis is the batch's rows, and whose others never change."""

    def row_shape(values: Values, ref: Ref) -> Sizes | None:
        tensor = values[ref]
        if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32:
            return None
        return (
            tuple(tensor.shape[1:])
            if tensor.shape[:1] == (values[ROWS],) and tensor.numel()
            else None
        )

    seen = {ref: {row_shape(values, ref) for values in runs} for ref in runs[0]}
    return {
        ref: shape
        for ref, shapes in seen.items()
        if len(shapes) == 1
        for shape in shapes
        if shape is not None
    }


def _use_known_rows(stage: Stage, row_shapes: dict[Ref, Sizes]) -> Stage:
    """Asking a fused tensor for its rows would force it out of its program."""
    counts = {
        node.ref
        for node in stage.nodes
        if node.family == "sym_size" and node.args[0] in row_shapes and node.args[1:] == [0]
    }
    nodes = [node.with_refs(lambda ref: ROWS if ref in counts else ref) for node in stage.nodes]
    return Stage(nodes, stage.outputs).pruned()


class _Match:
    """How to make a node's result natively, from the tensors that it reads."""

    def __init__(
        self, reads: list[Ref], emit: Callable[[NativeStep], Spans], *, computes: bool = False
    ) -> None:
        self.reads = reads
        self.emit = emit
        self.computes = computes  # Otherwise it is worth fusing only beside something that does.


class _Matcher:
    def __init__(self, stage: Stage, constants: Constants, row_shapes: dict[Ref, Sizes]) -> None:
        self._nodes = {node.ref: node for node in stage.nodes}
        self._constants = constants
        self._shapes = row_shapes
        self._uses: dict[Ref, int] = defaultdict(int)
        for ref in [*(r for node in stage.nodes for r in node.reads()), *stage.outputs.values()]:
            self._uses[ref] += 1

    def find(self) -> dict[Ref, _Match]:
        rules = {
            "linear": self._linear,
            "relu": self._linear_relu,
            "sigmoid": self._sigmoid,
            "index": self._interaction,
            "cat": self._join,
            "stack": self._join,
            "slice": self._part,
            "select": self._part,
        } | dict.fromkeys(operations.RESHAPES, self._reshape)
        found = {
            ref: rules[node.family](node)
            for ref, node in self._nodes.items()
            if ref in self._shapes and node.family in rules
        }
        return {
            ref: match
            for ref, match in found.items()
            if match and all(read in self._shapes for read in match.reads)
        }

    def _constant(self, ref: Any) -> torch.Tensor | None:
        is_constant = isinstance(ref, Ref) and ref.kind == "constant"
        return self._constants[ref.name].contiguous() if is_constant else None

    def _sole_maker(self, ref: Ref, *families: str) -> Node | None:
        node = self._nodes.get(ref)
        return node if node and node.family in families and self._uses[ref] == 1 else None

    def _is_outermost(self, ref: Ref, axis: Any) -> bool:
        """Whether a row's elements along this axis are whole runs of its flattened form."""
        shape = self._shapes.get(ref)
        if shape is None or not isinstance(axis, int):
            return False
        axis %= len(shape) + 1
        return axis > 0 and prod(shape[: axis - 1]) == 1

    def _linear(self, node: Node, relu: bool = False) -> _Match | None:
        source, bias_ref = node.args[0], node.argument(2, "bias")
        weight, bias = self._constant(node.args[1]), self._constant(bias_ref)
        if weight is None or weight.dim() != 2 or not self._is_outermost(source, -1):
            return None
        if bias_ref is not None and (bias is None or bias.shape != weight.shape[:1]):
            return None

        def emit(step: NativeStep) -> Spans:
            columns, offsets = step.join(step.spans(source)), 0 if bias is None else bias.data_ptr()
            return [step.program.add_linear(columns, weight.data_ptr(), offsets, len(weight), relu)]

        return _Match([source], emit, computes=True)

    def _linear_relu(self, node: Node) -> _Match | None:
        linear = self._sole_maker(node.args[0], "linear")
        return self._linear(linear, relu=True) if linear else None

    def _sigmoid(self, node: Node) -> _Match:
        source = node.args[0]
        return _Match(
            [source], lambda step: [step.program.add_sigmoid(step.join(step.spans(source)))]
        )

    def _interaction(self, node: Node) -> _Match | None:
        """`bmm(x, x.transpose(1, 2))[:, i, j]`, for constant i and j."""
        product = self._sole_maker(node.args[0], "bmm", "matmul")
        indices = node.args[1]
        if not product or len(indices) != 3 or indices[0] is not None:
            return None
        source, flip = product.args[0], self._nodes.get(product.args[1])
        first, second = self._constant(indices[1]), self._constant(indices[2])
        if len(self._shapes.get(source, ())) != 2 or not flip or flip.args[0] != source:
            return None
        swaps = flip.family == "transpose" and {axis % 3 for axis in flip.args[1:]} == {1, 2}
        permutes = flip.family == "permute" and [axis % 3 for axis in flip.args[1]] == [0, 2, 1]
        if (
            not (swaps or permutes)
            or first is None
            or second is None
            or first.shape != second.shape
        ):
            return None
        count, dim = self._shapes[source]
        pairs = list(
            zip(
                (first.flatten() % count).tolist(), (second.flatten() % count).tolist(), strict=True
            )
        )

        def emit(step: NativeStep) -> Spans:
            spans = step.spans(source)
            vectors = [step.join(cut_spans(spans, i * dim, dim)) for i in range(count)]
            return [step.program.add_interaction(vectors, pairs)]

        return _Match([source], emit, computes=True)

    def _join(self, node: Node) -> _Match | None:
        parts = node.args[0]
        if not self._is_outermost(node.ref, node.argument(1, "dim", 0)):
            return None
        return _Match(parts, lambda step: [span for part in parts for span in step.spans(part)])

    def _part(self, node: Node) -> _Match | None:
        source, axis = node.args[0], node.argument(1, "dim", 0)
        start = node.argument(2, "start" if node.family == "slice" else "index") or 0
        stepped = node.family == "slice" and node.argument(4, "step", 1) != 1
        if stepped or not isinstance(start, int) or not self._is_outermost(source, axis):
            return None
        shape = self._shapes[source]
        size = shape[axis % (len(shape) + 1) - 1]
        first = (max(start + size, 0) if start < 0 else start) * prod(shape) // size
        count = prod(self._shapes[node.ref])
        return _Match([source], lambda step: cut_spans(step.spans(source), first, count))

    def _reshape(self, node: Node) -> _Match:
        return _Match([node.args[0]], lambda step: step.spans(node.args[0]))


def _schedule(
    stage: Stage, matches: dict[Ref, _Match], row_shapes: dict[Ref, Sizes], threads: int
) -> list[Step]:
    """Grows one program until a torch node needs something from it, then starts another."""
    fused = _worth_fusing(stage, matches)

    def reads(node: Node) -> list[Ref]:
        return matches[node.ref].reads if node.ref in fused else node.reads()

    nodes: list[Node] = []
    last_use = dict.fromkeys(stage.outputs.values(), -1)  # Counted from the end.
    for node in reversed(stage.nodes):
        if node.ref in last_use:
            last_use = dict.fromkeys(reads(node), len(nodes)) | last_use
            nodes.append(node)

    steps: list[Step] = []
    growing = NativeStep(row_shapes, threads)
    for from_end, node in reversed(list(enumerate(nodes))):
        if node.ref in fused:
            growing.made[node.ref] = matches[node.ref].emit(growing)
            continue
        if any(ref in growing.made for ref in node.reads()):
            growing.seal([ref for ref in growing.made if last_use[ref] <= from_end])
            steps.append(growing)
            growing = NativeStep(row_shapes, threads)
        steps.append(TorchStep(node))
    if growing.made:
        growing.seal([ref for ref in stage.outputs.values() if ref in growing.made])
        steps.append(growing)
    return steps


def _worth_fusing(stage: Stage, matches: dict[Ref, _Match]) -> set[Ref]:
    """What computes, what only leads to that, and what only follows from it."""
    fused = {ref for ref, match in matches.items() if match.computes}
    for node in reversed(stage.nodes):
        if node.ref in fused:
            fused.update(ref for ref in matches[node.ref].reads if ref in matches)
    for node in stage.nodes:
        if node.ref in matches and all(ref in fused for ref in matches[node.ref].reads):
            fused.add(node.ref)
    return fused
