"""Follows which of a module's own tensors each value of a run is computed from."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from embserve.model.graph import find_all

_TO_PYTHON = frozenset(
    [
        "item",
        "tolist",
        "numpy",
        "__array__",
        "__bool__",
        "__float__",
        "__index__",
        "__int__",
        "allclose",
        "equal",
    ]
)


class Provenance:
    """A source is a tensor that the run has read, but hasn't made. Sets hold sources by `id`."""

    def __init__(self) -> None:
        self.sources: dict[int, torch.Tensor] = {}
        self.behind_numbers: set[frozenset[int]] = set()  # Of each value that Python has read.
        self._behind: Any = WeakIdKeyDictionary()

    def note(self, name: str, arguments: Any, result: Any) -> None:
        read = find_all(torch.Tensor, arguments)
        for source in (own for own in read if own not in self._behind):
            self.sources[id(source)], self._behind[source] = source, frozenset([id(source)])
        behind: frozenset[int] = frozenset().union(*(self._behind[own] for own in read))
        self._behind.update((own, behind) for own in find_all(torch.Tensor, result))
        if name in _TO_PYTHON:
            self.behind_numbers.add(behind)

    def behind(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        """Goes by memory, since export holds other objects for the same tensors."""
        wanted = set(map(_storage_of, tensors))
        return {i for own, ids in self._behind.items() if _storage_of(own) in wanted for i in ids}


def _storage_of(tensor: torch.Tensor) -> int:
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain and tensor.numel() else id(tensor)
