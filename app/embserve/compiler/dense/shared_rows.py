"""Rewrites a dense stage for a request whose rows share some inputs, such as one user for many
items. Values that depend only on shared inputs are computed once, as a batch of one row."""

from collections.abc import Set
from dataclasses import dataclass, replace

from embserve.compiler.dense.native_step import NativeStep
from embserve.compiler.interpreter import Interpreter, Kernel, Step, TorchStep, Values, one_row
from embserve.compiler.shapes import Shapes
from embserve.model.graph import ROWS, Node, Ref

_NOT_OF_A_REQUEST = ("constant", "device")


@dataclass(frozen=True)
class _Expand:
    """A step that broadcasts a shared row to the batch size, without copying it."""

    ref: Ref
    axis: int

    def run(self, values: Values, ran: list[Kernel]) -> None:
        row = values[one_row(self.ref)]
        sizes = [values[ROWS] if axis == self.axis else -1 for axis in range(row.dim())]
        values[self.ref] = row.expand(sizes)


def with_shared_rows(dense: Interpreter, shapes: Shapes, given: Set[Ref]) -> Interpreter:
    """Returns an interpreter that expects each of the `given` inputs under its `one_row` key."""
    shared = set(given)
    steps: list[TorchStep | NativeStep] = []
    for step in dense.steps:
        if isinstance(step, NativeStep):
            steps.append(native := NativeStep(step.fused, step.threads, shared))
            shared |= native.shared_outputs
            continue
        assert isinstance(step, TorchStep)
        steps.append(step)
        if all(r in shared or r == ROWS or r.kind in _NOT_OF_A_REQUEST for r in step.node.reads()):
            shared.add(step.node.ref)

    # Walk back from the outputs to find which values are needed for all rows, and which for one.
    for_all, for_one = set(dense.outputs.values()), set[Ref]()
    backwards: list[Step] = []

    def expand(ref: Ref) -> None:
        if ref in for_all:
            backwards.append(_Expand(ref, shapes.row_axes[ref]))
            for_one.add(ref)

    for step in reversed(steps):
        if isinstance(step, NativeStep):
            for ref in step.shared_outputs:
                expand(ref)
            backwards.append(step)
            for ref in step.fused.inputs:
                (for_one if ref in shared else for_all).add(ref)
            continue
        ref = step.node.ref
        # Only floats with a batch axis can be expanded. Other values are recomputed for all rows:
        # sizes and indices may depend on the batch size, or the batch axis may have been merged.
        if ref in shared and ref in shapes.floats:
            expand(ref)
        elif ref in for_all:
            backwards.append(step)
            for_all.update(step.node.reads())
        if ref in for_one:
            backwards.append(TorchStep(_on_one_row(step.node), shared=True))
            for_one.update(step.node.reads())
    for ref in given:
        expand(ref)
    return replace(dense, steps=backwards[::-1])


def _on_one_row(node: Node) -> Node:
    def rename(ref: Ref) -> Ref | int:
        if ref.kind in _NOT_OF_A_REQUEST:
            return ref
        return 1 if ref == ROWS else one_row(ref)

    return replace(node.with_refs(rename), name=one_row(node.ref).name)
