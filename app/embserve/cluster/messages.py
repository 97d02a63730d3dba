"""The heartbeat messages that a front end and a shard exchange through Ray.

The front end always sends the whole state that it wants, and the shard reports its whole state. A
lost message or a restarted shard therefore needs no special handling.
"""

from dataclasses import dataclass
from pathlib import Path

from embserve.cluster.plan import Slice
from embserve.model.manifest import Manifest
from embserve.storage import version_folder

# This header of a lookup request gives the number of the update that the lookup must see.
UPDATE_HEADER = "embserve-update"


@dataclass(frozen=True)
class Assignment:
    """One shard's part of one version."""

    version: Path
    fingerprint: version_folder.Fingerprint
    manifest: Manifest
    stage: str  # Which of a composition's models the slices belong to, or "".
    slices: list[Slice]
    checksums: list[int]  # One for each slice, computed by the front end.


@dataclass(frozen=True)
class Wanted:
    assignment: Assignment | None  # It is large, so it is left out once the shard has loaded it.
    prepared: int  # The shard should read the updates up to this number.
    applied: int  # The shard should write the updates up to this number into its tables.


@dataclass(frozen=True)
class Held:
    loaded: bool = False
    updates: tuple[int, ...] = ()  # The applied update, and then those that are read and waiting.
    problem: str = ""  # Why the shard's last attempt to load or update failed.
    reads: int = 0  # Grows while rows are read, to tell a slow disk from a hung one.


@dataclass(frozen=True)
class Report:
    host: str
    port: int
    pid: int
    parts: dict[str, Held]  # Uses the same keys as the front end's message.
    busy: bool  # Whether the shard is still loading or updating.
    free_bytes: int  # The memory that the node can still use before Ray kills a worker.
    open_contexts: int
