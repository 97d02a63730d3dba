"""Constant tensors, and the tensors that the compiler derives from them."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Weights:
    """A recipe for a constant tensor. Equal keys mean equal tensors, so all of a model's programs
    share one packed copy, and a program whose weights are already packed never computes them."""

    key: Hashable
    compute: Callable[[], torch.Tensor] = field(compare=False)

    @staticmethod
    def number(value: float, dtype: torch.dtype) -> "Weights":
        return Weights((repr(value), dtype), lambda: torch.tensor(value, dtype=dtype))

    @property
    def name(self) -> str:
        """The graph's constant that the tensor comes from. A derived key starts with its source."""
        key = self.key
        while isinstance(key, tuple):
            key = key[0]
        return str(key)

    def derive(self, method: str, *arguments: Hashable) -> "Weights":
        """Returns the result of one of `torch.Tensor`'s methods."""
        key = self.key, method, arguments
        return Weights(key, lambda: getattr(self.compute(), method)(*arguments))

    def columns(self, spans: Iterable[tuple[int, int]]) -> "Weights":
        """Joins ranges of a matrix's columns, each given by its start and its length."""
        ranges: list[tuple[int, int]] = []
        for first, size in spans:
            # Merging neighbours gives one key to the same columns, however they were divided.
            start = ranges.pop()[0] if ranges and ranges[-1][1] == first else first
            ranges.append((start, first + size))

        def compute() -> torch.Tensor:
            matrix = self.compute()
            return torch.cat([matrix[:, start:end] for start, end in ranges], dim=1)

        return Weights((self.key, "columns", tuple(ranges)), compute)
