"""Finds the batch axis and the row shape of each value in a stage, by running sample batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from embserve.compiler.interpreter import Interpreter, Values
from embserve.compiler.simplify import Constants
from embserve.model.graph import ROWS, Ref, Stage

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Shapes:
    # The batch axis of each tensor that has exactly one axis as long as the batch.
    row_axes: dict[Ref, int]
    floats: frozenset[Ref]
    # The shape of one row, for each fp32 tensor with the batch axis first and other sizes fixed.
    fixed_rows: dict[Ref, Sizes]


def find_shapes(stage: Stage, constants: Constants, samples: Sequence[Values]) -> Shapes:
    """`samples` are the stage's inputs for batches that differ in every size that can differ."""
    unfused = Interpreter.unfused(stage, constants)
    runs = [unfused.evaluate(sample, []) for sample in samples]
    row_axes, floats, fixed_rows = {}, set(), {}
    for ref, first in runs[0].items():
        if not isinstance(first, torch.Tensor):
            continue
        axes = [
            axis
            for axis in range(first.dim())
            if all(run[ref].shape[axis : axis + 1] == (run[ROWS],) for run in runs)
        ]
        if len(axes) != 1:
            continue
        row_axes[ref] = axes[0]
        if first.is_floating_point():
            floats.add(ref)
        fixed = all(run[ref].shape[1:] == first.shape[1:] for run in runs)
        if fixed and first.dtype == torch.float32 and first.numel():
            fixed_rows[ref] = tuple(first.shape[1:])
    return Shapes(row_axes, frozenset(floats), fixed_rows)
