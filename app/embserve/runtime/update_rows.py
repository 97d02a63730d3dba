"""`embserve.update_rows`, which stores an update only where servers will apply it."""

from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from embserve.errors import ModelError
from embserve.model.manifest import Manifest
from embserve.runtime.loader import Loader, MachineError
from embserve.runtime.memory import TooLargeError
from embserve.storage import version_folder
from embserve.storage.survey import Survey
from embserve.synchronized import Synchronized
from embserve.updates.file_format import Update
from embserve.updates.log import UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.rows import checked_rows

_VERSIONS_REMEMBERED = 256


def update_rows(model: str | PathLike[str], table: str, ids: Any, rows: Any) -> int:
    """Stores new float `rows` [N, width] for `ids` [N], and returns the update's number.

    `model` is a version's folder, or a model's for its pinned or highest version. Once this
    returns, the update is on disk, and every server of that version will apply it. The first call
    for a version verifies its files, as a server does.

    A bad id, width or value raises `RequestError`. A version that servers refuse, or a folder that
    can't be written, raises `ModelError`. Nothing is stored then.
    """
    version = version_folder.served_version(Path(model))
    writer = _verified(version, version_folder.stamp(version))
    if isinstance(writer, str):
        raise ModelError(writer)
    if version != Path(model).absolute():
        writer.require_accepted()
    return writer.write(Update([checked_rows(writer.manifest, table, ids, rows)]))


def is_sound(model: Path, number: int) -> bool:
    """Whether a version passes the checks that a server runs when it loads the version."""
    version = model.absolute() / str(number)
    try:
        return isinstance(_verified(version, version_folder.stamp(version)), _Writer)
    except ModelError:  # This machine can't check the version, so assume that it is valid.
        return True


class _Writer:
    """Appends to the log of a version that has been verified. Any thread may use it."""

    def __init__(self, version: Path, manifest: Manifest) -> None:
        self.manifest = manifest
        self._version, self._log = version, UpdateLog(version, manifest.id)
        self._reader = Synchronized(UpdateReader(self._log, manifest))
        self._is_accepted = False

    def require_accepted(self) -> None:
        if self._is_accepted:
            return
        model, number = self._version.parent, int(self._version.name)
        survey = Survey.of(model)
        if survey.pinned is None and (why := survey.breaking(partial(is_sound, model)).get(number)):
            raise ModelError(
                f"servers refuse {self._version}: {why}; accept it with `embserve pin` or the load "
                "route, or name the folder of the version to update"
            )
        self._is_accepted = True

    def write(self, update: Update) -> int:
        return self._reader.with_lock(self._write, update)

    def _write(self, reader: UpdateReader, update: Update) -> int:
        reader.require_whole()  # Servers can't reach an update that follows a lost one.
        number, written_at = self._log.append(update, after=reader.last)
        if number == reader.last + 1:
            reader.move_to(number, written_at)
        return number


@lru_cache(_VERSIONS_REMEMBERED)
def _verified(version: Path, stamp: version_folder.Stamp) -> _Writer | str:
    """Returns a writer, or why the version is refused. `stamp` is only part of the cache key."""
    try:
        # The calling trainer may have enabled autocast or changed the default device.
        with torch.autocast("cpu", enabled=False), torch.device("cpu"):
            opened = Loader(maps_tables=True).open(version, version.parent.name, with_updates=False)
        return _Writer(version, opened.engine.manifest)
    except (MachineError, TooLargeError):
        raise
    except ModelError as error:
        return str(error)
