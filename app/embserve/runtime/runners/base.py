"""The `Runner` interface, and the code that the CPU and GPU runners share."""

from collections.abc import Collection, Sequence
from itertools import compress
from math import prod
from typing import Protocol

import torch

from embserve import _native
from embserve.compiler.interpreter import Values, one_row
from embserve.model.graph import ROWS, Ref
from embserve.model.manifest import TORCH_TYPES
from embserve.model.parts import Parts


class Runner(Protocol):
    # A batch with at most this many rows and ids is sure to end within about a millisecond.
    brief_work: tuple[int, int]

    def run(self, batch: _native.Batch) -> list[int]:
        """Runs and finishes a batch, and returns the tickets of the requests that ended.

        Several workers call this at once. If it raises, the batch has not been finished.
        """


class BatchViews:
    """Views a merged batch and its lookup's result as the tensors that the dense stage reads."""

    def __init__(self, parts: Parts) -> None:
        self._inputs = [(Ref("input", i.name), TORCH_TYPES[i.datatype]) for i in parts.dense_inputs]
        self._features = [Ref("feature", feature.name) for feature in parts.manifest.features]
        self._refs = [ref for ref, _ in self._inputs] + self._features
        self._output_ranks = [len(output.shape or ()) for output in parts.manifest.outputs]

    def shared(self, batch: _native.Batch) -> frozenset[Ref]:
        """Returns the inputs and features that have one row, which the whole batch shares."""
        return frozenset(compress(self._refs, batch.shared()))

    def dense_inputs(
        self,
        batch: _native.Batch,
        layout: _native.BatchLayout,
        merged: torch.Tensor,
        pooled: torch.Tensor,
        shared: Collection[Ref] = (),
    ) -> Values:
        """Returns the dense stage's inputs. Values in `shared` are under their `one_row` keys."""
        values: Values = {ROWS: layout.dense_rows}
        places = zip(self._inputs, layout.dense_inputs, batch.dense_shapes(), strict=True)
        for (ref, dtype), start, shape in places:
            rows = 1 if ref in shared else layout.dense_rows
            size = rows * prod(shape) * dtype.itemsize
            values[ref] = merged[start : start + size].view(dtype).view(rows, *shape)
        values.update(zip(self._features, split_features(batch, pooled), strict=True))
        for ref in shared:
            values[one_row(ref)] = values.pop(ref)[:1]
        return values

    def outputs(self, results: dict[str, torch.Tensor], rows: int) -> list[torch.Tensor]:
        for (name, result), rank in zip(results.items(), self._output_ranks, strict=True):
            if result.dim() != rank + 1 or len(result) != rows:
                raise ValueError(f"output {name!r} has shape {list(result.shape)} for {rows} rows")
        return [result.contiguous() for result in results.values()]


def split_features(batch: _native.Batch, pooled: torch.Tensor) -> Sequence[torch.Tensor]:
    shapes = batch.feature_shapes()
    parts = pooled.split_with_sizes([prod(shape) for shape in shapes], dim=1)
    return [
        part if len(shape) == 1 else part.view(len(part), *shape)
        for part, shape in zip(parts, shapes, strict=True)
    ]
