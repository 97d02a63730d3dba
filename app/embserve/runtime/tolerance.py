"""Decides how far an output may differ from its expected value, relative to the output's scale."""

from collections.abc import Mapping

import torch

from embserve.compiler.dense.precision import DenseDtype
from embserve.errors import ModelError

# Relative tolerances for another processor's rounding. Linear layers in bf16 are less exact.
_ACROSS_PROCESSORS = {"fp32": 2e-3, "bf16": 5e-2}
_LEAST_SCALE = {"fp32": 1e-3, "bf16": 1.0}
# A small difference of large values, such as `1 - p`, keeps the large values' rounding error. Zeros
# in an output suggest a ReLU, whose input is a sum of many terms and so has a larger error.
_LEAST_SHARE_OF_LARGEST, _LEAST_SHARE_BESIDE_ZEROS = 2e-3, 2e-2
_MASKED = -3.4e38
# Rounding may reorder items whose scores almost tie, and may move some out of a top k.
_MOST_CHANGED_CHOICES = 0.25


def is_masked(values: torch.Tensor) -> torch.Tensor:
    """Marks the scores that are -inf, or the lowest fp32 number, which JSON has in its place."""
    return values.double() <= _MASKED


def scales(expected: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    """Returns, for each expected value, the magnitude that its error is measured against.

    `usual` holds any number of values that the same output has taken.
    """
    size, usual = expected.double().abs(), usual.double()
    if not usual.any():
        return size.clamp(min=1)
    if (usual >= 0).all():
        # A probability is as exact as its logit, so its relative error grows with its logarithm.
        share = _LEAST_SHARE_OF_LARGEST if usual.all() else _LEAST_SHARE_BESIDE_ZEROS
        least = min(1.0, share * float(usual.max()))
        return (size * (-size.log()).clamp(min=1)).nan_to_num().clamp(min=least)
    # A sum that happens to lie near zero has the rounding error of the output's usual values.
    return size.clamp(min=min(1.0, float(usual[usual != 0].abs().median())))


def require_close(
    expected: Mapping[str, torch.Tensor],
    found: Mapping[str, torch.Tensor],
    about: str,
    dense_dtype: DenseDtype = "fp32",
) -> None:
    """Raises ModelError if an output's error is too large for its largest expected value."""
    for name, wanted in expected.items():
        if name not in found or found[name].numel() != wanted.numel():
            raise ModelError(f"{about}, output {name!r} is missing or has another shape")
        if not wanted.numel():
            continue
        if not found[name].is_floating_point():
            if not has_same_choices(found[name], wanted):
                changed = f"{_changed_choices(found[name], wanted)} of its {wanted.numel()} places"
                raise ModelError(f"{about}, output {name!r} has other values in {changed}")
            continue
        given, wanted = found[name].double().flatten(), wanted.double().flatten()
        masked = is_masked(given) & is_masked(wanted)
        given, wanted = given.masked_fill(masked, 0), wanted.masked_fill(masked, 0)
        error = float((given - wanted).abs().max())
        usual = wanted[~masked & ~is_masked(wanted)]
        scale = float(scales(usual, usual).max()) if len(usual) else 0.0
        if not error <= _ACROSS_PROCESSORS[dense_dtype] * max(scale, _LEAST_SCALE[dense_dtype]):
            raise ModelError(f"{about}, output {name!r} is off by {error:.3g}")


def has_same_choices(given: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Compares an output of whole numbers, such as the indices of a ranking, in any order."""
    return _changed_choices(given, wanted) <= max(1, _MOST_CHANGED_CHOICES * given.numel())


def _changed_choices(given: torch.Tensor, wanted: torch.Tensor) -> int:
    pairs = zip(given.double(), wanted.double().reshape(given.shape), strict=True)
    return sum(int(torch.isin(own, row, invert=True).sum()) for own, row in pairs)
