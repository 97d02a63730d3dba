"""The exact search on a GPU: one matrix product for all waiting searches, and a top K."""

from collections.abc import Sequence

import numpy as np
import torch

from embserve import _native
from embserve.compiler.interpreter import Kernel
from embserve.retrieval.searcher import ItemNumbers, read_vectors, unit

_ITEMS_COPIED_AT_ONCE = 1 << 16


class DeviceSearcher:
    """Implements `Searcher`, with an fp32 copy of the vectors on the device."""

    def __init__(self, vectors: _native.ItemVectors, cosine: bool, device: torch.device) -> None:
        self._vectors, self._cosine = vectors, cosine
        self._matrix = torch.zeros(
            0, vectors.dim + 1, device=device
        )  # The bias is the last column.
        self._kernel = Kernel("search_exact", str(device), "", "", "fp32", "fp32", "fp32")

    def put(self, items: ItemNumbers, threads: int) -> None:
        matrix, size = self._matrix, int(items.max(initial=-1)) + 1
        if size > len(matrix):
            more = max(size - len(matrix), len(matrix) // 8)
            self._matrix = matrix = torch.cat([matrix, matrix.new_zeros(more, matrix.shape[1])])
        for start in range(0, len(items), _ITEMS_COPIED_AT_ONCE):
            own = items[start : start + _ITEMS_COPIED_AT_ONCE]
            rows = torch.from_numpy(read_vectors(self._vectors, own, self._cosine)).nan_to_num()
            matrix[torch.from_numpy(own).long().to(matrix.device)] = rows.to(matrix.device)
        if matrix.is_cuda:  # A worker's stream doesn't wait for this one.
            torch.cuda.current_stream(matrix.device).synchronize()

    def erase(self, items: ItemNumbers) -> None:
        """Does nothing, because no search allows a removed item."""

    def search(self, searches: Sequence[_native.Search], threads: int) -> None:
        matrix = self._matrix
        queries = np.stack([search.query for search in searches])
        queries = np.pad(
            unit(queries) if self._cosine else queries, [(0, 0), (0, 1)], constant_values=1
        )
        products = torch.from_numpy(queries).to(matrix.device) @ matrix.T
        for search, all_scores in zip(searches, products, strict=True):
            items = torch.from_numpy(search.allowed_items()).to(matrix.device)
            scores = all_scores[items]
            if len(items) > search.count:
                # `topk` breaks ties as it likes, so it only finds the score to reach.
                reaches = scores >= scores.topk(search.count, sorted=False).values.min()
                items, scores = items[reaches], scores[reaches]
            order = scores.argsort(descending=True, stable=True)[: search.count]
            search.answer(
                items[order].cpu().numpy(), scores[order].cpu().numpy(), len(matrix), self._kernel
            )
