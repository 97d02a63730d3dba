"""A fused run of a dense graph, and how one is put together."""

from collections.abc import Sequence
from math import prod

import torch

from embserve import _native
from embserve._native import Columns
from embserve.model.graph import ROWS, Ref
from embserve.model.interpreter import Kernel, Values

Sizes = tuple[int, ...]
# A tensor's row, flattened, as the pieces of a program's values that make it up.
Spans = list[Columns]


class NativeStep:
    """Built by `fusion`, then immutable."""

    def __init__(self, row_shapes: dict[Ref, Sizes], threads: int) -> None:
        self.program = _native.DenseProgram()
        self.inputs: list[Ref] = []
        self.outputs: list[Ref] = []
        self.made: dict[Ref, Spans] = {}
        self._given: dict[Ref, Spans] = {}
        self._row_shapes = row_shapes
        self._threads = threads
        self._kernels: list[Kernel] = []

    def spans(self, ref: Ref) -> Spans:
        """Where a tensor is, which becomes an input unless the program itself makes it."""
        if ref in self.made:
            return self.made[ref]
        if ref not in self._given:
            self.inputs.append(ref)
            self._given[ref] = [self.program.add_input(prod(self._row_shapes[ref]))]
        return self._given[ref]

    def join(self, spans: Spans) -> Columns:
        return spans[0] if len(spans) == 1 else self.program.add_concat(spans)

    def seal(self, outputs: Sequence[Ref]) -> None:
        self.outputs = list(outputs)
        for ref in outputs:
            self.program.add_output(self.join(self.made[ref]))
        isa = self.program.isa()
        self._kernels = [
            Kernel(op, "cpu", isa, "", "", "fp32", "fp32") for op in self.program.operations()
        ]

    def run(self, values: Values, ran: list[Kernel]) -> None:
        rows = values[ROWS]
        inputs = [self._as_matrix(values[ref], ref, rows) for ref in self.inputs]
        outputs = [
            torch.empty(rows, *self._row_shapes[ref], dtype=torch.float32, device="cpu")
            for ref in self.outputs
        ]
        self.program.run(
            [(matrix.data_ptr(), matrix.stride(0)) for matrix in inputs],
            [(output.data_ptr(), output.numel() // rows) for output in outputs],
            rows,
            self._threads,
        )
        values.update(zip(self.outputs, outputs, strict=True))
        ran += self._kernels

    def _as_matrix(self, tensor: torch.Tensor, ref: Ref, rows: int) -> torch.Tensor:
        # The program trusts its addresses, and the shapes it was built for came from samples.
        if tensor.shape != (rows, *self._row_shapes[ref]) or tensor.dtype != torch.float32:
            raise ValueError(f"{ref.name} has the unexpected shape {list(tensor.shape)}")
        matrix = tensor if tensor.dim() == 2 else tensor.reshape(rows, -1)
        return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def cut_spans(spans: Spans, start: int, count: int) -> Spans:
    """Those for `count` of the flattened row's elements."""
    kept = []
    for span in spans:
        first, last = max(start, 0), min(start + count, span.count)
        if first < last:
            kept.append(Columns(span.value, span.first + first, last - first))
        start -= span.count
    return kept
