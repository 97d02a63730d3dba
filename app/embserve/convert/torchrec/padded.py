"""Computes FBGEMM's and torch's operations on bags from the padded matrices of one key."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from embserve.convert.export.symbolic_sizes import is_fixed


@dataclass(frozen=True)
class Padded:
    """Each row's ids, cut or padded with zeros to one length, and how many the row really has."""

    ids: Tensor
    lengths: Tensor

    @property
    def length(self) -> Any:
        return self.ids.shape[1]

    def places(self) -> Tensor:
        return torch.arange(self.length, device=self.ids.device)

    def is_padding(self) -> Tensor:
        return self.places() >= self.lengths.unsqueeze(1)

    def by_row(self, flat: Tensor) -> Tensor:
        return flat.reshape(*self.ids.shape, *flat.shape[1:])

    def filled(self, matrix: Tensor, padding: float) -> Tensor:
        mask = self.is_padding()
        for axis in range(2, matrix.dim()):
            mask = mask.unsqueeze(axis)
        return matrix.masked_fill(mask, padding)

    def pooled(self, ids: Tensor, table: Tensor, weights: Tensor | None, **options: Any) -> Tensor:
        """Takes the options of `embedding_bag`."""
        norms = {name: options[name] for name in ("max_norm", "norm_type")}
        vectors, skipped = functional.embedding(ids, table, **norms), self.is_padding()
        if options["padding_idx"] is not None:
            skipped = skipped | (ids == options["padding_idx"] % table.shape[0])
        skipped = skipped.unsqueeze(2)
        if options["mode"] == "max":
            return vectors.masked_fill(skipped, -torch.inf).amax(1).masked_fill(skipped.all(1), 0)
        weighted = vectors if weights is None else vectors * weights.unsqueeze(2)
        total = weighted.masked_fill(skipped, 0).sum(1)
        return total / (~skipped).sum(1).clamp(min=1) if options["mode"] == "mean" else total


def with_length(matrix: Tensor, length: Any, padding: float) -> Tensor:
    """Cuts or pads axis 1, without making export compare two free lengths."""
    held = matrix.shape[1]
    if str(held) == str(length):
        return matrix
    if not (is_fixed(held) and is_fixed(length) and held > length):
        matrix = functional.pad(matrix, [0, 0] * (matrix.dim() - 2) + [0, length], value=padding)
    return matrix[:, :length]
