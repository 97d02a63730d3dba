"""`embserve.update_rows`, which stores an update only where servers will apply it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from embserve.errors import ModelError, RequestError
from embserve.model.manifest import Manifest
from embserve.model.origins import KEYS
from embserve.runtime.keyed_rows import keyed_update, keys_as_text
from embserve.runtime.loader import Loader, MachineError, read_parts
from embserve.runtime.memory import TooLargeError
from embserve.storage import version_folder
from embserve.storage.survey import Survey
from embserve.synchronized import Synchronized
from embserve.updates.added import Added, join_added
from embserve.updates.entry import Entry
from embserve.updates.file_format import Update
from embserve.updates.log import OvertakenError, UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.rows import checked_rows, table_named
from embserve.updates.weights import with_weights

_VERSIONS_REMEMBERED = 256


def update_rows(
    model: str | PathLike[str], table: str, ids: Any = None, rows: Any = None, *, keys: Any = None
) -> int:
    """Stores new float `rows` [N, width] for `ids` [N], and returns the update's number.

    If the table's inputs have a vocabulary or a hash, `keys` may stand in place of `ids`. A key
    that the vocabulary lacks adds an entry and a row.

    `model` is a version's folder, or a model's for its pinned or highest version. Once this
    returns, the update is on disk, and every server of that version will apply it. The first call
    for a version verifies its files, as a server does.

    A bad id, width or value raises `RequestError`. A version that servers refuse, or a folder that
    can't be written, raises `ModelError`. Nothing is stored then.
    """
    if rows is None or (ids is None) == (keys is None):
        raise RequestError("give 'rows', and either 'ids' or 'keys'")
    version = version_folder.served_version(Path(model))
    writer = _verified(version, version_folder.stamp(version))
    if isinstance(writer, str):
        raise ModelError(writer)
    if version != Path(model).absolute():
        writer.require_accepted()
    table = table_named(writer.manifest, table)
    if keys is not None:
        return writer.write_keyed(table, keys_as_text(keys), rows)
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
        self._keyed: Synchronized[_KeyedWriter] | None = None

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

    def write_keyed(self, table: str, keys: list[str], rows: Any) -> int:
        self._keyed = keyed = self._keyed or Synchronized(_KeyedWriter(self._log, self.manifest))
        return keyed.with_lock(_KeyedWriter.write, table, keys, rows)

    def _write(self, reader: UpdateReader, update: Update) -> int:
        reader.require_whole()  # Servers can't reach an update that follows a lost one.
        number, written_at = self._log.append(update, after=reader.last)
        if number == reader.last + 1:
            reader.move_to(number, written_at)
        return number


class _KeyedWriter:
    """Holds the vocabularies, and follows the log for the entries and maps that updates bring."""

    def __init__(self, log: UpdateLog, manifest: Manifest) -> None:
        self._log, self._manifest, self._reader = log, manifest, UpdateReader(log, manifest)
        self._added: Added = {}
        with _on_the_cpu():
            self._parts = {
                stage: read_parts(log.version / stage, own, [table.name for table in own.tables])
                for stage, own in manifest.stages.items()
            }

    def write(self, table: str, keys: list[str], rows: Any) -> int:
        while True:
            self._reader.require_whole(self._take)
            with _on_the_cpu():
                update = keyed_update(self._manifest, table, keys, rows, self._parts, self._added)
            with suppress(OvertakenError):  # The other update may have taken the same new row.
                return self._log.append(update, self._reader.last, directly=True)[0]

    def _take(self, entry: Entry) -> None:
        entry.verify()
        if self._reader.last == 0:
            self._added.clear()
        join_added(self._added, entry.added)
        maps = {name: own for name, own in entry.weights.items() if name.endswith(KEYS)}
        self._parts[""] = with_weights(self._parts[""], maps)


@contextmanager
def _on_the_cpu() -> Iterator[None]:
    """The calling trainer may have enabled autocast or changed the default device."""
    with torch.autocast("cpu", enabled=False), torch.device("cpu"):
        yield


@lru_cache(_VERSIONS_REMEMBERED)
def _verified(version: Path, stamp: version_folder.Stamp) -> _Writer | str:
    """Returns a writer, or why the version is refused. `stamp` is only part of the cache key."""
    try:
        with _on_the_cpu():
            engines = Loader(maps_tables=True).check(version, version.parent.name)
        return _Writer(version, engines[""].manifest)
    except (MachineError, TooLargeError):
        raise
    except ModelError as error:
        return str(error)
