"""What the user asks `embserve score` to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Task:
    model: Path
    file: Path
    out: Path
    keep: Sequence[str] = ()
    recommend: int | None = None
    skip_errors: bool = False
    logged_as: str | None = None  # The model's name in a prediction log.
    lists: Mapping[str, str] = field(default_factory=dict)  # Maps a column to its separator.
    delimiter: str | None = None
    encoding: str | None = None
