"""Finds the outputs that rounding alone can change, such as the order of almost equal scores."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from embserve.convert.export.program import Lowered
from embserve.model.graph import Ref

# A tiny change to the first argument of these operations can change their results by any amount.
_CHOICES = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min"}
# A near-tie turns in half of the trials, so the chance that all of them miss it is negligible.
_TRIALS = 24
# A score beyond this is a mask, whose size says nothing about the other scores' rounding.
_LARGEST_SCORE = 1e4


def unsettled(program: Lowered, inputs: dict[Ref, Any], tolerance: float) -> list[torch.Tensor]:
    """Marks each output's elements that move when the scores that the model ranks are disturbed."""
    random = torch.Generator().manual_seed(0)

    def disturbed(choose: Callable[..., Any]) -> Callable[..., Any]:
        def call(scores: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if scores.is_floating_point():
                bound = torch.finfo(scores.dtype).max / 2
                scores = scores.clamp(-bound, bound)
                sizes = scores.abs()
                usual = sizes[(sizes > 0) & (sizes < _LARGEST_SCORE)].median().nan_to_num(1)
                noise = torch.rand(scores.shape, generator=random) - 0.5
                scores = scores + noise * (sizes + usual) * tolerance / 4
            return choose(scores, *args, **kwargs)

        return call

    choices = {
        n.ref: disturbed(program.functions[n.ref]) for n in program.nodes if n.family in _CHOICES
    }
    noisy = replace(program, functions=program.functions | choices)
    exact = program.run(inputs)
    moved = [torch.zeros_like(output, dtype=torch.bool) for output in exact]
    for _ in range(_TRIALS if choices else 0):
        for marks, before, after in zip(moved, exact, noisy.run(inputs), strict=True):
            marks |= ~torch.isclose(before, after, tolerance * before.is_floating_point(), 0)
    return moved
