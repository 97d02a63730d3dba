"""Applies a version's updates to its engine, so that a request sees all of one or none of it."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from embserve.errors import ErrorKind, ModelError, RequestError, first_line
from embserve.model.manifest import TOWER
from embserve.model.parts import Parts
from embserve.runtime.engine import Engine
from embserve.runtime.memory import require_room
from embserve.runtime.renewal import Renewal
from embserve.storage import version_folder
from embserve.synchronized import Synchronized
from embserve.tables.rows import Table
from embserve.updates.added import Added, join_added, row_counts, with_row_counts
from embserve.updates.entry import Entry
from embserve.updates.file_format import PIECE_BYTES, Update
from embserve.updates.log import OvertakenError, StalledError, UpdateLog
from embserve.updates.reader import RewrittenError, UpdateReader
from embserve.updates.rows import Patch
from embserve.updates.weights import Weights, with_weights

_log = logging.getLogger("embserve.updates")
# A server that has fallen behind applies several updates at once, until their rows take this much.
_MOST_BYTES_AT_ONCE = 4 * PIECE_BYTES
_EVERY_ROW = range(2**62)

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


@dataclass(frozen=True)
class Change:
    """What is about to take effect. Tables and vocabularies go by their names in the log."""

    patches: list[Patch]
    added: Added
    renewed: dict[str, Renewal]  # For each stage whose parts are replaced.

    def touches(self, stage: str) -> bool:
        return stage in self.renewed or any(own.table.startswith(stage) for own in self.patches)


# Takes the version's parts by stage, and every entry that its log has added.
MakeUpdate = Callable[[Mapping[str, Parts], Added], Update]


@dataclass
class _Staged:
    """Consecutive updates that have been read, and that will take effect together."""

    progress: Progress
    patches: list[Patch] = field(default_factory=list)
    weights: Weights = field(default_factory=dict)
    added: Added = field(default_factory=dict)
    bytes: int = 0

    def count(self, number: int, written_at: int, rows: int, rejected: bool = False) -> None:
        before = self.progress
        self.progress = Progress(number, written_at, before.rows + rows, before.rejected + rejected)


class Updater:
    """Any thread may use an updater. Set `pause` before the engine takes requests."""

    def __init__(self, version: Path, engines: Mapping[str, Engine]) -> None:
        """`engines` has the version's own model under "", and a composition's other stages."""
        self.progress = Progress()
        self.pause: Pause = lambda _: nullcontext()
        # Whatever is derived from the tables prepares here, and returns a step for the pause.
        self.prepare: Callable[[Change], Callable[[], None]] = lambda _: lambda: None
        # It is held from preparing to the end of the pause, so only one thread pauses at a time.
        self.changing = threading.Lock()
        self.manifest = engines[""].manifest  # As it is stored, without the rows of new keys.
        self._version, self._engines = version, engines
        self._remotes = [own.parts.remote for own in engines.values() if own.parts.remote]
        self._own_rows = {
            stage + name: _EVERY_ROW
            for stage, engine in engines.items()
            for name in engine.parts.tables
            if engine.parts.copies_of(name)
        }
        self._added: Added = {}
        self._log = UpdateLog(version, self.manifest.id)
        self.folder = self._log.folder
        self._reader = Synchronized(UpdateReader(self._log, self.manifest))
        self._checked_file: object = None
        self._about = {"model": engines[""].name, "version": version.name}

    def load(self) -> None:
        """Applies the log in bounded memory. If it stalls, the engine must not be used."""
        self._reader.with_lock(self._recording, self._load)

    def catch_up(self) -> None:
        self._reader.with_lock(self._recording, self._catch_up)

    def write(self, make: MakeUpdate, directly: bool = False) -> int:
        """Stores and applies an update, and returns its number. If it raises, none was stored.

        If the update must follow the log's last one `directly`, it may be made more than once. An
        update that is stored but can't be applied yet leaves `progress.last` below its number.
        """
        while True:
            with suppress(OvertakenError):
                return self._reader.with_lock(self._write, make, directly)

    def log_check(self) -> Callable[[], bool]:
        """Returns a function that tells whether the log is readable. It keeps no table alive."""
        return self._reader.with_lock(copy).is_whole

    def _write(self, reader: UpdateReader, make: MakeUpdate, directly: bool) -> int:
        self._recording(reader, self._catch_up)
        update = make(self.parts(), self._added)
        if self.progress.stalled:
            raise not_stored(self.progress.stalled)
        try:
            self._require_same_version()
        except (ModelError, OSError) as error:
            raise not_stored(first_line(error)) from error
        try:
            number, written_at = self._log.append(update, reader.last, directly)
        except StalledError as error:
            raise not_stored(str(error)) from error
        # Skip reading the file back if no other writer came in between and there are no shards.
        if number == reader.last + 1 and not self._remotes:
            with suppress(Exception):  # `_catch_up` retries below, and records a failure.
                patches = [rows.patch for rows in update.rows if len(rows.ids)]
                staged = _Staged(self.progress, patches, added=update.added)
                staged.count(number, written_at, sum(len(own.ids) for own in patches))
                self._switch_to(staged)
                reader.move_to(number, written_at)
        if reader.last < number:
            self._recording(reader, self._catch_up)
        return number

    def parts(self) -> dict[str, Parts]:
        return {stage: engine.parts for stage, engine in self._engines.items()}

    def _require_same_version(self) -> None:
        """Raises if the version was deleted, and another import has reused its number."""
        status = (self._version / version_folder.MANIFEST).stat()
        if (file := (status.st_ino, status.st_ctime_ns)) != self._checked_file:
            if version_folder.read_manifest(self._version) != self.manifest:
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
        staged, parts = _Staged(self.progress), self.parts()

        def take(entry: Entry) -> None:
            self._require_same_version()
            parts.update(_grown(parts, entry.added))
            for rows in entry.rows(self._own_rows):
                self._write_into(parts, [rows.patch], {})
            self._count(staged, entry)

        # A trainer may push faster than this reads, so later updates are left to `catch_up`.
        newest = self._log.newest()
        while reader.last < newest and reader.advance(take):
            pass
        parts[""] = with_weights(parts[""], staged.weights)
        self._write_into(parts, [], staged.added)
        for stage, renewal in self._renewals(parts).items():
            renewal.put_into(self._engines[stage])
        for remote in self._remotes if reader.last else ():
            remote.start_at(reader.last)
        self.progress, self._added = staged.progress, staged.added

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
        join_added(staged.added, entry.added)
        staged.count(entry.number, entry.written_at, entry.row_count, bool(entry.rejection))

    def _switch_or_rewind(self, staged: _Staged, rewind: Callable[[], None]) -> None:
        try:
            self._switch_to(staged)
        except Exception:
            rewind()
            raise

    def _switch_to(self, staged: _Staged) -> None:
        number = staged.progress.last
        for remote in self._remotes:
            remote.prepare(number)
        with self.changing:
            # `old` outlives the pause, so that requests don't wait for its memory to be freed.
            old = {stage: Renewal.of(engine) for stage, engine in self._engines.items()}
            parts = _grown(self.parts(), staged.added)
            parts[""] = with_weights(parts[""], staged.weights)
            change = Change(staged.patches, staged.added, self._renewals(parts))
            # No request reads the item tower, so it changes first, and makes the new vectors.
            self._apply(change, {stage: own for stage, own in parts.items() if stage == TOWER})
            parts.pop(TOWER, None)
            commit = self.prepare(change)
            for patch, table in self._targets(parts, staged.patches):
                patch.prefetch(table)
            changes_ids = any(
                new.decoder is not old[s].decoder for s, new in change.renewed.items()
            )
            # A decoded recommendation also holds what was derived from the query model's weights.
            with self.pause(changes_ids or self.manifest.query_stage in change.renewed):
                self._apply(change, parts)
                for remote in self._remotes:
                    remote.switch(number)
                commit()
        for remote in self._remotes:
            remote.settle()
        join_added(self._added, staged.added)
        self.progress = staged.progress

    def _renewals(self, parts: Mapping[str, Parts]) -> dict[str, Renewal]:
        changed = {s: own for s, own in self._engines.items() if own.parts is not parts[s]}
        return {stage: Renewal.of(own).changed_to(parts[stage]) for stage, own in changed.items()}

    def _apply(self, change: Change, parts: Mapping[str, Parts]) -> None:
        """Applies the part of a change that belongs to these stages."""
        self._write_into(parts, change.patches, change.added)
        for stage in parts.keys() & change.renewed.keys():
            change.renewed[stage].put_into(self._engines[stage])

    def _write_into(self, parts: Mapping[str, Parts], patches: list[Patch], added: Added) -> None:
        for patch, table in self._targets(parts, patches):
            patch.write_into(table)
        for name, entries in added.items():
            stage, file = self.manifest.stage_of(name)
            if stage in parts:
                parts[stage].vocabularies[file].add(entries.ids)

    def _targets(
        self, parts: Mapping[str, Parts], patches: list[Patch]
    ) -> Iterator[tuple[Patch, Table]]:
        for patch in patches:
            stage, name = self.manifest.stage_of(patch.table)
            yield from (
                (patch, own) for own in (parts[stage].copies_of(name) if stage in parts else ())
            )


def _grown(parts: Mapping[str, Parts], added: Added) -> dict[str, Parts]:
    counts = row_counts(added)
    return {stage: with_row_counts(own, counts, stage) for stage, own in parts.items()}


def not_stored(reason: str) -> RequestError:
    return RequestError(f"nothing was stored, since {reason}", ErrorKind.CONFLICT)
