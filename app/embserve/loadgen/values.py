"""Draws one input's values from all that it accepts, and counts how many of them are distinct.

A few repeated values would keep their rows in the CPU's cache, and make the server look fast.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embserve.loadgen.bodies import NUMPY_TYPES
from embserve.loadgen.ids import zipf
from embserve.loadgen.results import Drawn, Source
from embserve.loadgen.scenario import Scenario
from embserve.loadgen.vocabularies import Domain, Listing, Sample, Vocabularies

# A hash leaves some rows unreached. This many values for each row reach all but 0.03% of them.
_VALUES_FOR_A_HASHED_ROW = 8
_FIRST_UNKNOWN_NUMBER = 1 << 52


@dataclass(frozen=True)
class Pool:
    """The values that an input may take, which are numbered from 0 to `size` - 1."""

    source: Source
    size: int
    # Takes distinct numbers, and returns a value for each. Without it, a number is its own value.
    values_of: Callable[[list[int]], Sequence[Any]] | None = None

    @staticmethod
    def listing(source: Source, values: Sequence[Any]) -> "Pool":
        return Pool(source, len(values), lambda numbers: [values[n] for n in numbers])

    @staticmethod
    def sampled(source: Source, sample: Sample) -> "Pool":
        """The sample is in random order, so any of its values can stand for any number.

        That draws from the whole vocabulary, and needs only as many entries as the test sends.
        """
        values = sample.values
        return Pool(
            source, sample.total, lambda own: [values[n % len(values)] for n in range(len(own))]
        )


def raw_pool(
    vocabularies: Vocabularies, listing: Listing, name: str, domain: Domain, draws: int, seed: int
) -> Pool | None:
    """Returns None for a kind of input that only a newer server has."""
    is_listed = domain.kind == "vocabulary"
    if is_listed and (sample := vocabularies.entries(listing, name, domain, draws, seed)):
        return Pool.sampled("vocabulary", sample)
    if domain.names_items and (sample := vocabularies.keys(draws, seed)):
        return Pool.sampled("catalog", sample)
    match domain.kind:
        case "vocabulary":
            return Pool("hidden", domain.count, _unknown_values)
        case "hash":
            return Pool("hash", domain.count)
        case "modulus":
            return Pool("modulus", domain.count)
        case "hex":
            return Pool("modulus", domain.count, lambda numbers: [f"{n:08x}" for n in numbers])
        case "buckets":
            bounds = np.array(domain.boundaries)
            ends = bounds[0] - abs(bounds[0]) - 1, bounds[-1] + abs(bounds[-1]) + 1
            middles = (bounds[:-1] + bounds[1:]) / 2
            return Pool.listing("buckets", np.array([ends[0], *middles, ends[1]]).tolist())
    return None


def _unknown_values(numbers: list[int]) -> list[int]:
    return [_FIRST_UNKNOWN_NUMBER + number for number in numbers]


class Values:
    """Holds `draws` values of one tensor. They are drawn at once, which is much faster."""

    def __init__(
        self,
        name: str,
        datatype: str,
        pool: Pool | None,
        draws: int,
        scenario: Scenario,
        random: np.random.Generator,
    ) -> None:
        self.name, self.pool, self.taken = name, pool, 0
        self._firsts = np.empty(0, np.int64)  # The position at which each value first appears.
        self._values: NDArray[Any]
        if pool:
            self._values = self._from_pool(pool, datatype, draws, scenario, random)
        elif datatype == "BOOL":
            self._values = random.random(draws) < 0.5
        else:
            self._values = random.random(draws).round(6)

    def take(self, size: int) -> list[Any]:
        self.taken += size
        taken: list[Any] = self._values[self.taken - size : self.taken].tolist()
        return taken

    def drawn(self, taken: int) -> Drawn:
        """Describes the first `taken` values. The input must have a pool."""
        assert self.pool
        return Drawn(self.pool.source, int((self._firsts < taken).sum()), self.pool.size)

    def _from_pool(
        self, pool: Pool, datatype: str, draws: int, scenario: Scenario, random: np.random.Generator
    ) -> NDArray[Any]:
        size = max(1, pool.size) * (_VALUES_FOR_A_HASHED_ROW if pool.source == "hash" else 1)
        size = min(size, int(np.iinfo(NUMPY_TYPES[datatype] if "INT" in datatype else "i8").max))
        if scenario.ids == "zipf":
            numbers = zipf(random, size, draws, scenario.zipf_exponent)
        else:
            numbers = random.integers(size, size=draws)
        distinct, self._firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
        if not pool.values_of and datatype != "BYTES":
            return numbers
        values = pool.values_of(distinct.tolist()) if pool.values_of else distinct.tolist()
        if datatype == "BYTES":
            values = list(map(str, values))
        elif "INT" in datatype:
            values = list(map(_whole, values))
        if len(set(values)) < len(values):  # The sample ran out, and some of its values repeat.
            by_first = sorted(zip(self._firsts.tolist(), values, strict=True), reverse=True)
            self._firsts = np.array(list({value: at for at, value in by_first}.values()))
        return np.array(values, object)[places]


def _whole(value: Any) -> Any:
    """Keeps a catalog's key as it is if it is no number, so that the server can explain that."""
    try:
        return int(value)
    except ValueError:
        return value
