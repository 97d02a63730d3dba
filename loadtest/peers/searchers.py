"""Faiss and ScaNN, each in its fastest setting that reaches a recall. They search on one thread."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import faiss
import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float32]
Items = NDArray[np.int64]


@dataclass(frozen=True)
class Searcher:
    setting: str
    search: Callable[[Matrix], Sequence[int]]  # Takes one query, of the shape [1, width].

    def recall(self, queries: Matrix, truth: Items) -> float:
        pairs = zip(queries[:, None], truth, strict=True)
        return float(np.mean([np.isin(best, self.search(query)).mean() for query, best in pairs]))

    def microseconds(self, queries: Matrix) -> float:
        search, rows = self.search, list(queries[:, None])
        started = time.perf_counter()
        for query in rows:
            search(query)
        return (time.perf_counter() - started) * 1e6 / len(rows)


# The most probes that an index takes, and a function that makes its searcher for some probes.
Family = tuple[int, Callable[[int], Searcher]]


def true_best(vectors: Matrix, queries: Matrix, allowed: NDArray[np.bool_], count: int) -> Items:
    items = np.flatnonzero(allowed)
    return items[faiss.knn(queries, vectors[items], count, faiss.METRIC_INNER_PRODUCT)[1]]


def faiss_index(vectors: Matrix, lists: int = 0) -> faiss.Index:
    name = f"IVF{lists},Flat" if lists else "Flat"
    index = faiss.index_factory(vectors.shape[1], name, faiss.METRIC_INNER_PRODUCT)
    index.train(vectors[:: max(1, len(vectors) // (64 * lists or 1))])
    index.add(vectors)
    return index


def with_faiss(
    index: faiss.Index, allowed: NDArray[np.bool_], count: int, probes: int = 0
) -> Searcher:
    """The filter is a ready bitmap, and the results go into arrays that already exist."""
    bitmap = np.packbits(allowed, bitorder="little")
    options = {} if allowed.all() else {"sel": faiss.IDSelectorBitmap(bitmap)}
    given = (
        faiss.SearchParametersIVF(nprobe=probes, **options)
        if probes
        else faiss.SearchParameters(**options)
    )
    scores, items = np.empty((1, count), np.float32), np.empty((1, count), np.int64)

    def search(query: Matrix, keep_alive: object = (bitmap, options)) -> Items:
        index.search(query, count, params=given, D=scores, I=items)
        return items[0]

    return Searcher(f"{probes} of {index.nlist:,} lists" if probes else "flat", search)


def ivf_families(
    indexes: Iterable[faiss.Index], allowed: NDArray[np.bool_], count: int
) -> list[Family]:
    return [(own.nlist, partial(with_faiss, own, allowed, count)) for own in indexes]


def scann_families(vectors: Matrix, leaves: Iterable[int], count: int) -> list[Family]:
    import scann

    families = []

    def searcher(built: object, setting: str, rescored: int, probes: int) -> Searcher:
        search = built.searcher.search
        return Searcher(
            f"{probes} of {setting}, {rescored} rescored",
            lambda query: search(query[0], count, rescored, probes)[0],
        )

    for size in leaves:
        for threshold in float("nan"), 0.2:
            builder = scann.scann_ops_pybind.builder(vectors, count, "dot_product")
            builder.tree(size, size // 16, training_sample_size=64 * size, quantize_centroids=True)
            built = builder.score_ah(2, threshold).reorder(2 * count).build()
            setting = f"{size:,} leaves{', anisotropic' * (threshold > 0)}"
            for rescored in (count * share // 4 for share in (5, 6, 8, 12, 20)):
                families.append((size // 4, partial(searcher, built, setting, rescored)))
    return families


def fastest(families: Iterable[Family], queries: Matrix, truth: Items, recall: float) -> Searcher:
    reaching = []
    for most, make in families:

        def reaches(probes: int, make: Callable[[int], Searcher] = make) -> bool:
            return make(probes).recall(queries, truth) >= recall

        high = next(
            (n for n in (2**power for power in range(3, 14)) if n >= most or reaches(n)), most
        )
        if reaches(high := min(high, most)):
            reaching.append(make(1 + bisect_left(range(1, high), True, key=reaches)))
    return min(reaching, key=lambda own: min(own.microseconds(queries) for _ in range(3)))
