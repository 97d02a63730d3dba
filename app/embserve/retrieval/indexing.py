"""Builds the native index: chooses its partitions, and measures how far a search must look."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
from numpy.typing import NDArray

from embserve import _native
from embserve.errors import ModelError, missing_extra
from embserve.retrieval.searcher import ItemNumbers, read_vectors

Queries = NDArray[np.float32]

_log = logging.getLogger("embserve.retrieval")
# Below this, an exact search takes a few hundred microseconds at the usual widths.
LEAST_PARTITIONED = 200_000
_ITEMS_IN_A_PARTITION, _MOST_PARTITIONS = 128, 8192
_SAMPLES_FOR_A_PARTITION, _ROUNDS_OF_K_MEANS = 24, 8
# A search finds somewhat more, since it judges by a lower bound on its last result.
_RECALL_SOUGHT = 0.95
_DEPTHS = 10, 100, 1000, 10_000
_QUERIES = 256
_DEPTH_REPORTED = 100


@dataclass(frozen=True)
class Recall:
    """What a partitioned index found of the exact best `depth`, for queries that didn't tune it."""

    depth: int
    found: float
    searched: float  # The share of the items that a search read.


def build_index(
    vectors: _native.ItemVectors,
    items: ItemNumbers,
    cosine: bool,
    kind: str,
    make_queries: Callable[[int], Queries],
    threads: int,
) -> tuple[_native.Index, Recall | None]:
    """`make_queries(n)` returns about n queries of the kind that requests will bring."""
    held, random = vectors.having(items), np.random.default_rng(0)

    def sample(count: int) -> NDArray[np.float32]:
        chosen = random.choice(held, min(count, len(held)), replace=False)
        rows = read_vectors(vectors, np.sort(chosen), cosine)
        return _searchable(rows)

    count = _partitions_for(len(held), kind)
    training = sample(count * _SAMPLES_FOR_A_PARTITION if count > 1 else 1024)
    if count == 1 or len(training) < count:
        # Codes hold offsets from the center. A median keeps one wild vector from widening them all.
        center = np.median(training, axis=0) if len(training) else np.zeros(vectors.dim + 1)
        return _native.Index(vectors, cosine, center.astype(np.float32), held, threads), None
    index = _native.Index(vectors, cosine, _k_means(training, count, threads), held, threads)

    like_items = np.ascontiguousarray(random.permutation(sample(2 * _QUERIES))[:, :-1])
    made = np.unique(make_queries(2 * _QUERIES), axis=0)
    made = random.permutation(_searchable(made))
    kinds = [like_items, made] if len(made) >= _QUERIES // 4 else [like_items]
    depths = [depth for depth in _DEPTHS if depth < index.size]
    # Made-up contexts may be easier than real ones, and `similar_to` asks with items' vectors.
    gaps = np.max([_gaps(index, queries[::2], depths) for queries in kinds], axis=0)
    index.set_gaps(dict(zip(depths, gaps.tolist(), strict=True)))
    return index, _recall(index, kinds[-1][1::2], threads)


def _searchable(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Drops the rows with a NaN, or so large that an offset from a center couldn't be searched."""
    return rows.compress(np.abs(rows).max(axis=1, initial=0) < _native.LARGEST_ELEMENT / 2, axis=0)


def _partitions_for(items: int, kind: str) -> int:
    if kind == "exact" or (kind == "auto" and items < LEAST_PARTITIONED):
        return 1
    if not find_spec("faiss"):
        problem = missing_extra("a partitioned index", "catalog")
        if kind == "partitioned":
            raise ModelError(problem)
        _log.warning(f"every search is exact, because {problem}")
        return 1
    # A large catalog gets larger partitions, since each search also scores every center.
    return max(1, min(items // _ITEMS_IN_A_PARTITION, int(4 * items**0.5), _MOST_PARTITIONS))


def _k_means(points: NDArray[np.float32], count: int, threads: int) -> NDArray[np.float32]:
    import faiss

    faiss.omp_set_num_threads(threads)
    means = faiss.Kmeans(
        points.shape[1], count, niter=_ROUNDS_OF_K_MEANS, min_points_per_centroid=1
    )
    mean = points.mean(axis=0)  # Distances in fp32 lose their digits far from the origin.
    means.train(points - mean)
    centers: NDArray[np.float32] = means.centroids + mean
    return centers


def _gaps(index: _native.Index, queries: Queries, depths: list[int]) -> list[float]:
    """For each depth: how far below the last best item the centers of enough of them score."""
    best, centers = np.stack([index.best_and_centers(own, depths[-1]) for own in queries], axis=1)
    return [float(np.quantile(best[:, [n - 1]] - centers[:, :n], _RECALL_SOUGHT)) for n in depths]


def _recall(index: _native.Index, queries: Queries, threads: int) -> Recall:
    everything, found, searched = index.held(), [], []
    for query in queries:
        near, exact = (
            _native.Search(query, everything, _DEPTH_REPORTED, own) for own in (False, True)
        )
        index.search([near, exact], threads)
        # Scores are compared, and not items, since any item of a tie is as good as another.
        wanted = exact.found()[1]
        found.append(np.sum(near.found()[1] >= wanted[-1]) / len(wanted))
        searched.append(near.searched / index.size)
    return Recall(_DEPTH_REPORTED, float(np.mean(found)), float(np.mean(searched)))
