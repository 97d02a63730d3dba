"""The version to which a publisher belongs, and the end of that version's log."""

import logging
from functools import cached_property
from pathlib import Path

from torch import nn

from embserve.compiler.dry_run import try_out
from embserve.convert.live import saved_versions
from embserve.errors import ModelError, first_line
from embserve.model.parts import Parts
from embserve.runtime.build import build_engine
from embserve.runtime.loader import read_parts
from embserve.storage import version_folder
from embserve.storage.origins_file import read_origins
from embserve.updates.file_format import Update
from embserve.updates.log import UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.weights import Weights, with_weights

_log = logging.getLogger("embserve.publisher")


def version_for(module: nn.Module, folder: Path) -> Path:
    """Returns the version that this process last saved from the module, or else the highest."""
    folder = folder.resolve()
    if (folder / version_folder.MANIFEST).is_file():
        return folder
    saved = [own for own in saved_versions.get(module, ()) if own.parent == folder and own.is_dir()]
    if not (saved or (known := version_folder.versions(folder))):
        raise ModelError(f"{folder} holds no version: call `embserve.save` first")
    return saved[-1] if saved else folder / str(known[-1])


class Target:
    def __init__(self, version: Path) -> None:
        self.version, self._stamp = version, version_folder.stamp(version)
        self.manifest = version_folder.read_manifest(version)
        if self.manifest.composition:
            raise ModelError(
                f"{version} is composed, so it takes no pushes: push to the models that it was "
                "made of, and run `embserve compose` again"
            )
        self.origins = read_origins(version, self.manifest)
        self.log = UpdateLog(version, self.manifest.id)
        # Stands after the last update that the publisher knows of. None if it must read the log.
        self.reader: UpdateReader | None = None
        self._is_overtaken = False

    def is_as_left(self) -> bool:
        """Whether nobody else has changed the log. Raises if servers couldn't apply a push."""
        if (stamp := version_folder.stamp(self.version)) != self._stamp:
            version = self.version
            if not version.exists() or version_folder.read_manifest(version).id != self.manifest.id:
                raise ModelError(f"{self.version} has been removed: save the model again")
            self._stamp = stamp
        self._warn_if_overtaken()
        if not (reader := self.reader):
            return False
        self.reader, before = None, (reader.last, reader.written_at)
        reader.require_whole()
        if (reader.last, reader.written_at) == before:
            self.reader = reader
        return bool(self.reader)

    def require_runs_with(self, weights: Weights) -> None:
        """Prepares the version as a server would, since a new whole number may be a bad index."""
        try:
            parts = with_weights(self._parts, weights)
            try_out(parts)
            build_engine(parts, self.version.parent.name, self.version.name)
        except (ModelError, RuntimeError, IndexError) as error:
            raise ModelError(
                f"the version fails with the model's new whole numbers ({first_line(error)}): "
                "save the model as a new version"
            ) from error

    def append(self, update: Update) -> int:
        reader, self.reader = self.reader, None  # Until the outcome is known.
        number, written_at = self.log.append(update, after=reader.last if reader else 0)
        if reader and number == reader.last + 1:
            reader.move_to(number, written_at)
            self.reader = reader
        return number

    @cached_property
    def _parts(self) -> Parts:
        return read_parts(self.version, self.manifest, [t.name for t in self.manifest.tables])

    def _warn_if_overtaken(self) -> None:
        model, number = self.version.parent, int(self.version.name)
        if not self._is_overtaken and max(version_folder.versions(model), default=0) > number:
            self._is_overtaken = True
            _log.warning("%s has a newer version, but pushes still go to version %d", model, number)
