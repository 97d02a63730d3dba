"""The exact search of a table on shards. They find rows, which this turns into items."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from embserve import _native
from embserve.compiler.interpreter import Kernel
from embserve.model.remote import RemoteTables, RowIndex, RowQuery
from embserve.retrieval.searcher import ItemNumbers
from embserve.runtime.recommend.sources import TableSource

_KERNEL = Kernel("search_exact", "shards", "", "", "int8", "int32", "fp32")


class ShardSearcher:
    """Implements `Searcher`. The shards follow the row updates themselves."""

    def __init__(self, remote: RemoteTables, source: TableSource, cosine: bool) -> None:
        self._remote, self._source = remote, source
        self._index = RowIndex(cosine, source.table.biases)
        remote.search(source.table.name, self._index, [])  # This has them build their indexes.

    def put(self, items: ItemNumbers, threads: int) -> None:
        if self._source.table.biases is not self._index.biases:
            self._index = RowIndex(self._index.cosine, self._source.table.biases)

    def erase(self, items: ItemNumbers) -> None:
        """Does nothing, because no search allows a removed item."""

    def search(self, searches: Sequence[_native.Search], threads: int) -> None:
        allowed = {search: self._source.vectors.rows_allowed(search) for search in searches}
        # A shard breaks ties by row, and not by item, so it must return every row of the last tie.
        counts = {search: search.count + 1 for search in searches}
        while counts:
            queries = [RowQuery(own.query, allowed[own], count) for own, count in counts.items()]
            results = self._remote.search(self._source.table.name, self._index, queries)
            for search, (rows, scores) in zip(list(counts), results, strict=True):
                if len(rows) == counts[search] and scores[-1] == scores[search.count - 1]:
                    counts[search] *= 4
                else:
                    self._answer(search, rows, scores)
                    del counts[search]

    def _answer(
        self, search: _native.Search, rows: NDArray[np.int64], scores: NDArray[np.float32]
    ) -> None:
        items = self._source.vectors.items_at(rows)
        items = items[search.allows(items).view(np.bool_)]
        by_row = np.argsort(rows)
        own = scores[by_row[np.searchsorted(rows[by_row], self._source.vectors.rows_of(items))]]
        best = np.argsort(-own, kind="stable")[: search.count]
        search.answer(items[best], own[best], self._source.table.count, _KERNEL)
