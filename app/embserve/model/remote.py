"""The interface to tables that shards hold in other processes. `cluster/` implements it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2s
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from embserve import _native
from embserve.model.manifest import Manifest


@dataclass(frozen=True, eq=False)
class RowIndex:
    """How the shards are to score a table's rows. They keep an index for the latest one."""

    cosine: bool
    biases: NDArray[np.float32]  # The rows past its end have none.

    @cached_property
    def token(self) -> str:
        return f"{self.cosine}-{blake2s(self.biases.data).hexdigest()}"


@dataclass(frozen=True)
class RowQuery:
    vector: NDArray[np.float32]
    allowed: NDArray[np.uint64]  # One bit for each row.
    count: int


class RemoteTables(Protocol):
    """Some tables of one version. The shards keep them loaded for as long as this object lives."""

    names: frozenset[str]
    problem: str  # Why some rows are unavailable at the moment, or empty if all are available.

    @property
    def lookup(self) -> _native.RemoteLookup: ...

    def search(
        self, table: str, index: RowIndex, queries: Sequence[RowQuery]
    ) -> list[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        """Has each shard search its rows. Returns each query's best rows and their scores, the best
        first. Raises RequestError if a shard doesn't answer."""

    def start_at(self, update: int) -> None:
        """Has the shards apply the log up to `update`, before any lookup. Raises if they can't."""

    def prepare(self, update: int) -> None:
        """Has the shards read the log up to `update` without applying it. Raises if they can't."""

    def switch(self, update: int) -> None:
        """Makes later lookups see a prepared update. Returns without waiting for the shards."""

    def settle(self) -> None:
        """Waits until every responding shard has applied the update last passed to `switch`."""


# Loads the large tables of one stage of a version on shards, without updates. It returns None if
# no table is large.
Distribute = Callable[[Path, Manifest, str], RemoteTables | None]
