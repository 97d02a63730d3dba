"""Follows a version's updates in order, and notices when the log loses or replaces one."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import BinaryIO, Generic, Protocol, TypeVar

from embserve.errors import ModelError, first_line
from embserve.model.manifest import Manifest
from embserve.updates.entry import Entry, MergedAwayError
from embserve.updates.log import StalledError, UpdateLog
from embserve.updates.weights import stored_forms

# Listing a long log is slow, and is only needed to detect lost files, so it is rate-limited.
_SECONDS_BETWEEN_LISTINGS = 5


class RewrittenError(ModelError):
    """An update that a reader has already read was replaced, so the reader must start again."""


class LogEntry(Protocol):
    written_at: int

    def verify(self) -> None: ...


E = TypeVar("E", bound=LogEntry)


class LogReader(Generic[E]):
    """A cursor in a log. Only one thread may use it at a time."""

    def __init__(self, log: UpdateLog, entry_of: Callable[[int, BinaryIO], E]) -> None:
        """`entry_of` checks the open file of that number, and may raise StalledError."""
        self._log, self._entry_of = log, entry_of
        self._next_listing = 0.0
        self.move_to(0)

    def move_to(self, number: int, written_at: int | None = None) -> None:
        """Moves the cursor past update `number`. `written_at` is None if it was never read."""
        self.last, self.written_at = number, written_at
        self._last_file: object = None

    def advance(self, take: Callable[[E], object]) -> bool:
        """Passes the update after `last` to `take`, and moves past it unless `take` raises.

        Returns False at the end of the log. May raise StalledError or RewrittenError. If compaction
        overtakes `take`, it is called again with the merged update, which covers the same rows.
        """
        while (number := self._next_number()) is not None:
            try:
                file = self._log.open(number)
            except FileNotFoundError:
                continue  # Compaction has just merged this update into a later file.
            except (OSError, ModelError) as error:
                problem = f"can't be read ({first_line(error)})"
                raise StalledError(self._log, number, problem) from error
            with file, suppress(MergedAwayError):
                take(entry := self._entry_of(number, file))
                self.move_to(number, entry.written_at)
                return True
        return False

    def require_whole(self, take: Callable[[E], object] = lambda entry: entry.verify()) -> None:
        """Moves to the end of the log, or raises a `StalledError`. It may start again from 0."""
        try:
            while self.advance(take):
                pass
        except (RewrittenError, StalledError) as error:
            if isinstance(error, StalledError) and error.number > self.last:
                raise
            self.move_to(0)  # The updates read so far are gone, so check the log from the start.
            self.require_whole(take)

    def is_whole(self) -> bool:
        try:
            self.require_whole()
        except (ModelError, OSError):
            return False
        return True

    def skip(self, error: StalledError, numbers: list[int], newest: int) -> None:
        """Moves past a lost update, to just before the next of the log's `numbers`."""
        later = (number for number in numbers if number > self.last)
        self.move_to(max(error.number, min(later, default=newest + 1) - 1))

    def _next_number(self) -> int | None:
        log, following = self._log, self.last + 1
        has_last = self._check_last()
        while not log.path(following).exists():
            # Compaction deletes lowest first, so if `last` exists, `following` wasn't merged away.
            if has_last and time.monotonic() < self._next_listing and self._check_last():
                return None
            acknowledged, numbers = log.acknowledged(), log.numbers()
            if not (later := [number for number in numbers if number > self.last]):
                self._require_nothing_lost(numbers, acknowledged)
                self._next_listing = time.monotonic() + _SECONDS_BETWEEN_LISTINGS
                return None
            for number in later:
                if (header := log.header(number)) and header.merged:
                    return number
            # Check again, because the folder may have changed while it was listed.
            if os.path.lexists(log.path(later[0])) and not log.path(following).exists():
                raise StalledError(log, following, "is missing")
        return following

    def _check_last(self) -> bool:
        """Returns whether the file of `last` exists. Raises if it holds a different update."""
        try:
            status = self._log.path(self.last).stat()
        except OSError:
            return False
        file = status.st_ino, status.st_ctime_ns
        if file != self._last_file and (header := self._log.header(self.last)):
            if self.written_at not in (None, header.written_at):
                raise RewrittenError(f"update {self.last} has been replaced by another")
            self._last_file = file
        return True

    def _require_nothing_lost(self, numbers: list[int], acknowledged: int) -> None:
        """Raises if an applied or acknowledged update is lost. No file may follow `last`."""
        log, newest = self._log, max(numbers, default=0)
        if newest < self.last:
            header = log.header(newest)
            if header and self.written_at and header.written_at > self.written_at:
                raise RewrittenError(f"update {newest} has been replaced by another")
            # Compaction can skip a lost update only if the log has recorded its number.
            cure = None if acknowledged >= self.last else "restart the server to do without it"
            raise StalledError(log, self.last, "was applied, but its file is gone", cure)
        if acknowledged > self.last and not log.path(acknowledged).exists():
            raise StalledError(log, self.last + 1, "is missing")


class UpdateReader(LogReader[Entry]):
    """A cursor in a version's log."""

    def __init__(self, log: UpdateLog, manifest: Manifest) -> None:
        forms = cache(partial(stored_forms, log.version, manifest))
        super().__init__(log, lambda number, file: Entry(log, number, file, manifest, forms()))
