"""Random ids for a table of any size, in memory that doesn't grow with it."""

import numpy as np
from numpy.typing import NDArray

# A prime, so multiplying by it permutes a table's ids.
_STRIDE = np.uint64(2_654_435_761)


def zipf(random: np.random.Generator, count: int, size: int, exponent: float) -> NDArray[np.int64]:
    """The k-th most popular of `count` ids has a chance in proportion to k ** -exponent.

    Popular ids are scattered over the table, since as neighbours they would flatter the cache.
    """
    ranks = np.empty(0, np.uint64)
    while len(ranks) < size:
        ranks = np.concatenate([ranks, _some_ranks(random, count, size + 16, exponent)])
    return ((ranks[:size] - np.uint64(1)) * _STRIDE % np.uint64(count)).astype(np.int64)


def _some_ranks(
    random: np.random.Generator, count: int, tries: int, exponent: float
) -> NDArray[np.uint64]:
    """Rejection sampling, from the continuous power law on [1, count + 1) rounded down."""
    power = (1 - exponent) or 1e-12  # The formulas have a limit at 0, but no value.
    area = np.expm1(power * np.log1p(count))
    ranks = np.floor(np.exp(np.log1p(random.random(tries) * area) / power)).clip(1, count)
    # The wanted chance over the proposed one, as a fraction of what that is at rank 1.
    kept = np.expm1(power * np.log(2)) / (ranks * np.expm1(power * np.log1p(1 / ranks)))
    accepted: NDArray[np.uint64] = ranks[random.random(tries) < kept].astype(np.uint64)
    return accepted
