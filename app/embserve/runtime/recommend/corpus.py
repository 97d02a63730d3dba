"""A catalog together with all that one version derives from it: vectors, an index, and checks."""

import time
from dataclasses import dataclass

from embserve import _native
from embserve.catalog.files import Catalog
from embserve.retrieval.indexing import Recall
from embserve.retrieval.searcher import ItemNumbers, Searcher
from embserve.runtime.recommend.sources import Source

_LEAST_CHANGES_TO_REBUILD = 10_000
_LEAST_SECONDS_TO_REBUILD = 60
_MOST_STRAYS = 0.1  # As a share of the items. Every search reads them all.


@dataclass(frozen=True)
class Retrieval:
    source: Source
    searcher: Searcher
    recall: Recall | None  # Set if the index is partitioned.


class Corpus:
    """Change it only while no request is being decoded or run."""

    def __init__(self, catalog: Catalog, retrieval: Retrieval | None, threads: int) -> None:
        self.catalog, self.retrieval, self._threads = catalog, retrieval, threads
        searcher = retrieval and retrieval.searcher
        self.index = searcher if isinstance(searcher, _native.Index) else None
        vectors = retrieval.source.vectors if retrieval else None
        self.native = _native.Corpus(catalog.native, vectors, self.index)
        if retrieval:
            self.native.note_vectors(catalog.native.live())
        self.count = catalog.native.count  # Any thread may read this copy.
        self._strays = 0  # `is_worn` reads this copy, since the index may be changing.
        self.is_torn = False  # Set if it has followed only a part of a row update.
        self._changes, self._size, self._built_at = 0, self.count, time.monotonic()

    @property
    def is_worn(self) -> bool:
        """Whether it is torn, removed items waste much memory, or the partitions fit badly."""
        if time.monotonic() - self._built_at < _LEAST_SECONDS_TO_REBUILD:
            return False
        is_changed = self._changes > max(self._size, _LEAST_CHANGES_TO_REBUILD)
        return self.is_torn or is_changed or self._strays > self.count * _MOST_STRAYS

    def put_off_rebuilding(self) -> None:
        self._built_at = time.monotonic()

    def note_items(self, changed: ItemNumbers, removed: ItemNumbers) -> None:
        self.count = self.catalog.native.count
        self._changes += len(changed) + len(removed)
        if self.retrieval:
            self.retrieval.searcher.erase(removed)

    def note_vectors(self, items: ItemNumbers) -> None:
        assert self.retrieval
        self.retrieval.searcher.put(items, self._threads)
        self.native.note_vectors(items)
        self._strays = self.index.strays if self.index else 0
        self._changes += len(items) if self.retrieval.recall else 0
