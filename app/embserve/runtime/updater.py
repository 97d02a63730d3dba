"""Applies a version's updates to its engine, so that a request sees all of one or none of it."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from embserve.errors import ErrorKind, ModelError, RequestError, first_line
from embserve.runtime.engine import Engine
from embserve.runtime.memory import require_room
from embserve.runtime.renewal import Renewal
from embserve.storage import version_folder
from embserve.synchronized import Synchronized
from embserve.updates.entry import Entry
from embserve.updates.file_format import PIECE_BYTES, Update
from embserve.updates.log import StalledError, UpdateLog
from embserve.updates.reader import RewrittenError, UpdateReader
from embserve.updates.rows import Patch, Rows
from embserve.updates.weights import Weights

_log = logging.getLogger("embserve.updates")
# A server that has fallen behind applies several updates at once, until their rows take this much.
_MOST_BYTES_AT_ONCE = 4 * PIECE_BYTES

# Keeps requests from running. If its argument is true, it first lets every decoded request end.
Pause = Callable[[bool], AbstractContextManager[None]]


@dataclass(frozen=True)
class Progress:
    last: int = 0
    written_at: int = 0  # When update `last` was written, in nanoseconds.
    rows: int = 0
    rejected: int = 0
    stalled: str = ""  # Why later updates have to wait, or empty if they don't.
    rewritten: bool = False  # An applied update was replaced, so the version needs a reload.


@dataclass
class _Staged:
    """Consecutive updates that have been read, and that will take effect together."""

    progress: Progress
    patches: list[Patch] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)
    bytes: int = 0

    def count(self, number: int, written_at: int, rows: int, rejected: bool = False) -> None:
        before = self.progress
        self.progress = Progress(number, written_at, before.rows + rows, before.rejected + rejected)


class Updater:
    """Any thread may use an updater. Set `pause` before the engine takes requests."""

    def __init__(self, version: Path, engine: Engine) -> None:
        self.progress = Progress()
        self.pause: Pause = lambda _: nullcontext()
        self._version, self._engine, self._manifest = version, engine, engine.manifest
        self._tables, self._remote = engine.parts.tables, engine.parts.remote
        elsewhere = self._remote.names if self._remote else ()
        self._own_rows = {n: range(t.rows) for n, t in self._tables.items() if n not in elsewhere}
        self._log = UpdateLog(version, self._manifest.id)
        self._reader = Synchronized(UpdateReader(self._log, self._manifest))
        self._checked_file: object = None
        self._about = {"model": engine.name, "version": version.name}

    def load(self) -> None:
        """Applies the log in bounded memory. If it stalls, the engine must not be used."""
        self._reader.with_lock(self._recording, self._load)

    def catch_up(self) -> None:
        self._reader.with_lock(self._recording, self._catch_up)

    def write(self, rows: Rows) -> int:
        """Stores and applies an update, and returns its number. If it raises, none was stored.

        An update that is stored but can't be applied yet leaves `progress.last` below its number.
        """
        return self._reader.with_lock(self._write, rows)

    def log_check(self) -> Callable[[], bool]:
        """Returns a function that tells whether the log is readable. It keeps no table alive."""
        return partial(_is_whole, self._reader.with_lock(copy))

    def _write(self, reader: UpdateReader, rows: Rows) -> int:
        self._recording(reader, self._catch_up)
        if self.progress.stalled:
            raise _not_stored(self.progress.stalled)
        try:
            self._require_same_version()
        except (ModelError, OSError) as error:
            raise _not_stored(first_line(error)) from error
        try:
            number, written_at = self._log.append(Update([rows]), after=reader.last)
        except StalledError as error:
            raise _not_stored(str(error)) from error
        # Skip reading the file back if no other writer came in between and there are no shards.
        if number == reader.last + 1 and not self._remote:
            with suppress(Exception):  # `_catch_up` retries below, and records a failure.
                staged = _Staged(self.progress, [rows.patch] if len(rows.ids) else [])
                staged.count(number, written_at, len(rows.ids))
                self._switch_to(staged)
                reader.move_to(number, written_at)
        if reader.last < number:
            self._recording(reader, self._catch_up)
        return number

    def _require_same_version(self) -> None:
        """Raises if the version was deleted, and another import has reused its number."""
        status = (self._version / version_folder.MANIFEST).stat()
        if (file := (status.st_ino, status.st_ctime_ns)) != self._checked_file:
            if version_folder.read_manifest(self._version) != self._manifest:
                raise ModelError("another import has taken this version's number: load it again")
            self._checked_file = file

    def _recording(self, reader: UpdateReader, follow: Callable[[UpdateReader], None]) -> None:
        """Records why `follow` failed, if it did."""
        stalled, rewritten = "", False
        try:
            try:
                follow(reader)
            except (StalledError, RewrittenError, OSError):
                self._require_same_version()  # If the version was replaced, report that instead.
                raise
        except Exception as error:
            stalled, rewritten = first_line(error), isinstance(error, RewrittenError)
            if stalled != self.progress.stalled:
                _log.error(f"updates have stopped: {stalled}", extra=self._about)
        self.progress = replace(self.progress, stalled=stalled, rewritten=rewritten)

    def _load(self, reader: UpdateReader) -> None:
        staged = _Staged(self.progress)

        def take(entry: Entry) -> None:
            self._require_same_version()
            for rows in entry.rows(self._own_rows):
                rows.patch.write_into(self._tables[rows.table.name])
            self._count(staged, entry)

        # A trainer may push faster than this reads, so later updates are left to `catch_up`.
        newest = max([self._log.acknowledged(), *self._log.numbers()])
        while reader.last < newest and reader.advance(take):
            pass
        Renewal.of(self._engine).with_weights(staged.weights).put_into(self._engine)
        if self._remote and reader.last:
            self._remote.start_at(reader.last)
        self.progress = staged.progress

    def _catch_up(self, reader: UpdateReader) -> None:
        """Applies the updates that can be read. If applying fails, they will be read again."""
        while True:
            staged, start = _Staged(self.progress), (reader.last, reader.written_at)
            try:
                while staged.bytes < _MOST_BYTES_AT_ONCE:
                    if not reader.advance(partial(self._stage, staged)):
                        return
            finally:
                if reader.last != start[0]:
                    self._switch_or_rewind(staged, partial(reader.move_to, *start))

    def _stage(self, staged: _Staged, entry: Entry) -> None:
        self._require_same_version()
        patches, size = [], 0
        for rows in entry.rows(self._own_rows):
            patches.append(rows.patch)
            if (size := size + rows.patch.encoded.nbytes) > _MOST_BYTES_AT_ONCE:
                require_room(_MOST_BYTES_AT_ONCE)
        staged.patches += patches
        staged.bytes += size + sum(weight.nbytes for weight in entry.weights.values())
        self._count(staged, entry)

    def _count(self, staged: _Staged, entry: Entry) -> None:
        if entry.rejection:
            _log.error(f"update {entry.number} is rejected: {entry.rejection}", extra=self._about)
        staged.weights |= entry.weights
        staged.count(entry.number, entry.written_at, entry.row_count, bool(entry.rejection))

    def _switch_or_rewind(self, staged: _Staged, rewind: Callable[[], None]) -> None:
        try:
            self._switch_to(staged)
        except Exception:
            rewind()
            raise

    def _switch_to(self, staged: _Staged) -> None:
        remote, number = self._remote, staged.progress.last
        # `old` outlives the pause, so that requests don't wait for its memory to be freed.
        old = Renewal.of(self._engine)
        new = old.with_weights(staged.weights)
        if remote:
            remote.prepare(number)
        for patch in staged.patches:
            patch.prefetch(self._tables[patch.table])
        with self.pause(new.decoder is not old.decoder):
            for patch in staged.patches:
                patch.write_into(self._tables[patch.table])
            new.put_into(self._engine)
            if remote:
                remote.switch(number)
        if remote:
            remote.settle()
        self.progress = staged.progress


def _not_stored(reason: str) -> RequestError:
    return RequestError(f"nothing was stored, since {reason}", ErrorKind.CONFLICT)


def _is_whole(reader: UpdateReader) -> bool:
    try:
        reader.require_whole()
    except (ModelError, OSError):
        return False
    return True
