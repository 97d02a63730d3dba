"""Runs a compiled stage on tensors, outside a batch's pipeline."""

from collections.abc import Sequence

import torch

from embserve import _native
from embserve.compiler.dense.backend.program import Program
from embserve.compiler.dense.compiler import DenseCompiler, Feed
from embserve.compiler.dense.lowering.foreign import ShapeSurprise
from embserve.compiler.interpreter import Interpreter, Kernel, Values
from embserve.model.graph import ROWS

# Compiling holds up the caller, so lengths that none of this many programs fits run in torch.
_MOST_PROGRAMS = 8


def describe_feeds(tensors: Sequence[torch.Tensor]) -> _native.Feeds:
    """Describes the inputs of `DenseProgram.run`. The tensors must outlive that call."""
    return _native.Feeds([(t.shape[1:], t.data_ptr(), t.stride(0) * t.itemsize) for t in tensors])


class CompiledStage:
    """Is called as an `Interpreter` is, with host tensors whose rows are contiguous. Many threads
    may call it at once."""

    def __init__(self, compiler: DenseCompiler) -> None:
        self.compiler = compiler
        self._interpreter = Interpreter(compiler.stage, compiler.constants)
        self._programs: list[tuple[_native.DenseProgram, list[Kernel]]] = []
        self._add(plan := compiler.plan(compiler.usual_feeds))
        # The program for the usual lengths, if it needs no torch.
        self.native = None if plan.calls_torch else self._programs[0][0]

    def __call__(self, inputs: Values, ran: list[Kernel]) -> dict[str, torch.Tensor]:
        rows, tensors = inputs[ROWS], [inputs[ref] for ref in self.compiler.inputs]
        feeds = describe_feeds(tensors)
        try:
            for index in range(_MOST_PROGRAMS if all(t.numel() for t in tensors) else 0):
                if index == len(self._programs):
                    self._add(self.compiler.plan([Feed(t.shape[1:], False) for t in tensors]))
                program, kernels = self._programs[index]
                if (arrays := program.run(feeds, rows)) is not None:
                    ran += kernels
                    names = self.compiler.stage.outputs
                    return dict(zip(names, map(torch.from_numpy, arrays), strict=True))
        except ShapeSurprise:
            pass
        return self._interpreter(inputs, ran)

    def _add(self, plan: Program) -> None:
        kernels = [kernel for phase in plan.phases for kernel in phase.kernels]
        self._programs.append((_native.DenseProgram(plan), kernels))
