"""What a model needs of tables that other processes hold."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from embserve import _native
from embserve.model.manifest import Manifest


class RemoteTables(Protocol):
    """Some tables of one version. They are held for as long as this object lives."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def lookup(self) -> _native.RemoteLookup: ...

    @property
    def problem(self) -> str:
        """Why some of their rows can't be had just now."""

    def prepare(self, update: int) -> None:
        """Has the holders read the version's log up to there, or raises. No answer changes."""

    def switch(self, update: int) -> None:
        """Makes later lookups see a prepared update. It doesn't wait."""

    def settle(self) -> None:
        """Returns once every holder that answers has applied the last update switched to."""


# Has a version's large tables loaded elsewhere, without their updates. None if it has none.
Distribute = Callable[[Path, Manifest], RemoteTables | None]
