"""Scans a repository's folders, whose contents alone decide which versions are served."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from embserve.errors import ModelError, first_line
from embserve.model.manifest import Manifest
from embserve.protocol.compatibility import breaks
from embserve.storage import atomic_files, version_folder
from embserve.storage.split import Split, read_split

# A version's number and its manifest.
Numbered = tuple[int, Manifest]


def find_models(repository: Path) -> dict[str, Path]:
    """Maps each model's name to its folder. A folder with no numbered version is not a model.

    A model name from a caller must only be looked up in the result, and never used to build a path.
    """
    if not repository.is_dir():
        raise ModelError(f"{repository} is not a folder")
    found = {}
    # The repository may itself be a model's folder, and may still contain other models.
    if is_model := holds_versions(repository):
        name = Path(os.path.normpath(repository.absolute())).name  # Doesn't resolve symlinks.
        found[as_utf8(name)] = repository
    has_versions = holds_versions if is_model else version_folder.versions
    for path in sorted(repository.iterdir()):
        try:
            if not path.name.startswith(".") and has_versions(path):
                found[as_utf8(path.name)] = path
        except PermissionError:
            if not is_model and path.name != "lost+found":  # Its load will report the error.
                found[as_utf8(path.name)] = path
    return found


def holds_versions(path: Path) -> bool:
    return any(
        (path / str(number) / version_folder.MANIFEST).exists()
        for number in version_folder.versions(path)
    )


def as_utf8(text: str) -> str:
    """Replaces invalid characters, because a folder's name may not be valid UTF-8."""
    return text.encode(errors="replace").decode()


@dataclass(frozen=True)
class Survey:
    """A snapshot of one model's folder. If two snapshots are equal, nothing needs reloading."""

    path: Path
    stamps: dict[int, version_folder.Stamp] = field(default_factory=dict)  # Oldest first.
    accepted: frozenset[int] = frozenset()
    pinned: int | None = None
    unloaded: bool = False
    problem: str = ""
    split: Split | None = None

    @staticmethod
    def of(path: Path) -> "Survey":
        unloaded = os.path.lexists(path / version_folder.UNLOADED)
        try:
            known = version_folder.require_versions(path)
            folders = {number: path / str(number) for number in known}
            stamps = {number: version_folder.stamp(folders[number]) for number in known}
            accepted = {n for n in known if os.path.lexists(folders[n] / version_folder.ACCEPTED)}
            pinned = version_folder.pinned_version(path, known)
            return Survey(
                path, stamps, frozenset(accepted), pinned, unloaded, split=read_split(path)
            )
        except (ModelError, OSError) as error:
            return Survey(path, unloaded=unloaded, problem=first_line(error))

    def candidates(self) -> list[int]:
        """Returns the versions to try, highest first. If one is pinned, there is no fallback."""
        return list(self.stamps)[::-1] if self.pinned is None else [self.pinned]

    def wanted(self) -> list[int]:
        """Returns the versions that should be answering: the split's, or else the best one."""
        return list(self.split.shares) if self.split else self.candidates()[:1]

    def breaking(
        self,
        is_sound: Callable[[int], bool],
        *,
        serving: Numbered | None = None,
        upcoming: Numbered | None = None,
        guard_format_1: bool = False,
    ) -> dict[int, str]:
        """Maps each version that waits to be accepted to the change that would break callers.

        Each version is compared with the last acceptable one before it, from the oldest on, so
        that a server which has just started agrees with one that saw the versions arrive.
        `serving` is a server's current version, and `upcoming` one that is about to be written.
        """
        line: list[Numbered] = []
        for number in self.stamps:
            with suppress(ModelError):  # Loading this version will report the error.
                line.append((number, version_folder.read_manifest(self.path / str(number))))
        line += [upcoming] if upcoming else []
        if serving and serving not in line:  # It is gone from disk, but still has callers.
            imported_at = serving[1].imported_at
            later = (i for i, (_, other) in enumerate(line) if other.imported_at >= imported_at)
            line.insert(next(later, len(line)), serving)
        while True:
            reasons, standard = {}, None
            for entry in line:
                number, manifest = entry
                is_exempt = manifest.format_version == 1 and not guard_format_1
                if is_exempt or number in self.accepted or entry == serving:
                    standard = entry
                elif why := _why_breaking(standard, manifest):
                    reasons[number] = why
                elif entry == upcoming and not standard and reasons:
                    # All older versions are refused, so no accepted version can be compared with.
                    reasons[number] = reasons[max(reasons)]
                else:
                    standard = entry
            # A version that can't be loaded never had callers, so compare again without it.
            if not standard or standard in (line[-1], serving) or is_sound(standard[0]):
                return reasons
            line.remove(standard)

    def accept(self, number: int) -> None:
        """Records that an operator accepts a version, even if it breaks older callers.

        Also marks the later versions that were refused only for this version's change. Their
        manifests name that change too, so they would be refused again once this version is deleted.
        """
        atomic_files.put(self.path / str(number) / version_folder.ACCEPTED, "")
        breaking = replace(self, accepted=self.accepted | {number}).breaking(lambda _: True)
        for later in self.stamps.keys() - breaking.keys():
            if later > number and self.names_a_break(later):
                atomic_files.put(self.path / str(later) / version_folder.ACCEPTED, "")

    def names_a_break(self, number: int) -> bool:
        """Whether the version's import found a change that nobody has accepted yet."""
        with suppress(ModelError):
            manifest = version_folder.read_manifest(self.path / str(number))
            return bool(manifest.breaks) and number not in self.accepted
        return False


def _why_breaking(standard: Numbered | None, manifest: Manifest) -> str:
    if not standard:  # The older versions have been deleted, so only the import can tell.
        return manifest.breaks
    why = breaks(standard[1], manifest)
    return f"it would break callers of version {standard[0]}, since {why}" if why else ""
