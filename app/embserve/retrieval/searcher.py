"""What every way of searching has in common: the native index, a GPU's matrix, and the shards."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from embserve import _native

# The numbers that a catalog in memory gives its items, each at most once.
ItemNumbers = NDArray[np.int32]


class Searcher(Protocol):
    """Any number of threads may search at once, but none while the items change."""

    def search(self, searches: Sequence[_native.Search], threads: int, /) -> None: ...

    def put(self, items: ItemNumbers, threads: int, /) -> None:
        """Call it after these items have entered, or their vectors have changed."""

    def erase(self, items: ItemNumbers, /) -> None: ...


def read_vectors(
    vectors: _native.ItemVectors, items: ItemNumbers, cosine: bool
) -> NDArray[np.float32]:
    """Returns each item's vector as it is searched, and then its bias. Other items get NaN."""
    rows = vectors.read(items).reshape(len(items), vectors.dim + 1)
    if cosine:
        rows[:, :-1] = unit(rows[:, :-1])
    return rows


def unit(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Scales the last axis to length 1. A zero vector stays zero."""
    lengths = np.linalg.norm(vectors.astype(np.float64), axis=-1, keepdims=True)
    scaled: NDArray[np.float32] = (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)
    return scaled
