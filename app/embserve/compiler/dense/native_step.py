"""Builds a native graph from part of the dense stage, and runs it as one interpreter step."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

import torch

from embserve import _native
from embserve._native import Columns
from embserve.compiler.dense.precision import DenseDtype
from embserve.compiler.interpreter import Kernel, Values, one_row
from embserve.compiler.shapes import Sizes
from embserve.model.graph import ROWS, Ref

# One flattened row of a tensor, as a list of column ranges in a native graph's values.
Spans = list[Columns]


class Fused:
    """A native graph with its input and output tensors. `fusion.py` builds and seals it."""

    def __init__(self, row_shapes: dict[Ref, Sizes], dtype: DenseDtype) -> None:
        self.graph = _native.DenseGraph(dtype)
        self.row_shapes = row_shapes
        self.inputs: list[Ref] = []
        self.outputs: list[Ref] = []
        self.made: dict[Ref, Spans] = {}
        self._given: dict[Ref, Spans] = {}

    def spans(self, ref: Ref) -> Spans:
        """Returns a tensor's columns. A tensor that the graph doesn't compute becomes an input."""
        if ref in self.made:
            return self.made[ref]
        if ref not in self._given:
            self.inputs.append(ref)
            self._given[ref] = [self.graph.add_input(prod(self.row_shapes[ref]))]
        return self._given[ref]

    def runs(self, ref: Ref, width: int) -> list[Spans]:
        """Splits a tensor's row into consecutive runs of `width` elements."""
        spans, end = self.spans(ref), prod(self.row_shapes[ref])
        return [_native.cut_spans(spans, first, width) for first in range(0, end, width)]

    def seal(self, outputs: Sequence[Ref]) -> None:
        self.outputs = list(outputs)
        for ref in outputs:
            self.graph.add_output(self.made[ref])


@dataclass(frozen=True)
class _Port:
    key: Ref  # The tensor's key in the interpreter's values.
    row_shape: Sizes
    shared: bool

    def shape_for(self, rows: int) -> Sizes:
        return 1 if self.shared else rows, *self.row_shape


class NativeStep:
    def __init__(self, fused: Fused, threads: int, shared: Collection[Ref] = ()) -> None:
        """Inputs in `shared`, and outputs that depend only on them, use their `one_row` keys."""
        self.fused, self.threads = fused, threads
        self.program = _native.DenseProgram(fused.graph, [ref in shared for ref in fused.inputs])
        self.kernels = [Kernel(*kernel) for kernel in self.program.kernels()]
        self.shared_outputs = {
            ref for index, ref in enumerate(fused.outputs) if self.program.output_is_shared(index)
        }

        def port(ref: Ref, is_shared: bool) -> _Port:
            return _Port(one_row(ref) if is_shared else ref, fused.row_shapes[ref], is_shared)

        self._inputs = [port(ref, ref in shared) for ref in fused.inputs]
        self._outputs = [port(ref, ref in self.shared_outputs) for ref in fused.outputs]

    def run(self, values: Values, ran: list[Kernel]) -> None:
        rows = values[ROWS]
        inputs = [_as_matrix(values[port.key], port, rows) for port in self._inputs]
        outputs = [
            torch.empty(port.shape_for(rows), dtype=torch.float32, device="cpu")
            for port in self._outputs
        ]
        self.program.run(
            [(matrix.data_ptr(), matrix.stride(0)) for matrix in inputs],
            [(output.data_ptr(), output.numel() // len(output)) for output in outputs],
            rows,
            self.threads,
        )
        values.update(zip((port.key for port in self._outputs), outputs, strict=True))
        ran += self.kernels


def _as_matrix(tensor: torch.Tensor, port: _Port, rows: int) -> torch.Tensor:
    # The native program has no bounds checks, and its shapes were only inferred from samples.
    if tensor.shape != port.shape_for(rows) or tensor.dtype != torch.float32:
        raise ValueError(f"{port.key.name} has the unexpected shape {list(tensor.shape)}")
    matrix = tensor if tensor.dim() == 2 else tensor.reshape(len(tensor), -1)
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
