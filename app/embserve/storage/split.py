"""The file beside a model's pin that divides its traffic among versions."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from embserve.errors import ModelError, describe_invalid
from embserve.storage import atomic_files

FILE = "split"


@dataclass(frozen=True)
class Split:
    shares: Mapping[int, float]  # Each version's percentage.
    by: str | None  # The input whose value picks the version. Without one, each request is drawn.
    # Names the experiment. It is stored, so that a copy of the folder under another name agrees.
    salt: str

    def __post_init__(self) -> None:
        if len(self.shares) < 2:
            raise ValueError("a split needs two or more versions; to serve just one, pin it")
        if not all(0 <= share <= 100 for share in self.shares.values()):
            raise ValueError("each share must be a percentage from 0 to 100")
        if not math.isclose(total := sum(self.shares.values()), 100, abs_tol=1e-6):
            raise ValueError(f"the shares must sum to 100, not {total:.10g}")

    @classmethod
    def new(cls, model: str, shares: Mapping[int, float], by: str | None) -> Self:
        """The salt leaves out the shares, so that a user's arm survives a change of those."""
        ordered = dict(sorted(shares.items()))
        return cls(ordered, by, " ".join([model, *map(str, ordered)]))

    def salt_of(self, version: int) -> str:
        return f"{self.salt}: {version}"

    def __str__(self) -> str:
        shares = " ".join(f"{version}={share:.10g}" for version, share in self.shares.items())
        return f"{shares} by {self.by}" if self.by else shares


_SPLITS = TypeAdapter(Split)


def read_split(model: Path) -> Split | None:
    path = atomic_files.confine(model / FILE, model)
    try:
        return _SPLITS.validate_json(path.read_text(encoding="utf-8-sig", errors="replace"))
    except (FileNotFoundError, IsADirectoryError):  # A folder of that name is another model.
        return None
    except ValidationError as error:
        problem = describe_invalid(error.errors())
        raise ModelError(f"{path} is invalid ({problem}): run `embserve split` again") from error


def write_split(model: Path, split: Split | None) -> None:
    """Replaces the model's split atomically, or removes it."""
    if split:
        stored = {"shares": split.shares, "by": split.by, "salt": split.salt}
        atomic_files.put(model / FILE, json.dumps(stored) + "\n")
    elif not (model / FILE).is_dir():
        atomic_files.put(model / FILE, None)
