"""Decides the length to which each key's bags are padded, from what the model does with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from embserve.errors import ModelError

PAD_FIRST = (
    "read the bags with `to_padded_dense` or `torch.ops.fbgemm.jagged_to_padded_dense`, and mask "
    "the padding with `lengths()`"
)
# Requests can share a batch only if they are padded alike, which is worth this many lookups a row.
_LONGEST_FIXED_BOUND = 64


class Form(NamedTuple):
    length: int  # If it is free, this is only its value during the export.
    is_free: bool = False
    ids_per_row: tuple[int, int] | None = None
    as_long_as: str | None = None  # Another key, whose bags must have the same lengths.


@dataclass
class Needs:
    """What a run of the model has asked of each key."""

    padded: dict[str, int] = field(default_factory=dict)  # The longest length that it asked for.
    whole: set[str] = field(default_factory=set)  # The keys of which it pools every padded id.
    bounds: dict[str, int] = field(default_factory=dict)  # The most ids that have position weights.
    # The keys whose flat values reach an output, each with the user's line that reshapes them.
    unpadded: dict[str, str] = field(default_factory=dict)
    # The keys whose flat values it combines, and which therefore have equally long bags.
    groups: dict[str, frozenset[str]] = field(default_factory=dict)
    has_free_length: bool = False  # It pads to a length that depends on the request.
    maps: dict[str, str] = field(default_factory=dict)  # The path of each key's managed map.

    def group_of(self, key: str) -> frozenset[str]:
        return self.groups.get(key, frozenset([key]))

    def link(self, keys: frozenset[str]) -> None:
        joined = keys.union(*map(self.group_of, keys))
        self.groups |= dict.fromkeys(joined, joined)

    def forms(self, lengths: Mapping[str, torch.Tensor]) -> dict[str, Form]:
        """Takes the lengths of the example's bags."""
        return {key: self._form(key, own) for key, own in lengths.items()}

    def _form(self, key: str, lengths: torch.Tensor) -> Form:
        group, longest = self.group_of(key), int(lengths.max())
        if unpadded := sorted(group & self.unpadded.keys()):
            if int(lengths.min()) < max(longest, 1):
                raise ModelError(
                    f"the model computes on the flat values of {unpadded[0]!r}, whose bags differ "
                    f"in length: {PAD_FIRST}{self.unpadded[unpadded[0]]}"
                )
            return Form(longest, ids_per_row=(longest, longest))
        bound = min((self.bounds[own] for own in group & self.bounds.keys()), default=None)
        padded = max((self.padded[own] for own in group & self.padded.keys()), default=0)
        ids_per_row = None if bound is None else (0, bound)
        like = None if key == min(group) else min(group)
        is_whole = bool(group & self.whole)
        is_unbounded = bound is None or bound > _LONGEST_FIXED_BOUND
        if (padded and self.has_free_length) or (is_whole and is_unbounded):
            return Form(max(longest, 2), True, ids_per_row, like)  # Export fixes a length of 1.
        return Form(max(padded, (is_whole and bound) or 1), False, ids_per_row, like)
