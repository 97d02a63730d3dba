"""Draws Zipf-distributed ids for a table of any size, in memory that doesn't grow with it."""

import numpy as np
from numpy.typing import NDArray

# This number is prime, so multiplying by it modulo a table's size permutes the table's ids.
_STRIDE = np.uint64(2_654_435_761)


def zipf(random: np.random.Generator, count: int, size: int, exponent: float) -> NDArray[np.int64]:
    """Returns `size` ids below `count`. The k-th most popular has a weight of k ** -exponent.

    Popular ids are scattered over the table, because adjacent rows would be too easy to cache.
    """
    ranks = np.empty(0, np.uint64)
    while len(ranks) < size:
        ranks = np.concatenate([ranks, _some_ranks(random, count, size + 16, exponent)])
    return ((ranks[:size] - np.uint64(1)) * _STRIDE % np.uint64(count)).astype(np.int64)


def _some_ranks(
    random: np.random.Generator, count: int, tries: int, exponent: float
) -> NDArray[np.uint64]:
    """Draws up to `tries` ranks by rejection sampling from a power law on [1, count + 1)."""
    power = (1 - exponent) or 1e-12  # The formulas divide by `power`, so it can't be 0.
    area = np.expm1(power * np.log1p(count))
    ranks = np.floor(np.exp(np.log1p(random.random(tries) * area) / power)).clip(1, count)
    # The acceptance probability: the target probability over the proposal's, scaled to 1 at rank 1.
    kept = np.expm1(power * np.log(2)) / (ranks * np.expm1(power * np.log1p(1 / ranks)))
    accepted: NDArray[np.uint64] = ranks[random.random(tries) < kept].astype(np.uint64)
    return accepted
