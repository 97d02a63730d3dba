"""Constant tensors, and the tensors that the compiler derives from them."""

from collections.abc import Callable, Hashable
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

    def derive(self, method: str, *arguments: Hashable) -> "Weights":
        """Returns the result of one of `torch.Tensor`'s methods."""
        key = self.key, method, arguments
        return Weights(key, lambda: getattr(self.compute(), method)(*arguments))
