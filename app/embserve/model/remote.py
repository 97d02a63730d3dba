"""The interface to tables that shards hold in other processes. `cluster/` implements it."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from embserve import _native
from embserve.model.manifest import Manifest


class RemoteTables(Protocol):
    """Some tables of one version. The shards keep them loaded for as long as this object lives."""

    names: frozenset[str]
    problem: str  # Why some rows are unavailable at the moment, or empty if all are available.

    @property
    def lookup(self) -> _native.RemoteLookup: ...

    def start_at(self, update: int) -> None:
        """Has the shards apply the log up to `update`, before any lookup. Raises if they can't."""

    def prepare(self, update: int) -> None:
        """Has the shards read the log up to `update` without applying it. Raises if they can't."""

    def switch(self, update: int) -> None:
        """Makes later lookups see a prepared update. Returns without waiting for the shards."""

    def settle(self) -> None:
        """Waits until every responding shard has applied the update last passed to `switch`."""


# Loads a version's large tables on shards, without updates. Returns None if no table is large.
Distribute = Callable[[Path, Manifest], RemoteTables | None]
