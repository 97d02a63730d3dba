"""What a front end and a shard tell each other through Ray.

The front end always says all that it wants, and the shard all that it has. So a lost message needs
no care, and a shard that has just been restarted is no special case.
"""

from dataclasses import dataclass
from pathlib import Path

from embserve.cluster.plan import Slice
from embserve.model.manifest import Manifest
from embserve.storage import version_folder

# Of a lookup: the update whose rows it must see.
UPDATE_HEADER = "embserve-update"


@dataclass(frozen=True)
class Assignment:
    """One shard's part of one version."""

    version: Path
    fingerprint: version_folder.Fingerprint
    manifest: Manifest
    slices: list[Slice]
    checksums: list[int]  # Of each slice, as the front end read it.


@dataclass(frozen=True)
class Wanted:
    assignment: Assignment | None  # Left out, for its size, while the shard says it is loaded.
    prepared: int  # The updates up to this one are to be read,
    applied: int  # and those up to this one written into the tables.


@dataclass(frozen=True)
class Held:
    loaded: bool = False
    prepared: int = 0
    applied: int = 0
    problem: str = ""  # Why its last try to catch up failed.
    reads: int = 0  # It grows for as long as a load makes progress.


@dataclass(frozen=True)
class Report:
    host: str
    port: int
    pid: int
    parts: dict[str, Held]  # By the key that they were wanted under.
    busy: bool  # Whether it is still catching up.
    free_bytes: int  # What its node can still take before Ray kills a worker.
    open_contexts: int
