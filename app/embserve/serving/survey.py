"""What the repository's folders say, which is all that decides what is served."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from embserve.errors import ModelError, first_line
from embserve.model import folder
from embserve.model.manifest import Manifest

# Given an older version's manifest and a newer one's, what would break the older one's callers.
Breaks = Callable[[Manifest, Manifest], str | None]


def find_models(repository: Path) -> dict[str, Path]:
    """Each model's folder, by name. A folder with no numbered version is not a model.

    A caller's name for a model is only ever looked up here, and never made into a path.
    """
    if not repository.is_dir():
        raise ModelError(f"{repository} is not a folder")
    own_versions = [repository / str(number) for number in folder.versions(repository)]
    if any((version / folder.MANIFEST).exists() for version in own_versions):
        return {as_utf8(repository.resolve().name): repository}
    found = {}
    for path in sorted(repository.iterdir()):
        try:
            if not path.name.startswith(".") and folder.versions(path):
                found[as_utf8(path.name)] = path
        except PermissionError:
            if path.name != "lost+found":  # Any other may be a model, and is refused by name.
                found[as_utf8(path.name)] = path
    return found


def as_utf8(text: str) -> str:
    """A folder's name needn't be."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class Survey:
    """One model's folder at one moment. While two are equal, there is nothing to do."""

    path: Path
    stamps: Mapping[int, folder.Stamp] = field(default_factory=dict)  # In rising order.
    accepted: frozenset[int] = frozenset()
    pinned: int | None = None
    unloaded: bool = False
    problem: str = ""

    @staticmethod
    def of(path: Path) -> "Survey":
        if os.path.lexists(path / folder.UNLOADED):
            return Survey(path, unloaded=True)
        try:
            known = folder.require_versions(path)
            return Survey(
                path,
                {number: folder.stamp(path / str(number)) for number in known},
                frozenset(n for n in known if os.path.lexists(path / str(n) / folder.ACCEPTED)),
                folder.pinned_version(path, known),
            )
        except (ModelError, OSError) as error:
            return Survey(path, problem=first_line(error))

    def candidates(self) -> list[int]:
        """Best first. A pin is exact: nothing else stands in for it."""
        return list(self.stamps)[::-1] if self.pinned is None else [self.pinned]

    def breaking(self, breaks: Breaks, served: Mapping[int, Manifest]) -> dict[int, str]:
        """The versions that would break callers of the last one before them that wouldn't.

        It starts from the oldest, so that a server that has just started agrees with one that
        saw them arrive.
        """
        if self.pinned is not None:
            return {}
        manifests = dict(served)
        for number in self.stamps.keys() - served.keys():
            with suppress(ModelError):  # A load will say why.
                manifests[number] = folder.read_manifest(self.path / str(number))
        reasons, standard = {}, None
        for number, manifest in sorted(manifests.items()):
            exempt = number in self.accepted or number in served
            if standard is None or exempt or not (why := breaks(manifests[standard], manifest)):
                standard = number
            else:
                reasons[number] = (
                    f"it would break callers of version {standard}, since {why}; to serve it all "
                    "the same, pin it or use the load route"
                )
        return reasons
