"""Applies a version's row updates to its loaded tables."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from embserve.errors import ErrorKind, ModelError, RequestError, first_line
from embserve.model.manifest import Manifest
from embserve.model.remote import RemoteTables
from embserve.storage import version_folder
from embserve.synchronized import Synchronized
from embserve.tables.rows import Table
from embserve.updates.log import StalledError, UpdateLog
from embserve.updates.reader import RewrittenError, UpdateReader
from embserve.updates.rows import Update

_log = logging.getLogger("embserve.updates")


@dataclass(frozen=True)
class Progress:
    last: int = 0
    rows: int = 0
    rejected: int = 0
    stalled: str = ""  # Why later updates have to wait, or empty if they don't.
    rewritten: bool = False  # An applied update was replaced, so the version needs a reload.


class Updater:
    """Any thread may use an updater. It writes rows inside `alone()`, which must pause lookups."""

    def __init__(
        self,
        version: Path,
        name: str,
        manifest: Manifest,
        tables: Mapping[str, Table],
        remote: RemoteTables | None,
    ) -> None:
        self.progress = Progress()
        self.alone: Callable[[], AbstractContextManager[None]] = nullcontext
        self._version, self._manifest = version, manifest
        self._tables, self._remote = tables, remote
        self._log = UpdateLog(version, manifest.id)
        self._reader = Synchronized(UpdateReader(self._log, manifest))
        self._checked_file: object = None
        self._about = {"model": name, "version": version.name}

    def catch_up(self) -> None:
        self._reader.with_lock(self._catch_up)

    def write(self, update: Update) -> int:
        """Stores and applies an update, and returns its number. If it raises, none was stored.

        An update that is stored but can't be applied yet leaves `progress.last` below its number.
        """
        return self._reader.with_lock(self._write, update)

    def log_check(self) -> Callable[[], bool]:
        """Returns a function that tells whether the log is readable. It keeps no table alive."""
        return partial(_is_whole, self._reader.with_lock(copy))

    def _write(self, reader: UpdateReader, update: Update) -> int:
        self._catch_up(reader)
        if self.progress.stalled:
            raise _not_stored(self.progress.stalled)
        try:
            self._require_same_version()
        except (ModelError, OSError) as error:
            raise _not_stored(first_line(error)) from error
        try:
            number, header = self._log.append(update, after=reader.last)
        except StalledError as error:
            raise _not_stored(str(error)) from error
        # Skip reading the file back if no other writer came in between and there are no shards.
        if number == reader.last + 1 and not self._remote:
            with suppress(Exception):  # `_catch_up` retries below, and records a failure.
                self._apply(number, update)
                reader.move_to(number, header.written_at)
        if reader.last < number:
            self._catch_up(reader)
        return number

    def _require_same_version(self) -> None:
        """Raises if the version was deleted, and another import has reused its number."""
        status = (self._version / version_folder.MANIFEST).stat()
        if (file := (status.st_ino, status.st_ctime_ns)) != self._checked_file:
            if version_folder.read_manifest(self._version) != self._manifest:
                raise ModelError("another import has taken this version's number: load it again")
            self._checked_file = file

    def _catch_up(self, reader: UpdateReader) -> None:
        stalled, rewritten = "", False
        try:
            self._apply_all(reader)
        except Exception as error:
            stalled, rewritten = first_line(error), isinstance(error, RewrittenError)
            if stalled != self.progress.stalled:
                _log.error(f"updates have stopped: {stalled}", extra=self._about)
        self.progress = replace(self.progress, stalled=stalled, rewritten=rewritten)

    def _apply_all(self, reader: UpdateReader) -> None:
        try:
            for entry in reader:
                self._require_same_version()
                if isinstance(entry.rows, RequestError):
                    message = f"update {entry.number} is rejected: {entry.rows}"
                    _log.error(message, extra=self._about)
                    progress = self.progress
                    self.progress = Progress(entry.number, progress.rows, progress.rejected + 1)
                else:
                    self._apply(entry.number, entry.rows)
        except (StalledError, RewrittenError):
            self._require_same_version()  # If the version was replaced, report that instead.
            raise

    def _apply(self, number: int, update: Update) -> None:
        remote, count = self._remote, sum(len(rows.ids) for rows in update.values())
        if remote:
            update = {name: rows for name, rows in update.items() if name not in remote.names}
            remote.prepare(number)
        for name, rows in update.items():
            rows.prefetch(self._tables[name])
        with self.alone():
            for name, rows in update.items():
                rows.write_into(self._tables[name])
            if remote:
                remote.switch(number)
        if remote:
            remote.settle()
        self.progress = Progress(number, self.progress.rows + count, self.progress.rejected)


def _not_stored(reason: str) -> RequestError:
    return RequestError(f"nothing was stored, since {reason}", ErrorKind.CONFLICT)


def _is_whole(reader: UpdateReader) -> bool:
    try:
        reader.require_whole()
    except (ModelError, OSError):
        return False
    return True
