"""Wraps the nodes that no rule lowers, so that the native program can call torch for them.

Torch runs a whole tile of rows, so a value can cross between the two only if it has one plain batch
axis, or none. Where the batch is merged into another axis, or a value counts the batch's rows,
torch also computes the nodes around it, up to values that can cross. The stored graph doesn't say
which axis is the batch's, so sample batches show it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.sizes import Polynomial, Shape, Size
from embserve.compiler.dense.ir.values import INTEGER
from embserve.compiler.dense.lowering.tensor import HELD_AS, Tensor, scalar
from embserve.compiler.interpreter import Interpreter, Kernel, Values
from embserve.compiler.simplify import Constants
from embserve.model.graph import ROWS, Node, Ref, Stage

MOST_AXES = 7
CROSSING_DTYPES = HELD_AS | {torch.float64: torch.float64}
# The sample batches' rows and lengths. The second differs from each of the others in one way.
_SHORT, _LONG, _MANY = (3, 4), (3, 6), (7, 6)


class ShapeSurprise(Exception):
    """Torch returned another shape than the samples suggested. A program for exact sizes won't."""


class Crossing(NamedTuple):
    ref: Ref
    dtype: torch.dtype | None  # None for a size, which torch takes as a plain number.
    batch_axis: int | None


class Samples:
    """Runs a stage on sample batches, but only once some node needs torch."""

    def __init__(
        self, stage: Stage, constants: Constants, inputs: Callable[[int, int], Values]
    ) -> None:
        self._stage, self._constants, self._inputs = stage, constants, inputs

    @cached_property
    def _runs(self) -> list[Values]:
        interpreter = Interpreter(self._stage, self._constants)
        return [interpreter.evaluate(self._inputs(*sizes)) for sizes in (_SHORT, _LONG, _MANY)]

    def counts_rows(self, ref: Ref) -> bool:
        return all(type(run[ref]) is int and run[ref] == run[ROWS] for run in self._runs)

    def crossing(self, ref: Ref) -> Crossing | None:
        _, few, many = (run[ref] for run in self._runs)
        if type(few) is int:
            return Crossing(ref, None, None) if few == many else None
        if not isinstance(few, torch.Tensor) or few.dtype not in CROSSING_DTYPES:
            return None
        axes = [axis for axis, size in enumerate(few.shape) if size != many.shape[axis]]
        if few.dim() > MOST_AXES or len(axes) > 1:
            return None
        axis = axes[0] if axes else None
        if axis is not None:
            if (few.shape[axis], many.shape[axis]) != (_LONG[0], _MANY[0]):
                return None
            few = few.narrow(axis, 0, 1).expand_as(many)
        # The samples' rows are all alike, so rows that differ must count the rows of the batch.
        is_alike = torch.allclose(few, many, rtol=1e-3, atol=1e-3, equal_nan=True)
        return Crossing(ref, few.dtype, axis) if is_alike else None

    def guess_size(self, ref: Ref, axis: int, length: Size) -> Size:
        """Returns an axis's size, supposing that it grows evenly with `length`."""
        short, long = (run[ref].shape[axis] for run in self._runs[:2])
        size: Size = short + (long - short) // (_LONG[1] - _SHORT[1]) * (length - _SHORT[1])
        return size


@dataclass(frozen=True, eq=False)
class TorchCall:
    """What the native program calls for each tile, from any thread."""

    interpreter: Interpreter
    operands: Sequence[Crossing]
    results: Sequence[Crossing]

    def __call__(self, arrays: list[Any]) -> None:
        """`arrays` has the results, then the operands, with the tile's rows as a new axis 0."""
        tensors = [torch.from_numpy(array) for array in arrays]
        found = self.run(len(tensors[0]), tensors[len(self.results) :], [])
        for crossing, result, tensor in zip(self.results, found, tensors, strict=False):
            target = _as_torch_has_it(tensor, crossing)
            if result.shape != target.shape:
                raise ShapeSurprise(f"{crossing.ref.name} has the shape {list(result.shape)}")
            target.copy_(result)
            if crossing.batch_axis is None:
                tensor[1:] = target

    def run(self, rows: int, operands: Sequence[torch.Tensor], ran: list[Kernel]) -> list[Any]:
        values: Values = {ROWS: rows}
        for crossing, operand in zip(self.operands, operands, strict=True):
            tensor = _as_torch_has_it(operand, crossing)
            values[crossing.ref] = tensor.to(crossing.dtype) if crossing.dtype else int(tensor)
        return list(self.interpreter(values, ran).values())


def _as_torch_has_it(rows: torch.Tensor, crossing: Crossing) -> torch.Tensor:
    axis = crossing.batch_axis
    return rows[0] if axis is None else rows.squeeze(axis + 1).movedim(0, axis)


class Foreigner:
    def __init__(
        self, build: Builder, stage: Stage, constants: Constants, samples: Samples
    ) -> None:
        self._build, self._stage, self._constants, self._samples = build, stage, constants, samples

    def lower(self, node: Node, lowered: Mapping[Ref, Any]) -> dict[Ref, Tensor]:
        """Returns the node's result, with its siblings if it is one of an operation's several
        results. Returns nothing if the result can't cross, so that its users must include it."""
        siblings = [node]
        if node.op == "operator.getitem":
            others = (n for n in self._stage.nodes if n.op == node.op and n.ref not in lowered)
            siblings = [other for other in others if other.args[0] == node.args[0]]
        crossings = (self._samples.crossing(own.ref) for own in siblings)
        results = [crossing for crossing in crossings if crossing and crossing.dtype]
        if not results:
            return {}
        call = self._call_for(results, lowered)
        operands = [scalar(self._build, lowered[own.ref]) for own in call.operands]
        shapes, kernels = self._try_out(call, operands)

        build, uses = self._build, []
        inner: dict[int, Size] = {}
        for operand in operands:
            labels = {axis: build.new_label() for axis in range(operand.rank)}
            inner |= dict(zip(labels.values(), operand.shape, strict=True))
            uses.append(operand.use.renamed(labels))
        dtypes = [crossing.dtype for crossing in results if crossing.dtype]
        held = tuple(zip(shapes, map(CROSSING_DTYPES.__getitem__, dtypes), strict=True))
        ranks = tuple(operand.rank for operand in operands)
        op = ir.Foreign(call, call.interpreter.operations, tuple(kernels), ranks, held)
        whole = build.make(op, INTEGER, uses, inner=inner)
        tensors = {}
        for index, (shape, dtype) in enumerate(held):
            use = build.make(ir.Result(index), dtype, [whole], made=dict(enumerate(shape)))
            tensors[results[index].ref] = Tensor(build, use, shape, dtypes[index])
        return tensors

    def _call_for(self, results: Sequence[Crossing], lowered: Mapping[Ref, Any]) -> TorchCall:
        """Collects the nodes between the results and the nearest lowered values that can cross."""
        needed, nodes, operands = {own.ref for own in results}, [], []

        def crosses(ref: Ref) -> bool:
            crossing = self._samples.crossing(ref) if ref in lowered else None
            operands.extend([crossing] if crossing else [])
            return crossing is not None

        for node in reversed(self._stage.nodes):
            if node.ref not in needed or crosses(node.ref):
                continue
            if self._samples.counts_rows(node.ref):
                node = Node(node.name, "operator.add", [ROWS, 0])
            nodes.append(node)
            needed.update(node.reads())
        for ref in sorted(needed):
            if ref.kind in ("input", "feature"):
                crosses(ref)
        stage = Stage(nodes[::-1], {own.ref.name: own.ref for own in results})
        return TorchCall(Interpreter(stage, self._constants), operands, results)

    def _try_out(
        self, call: TorchCall, operands: Sequence[Tensor]
    ) -> tuple[list[Shape], list[Kernel]]:
        """Runs the call on one row at the hinted sizes. Unsuitable sizes raise torch's error."""
        symbols = self._build.symbols

        def filled(operand: Tensor, crossing: Crossing, filler: int) -> torch.Tensor:
            op = operand.use.value.op
            if crossing.dtype is None:
                size = op.start if isinstance(op, ir.Ramp) else operand.use.value.number
                return torch.tensor([symbols.hint(size) if isinstance(size, Polynomial) else size])
            return torch.full([1, *map(symbols.hint, operand.shape)], filler)

        def run(filler: int) -> tuple[list[torch.Tensor], list[Kernel]]:
            ran: list[Kernel] = []
            pairs = zip(operands, call.operands, strict=True)
            return call.run(1, [filled(*pair, filler) for pair in pairs], ran), ran

        try:
            found, kernels = run(filler=1)
        except (RuntimeError, IndexError):  # 1 is no valid index for an axis of length 1.
            found, kernels = run(filler=0)

        def size_of(crossing: Crossing, axis: int, seen: int) -> Size:
            for length in symbols.lengths.values() if axis != crossing.batch_axis else ():
                guess = self._samples.guess_size(crossing.ref, axis, length)
                if symbols.hint(guess) == seen > 0 and symbols.at_most(1, guess):
                    return guess
            for length in symbols.lengths.values() if axis != crossing.batch_axis else ():
                symbols.pin(length)
            return seen

        return [
            tuple(size_of(crossing, *place) for place in enumerate(tensor.shape))
            for crossing, tensor in zip(call.results, found, strict=True)
        ], kernels
