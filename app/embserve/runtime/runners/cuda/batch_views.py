"""Views a merged batch and its lookup's result as the tensors that the dense stage reads."""

from collections.abc import Sequence
from math import prod

import torch

from embserve import _native
from embserve.compiler.interpreter import Values
from embserve.model.graph import ROWS, Ref
from embserve.model.manifest import TORCH_TYPES
from embserve.model.parts import Parts


class BatchViews:
    def __init__(self, parts: Parts) -> None:
        self._inputs = [(Ref("input", i.name), TORCH_TYPES[i.datatype]) for i in parts.dense_inputs]
        self._features = [Ref("feature", feature.name) for feature in parts.manifest.features]
        self._output_ranks = [len(output.shape or ()) for output in parts.manifest.outputs]

    def dense_inputs(
        self,
        batch: _native.Batch,
        layout: _native.BatchLayout,
        merged: torch.Tensor,
        features: Sequence[torch.Tensor],
    ) -> Values:
        rows = layout.dense_rows
        values: Values = {ROWS: rows}
        places = zip(self._inputs, layout.dense_inputs, batch.dense_shapes(), strict=True)
        for (ref, dtype), start, shape in places:
            size = rows * prod(shape) * dtype.itemsize
            values[ref] = merged[start : start + size].view(dtype).view(rows, *shape)
        values.update(zip(self._features, features, strict=True))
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
