"""Follows a model's catalog, so that a request sees all of an item update or none of it."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

from embserve import _native
from embserve.catalog.columns import Layout
from embserve.catalog.files import CatalogEntry, as_changes, log_of, reader_of
from embserve.catalog.store import Replay, has_catalog
from embserve.errors import ModelError, RequestError, first_line
from embserve.model.manifest import Composition
from embserve.runtime.memory import require_room
from embserve.runtime.recommend.recommender import Recommender, no_catalog
from embserve.runtime.updater import Pause, Progress, not_stored
from embserve.updates.log import OvertakenError, StalledError
from embserve.updates.reader import RewrittenError

_log = logging.getLogger("embserve.updates")
_LARGEST_READ_IN_A_PAUSE = 16 << 10
_LEAST_SECONDS_IN_A_PAUSE = 0.005
_SECONDS_BETWEEN_TURNS = 0.005  # Waiting requests and row updates get in meanwhile.


class ItemUpdater:
    """Any thread may use it. The recommender's lock guards its reader."""

    def __init__(self, model: Path, name: str, recommender: Recommender) -> None:
        self.progress = Progress()
        self._name, self._recommender = name, recommender
        self._log = log_of(model)
        self.folder = self._log.folder
        self._reader = reader_of(self._log)
        # A catalog that didn't suit the version is not read again until its log has changed.
        self._refused_at: int | None = None

    def load(self) -> None:
        """Raises ModelError if the catalog can't be read, or doesn't suit the version."""
        with self._recommender.changing:
            self._load()

    def change_check(self) -> Callable[[], bool]:
        """Returns a function that tells whether a load that has failed is worth another try."""
        log, refused_at = self._log, self._refused_at
        if refused_at is None:
            return copy(self._reader).is_whole
        return lambda: log.newest() != refused_at

    def catch_up(self) -> None:
        while True:
            with self._recommender.changing:
                if not self._take_a_turn():
                    return
            time.sleep(_SECONDS_BETWEEN_TURNS)

    def tidy(self) -> None:
        """Rebuilds the corpus if it has changed beyond recognition. That may take seconds."""
        recommender = self._recommender
        if (corpus := recommender.corpus) and corpus.is_worn:
            with recommender.changing:
                try:
                    if corpus is recommender.corpus:
                        stored = recommender.catalog
                        recommender.replace_catalog(stored and stored.compacted())
                except Exception as error:
                    corpus.put_off_rebuilding()
                    _log.error(
                        f"the index can't be rebuilt: {first_line(error)}", extra=self._about
                    )

    def write(self, body: bytes) -> int:
        """Stores and applies an update, and returns its number. If it raises, none was stored."""
        while True:
            self.catch_up()
            with self._recommender.changing:
                if self.progress.stalled:
                    raise not_stored(self.progress.stalled)
                if not (catalog := self._recommender.catalog):
                    raise no_catalog(self._name)
                changes = catalog.native.read_changes(body)
                require_vectors(changes, catalog.layout, self._recommender.stages.plan)
                try:
                    number, _ = self._log.append(as_changes(body), self._reader.last, directly=True)
                except OvertakenError:
                    continue
                except StalledError as error:
                    raise not_stored(str(error)) from error
            self.catch_up()
            return number

    @property
    def _about(self) -> dict[str, str]:
        return {"model": self._name}

    def _load(self) -> None:
        reader, replay = reader_of(self._log), Replay(require_room)
        # A writer may be faster than this, so later updates are left to `catch_up`.
        newest = self._log.newest()
        self._refused_at = None
        while reader.last < newest and reader.advance(replay.take):
            pass
        for reason in replay.left_out:
            _log.error(reason, extra=self._about)
        try:
            self._recommender.replace_catalog(replay.catalog)
        except ModelError as error:
            self._refused_at = newest if type(error) is ModelError else None
            raise
        self._reader = reader
        rejected = self.progress.rejected + len(replay.left_out)
        self.progress = Progress(reader.last, reader.written_at or 0, self.progress.rows, rejected)

    def _take_a_turn(self) -> bool:
        """Applies some updates, and records why if it can't. Returns whether more are waiting."""
        stalled, has_more = "", False
        try:
            if self._refused_at and not self.change_check()():
                return False
            if self._reader.last or has_catalog(self._log):
                try:
                    has_more = self._apply_in_one_pause()
                except (RewrittenError, _ReplacedError):
                    self._load()
        except Exception as error:
            stalled = first_line(error)
            if stalled != self.progress.stalled:
                _log.error(f"item updates have stopped: {stalled}", extra=self._about)
        self.progress = replace(self.progress, stalled=stalled)
        return has_more

    def _apply_in_one_pause(self) -> bool:
        """A pause first waits for every running request, so small updates share one."""
        with _SharedPause(self._recommender.pause) as pause:
            while self._reader.advance(partial(self._apply, pause)):
                try:
                    size = self._log.path(self._reader.last + 1).stat().st_size
                except FileNotFoundError:
                    return False
                if size > _LARGEST_READ_IN_A_PAUSE or pause.is_overdue:
                    return True
        return False

    def _apply(self, pause: "_SharedPause", entry: CatalogEntry) -> None:
        recommender, before = self._recommender, self.progress
        if entry.layout or not recommender.catalog:
            raise _ReplacedError
        try:
            changes = recommender.catalog.native.read_changes(entry.changes)
        except RequestError as error:
            _log.error(f"item update {entry.number} is rejected: {error}", extra=self._about)
            self.progress = Progress(
                entry.number, entry.written_at, before.rows, before.rejected + 1
            )
            return
        commit = recommender.prepare_items(changes)
        pause.begin()
        try:
            commit()
        except BaseException:
            self._reader.move_to(0)  # Part of it may have been applied, so start afresh.
            raise
        rows = before.rows + changes.items.size
        self.progress = Progress(entry.number, entry.written_at, rows, before.rejected)


class _SharedPause(ExitStack):
    """A pause that lasts from the first `begin` to the end of the `with` block."""

    def __init__(self, pause: Pause) -> None:
        super().__init__()
        self._pause, self._due = pause, math.inf

    def begin(self) -> None:
        if self._due == math.inf:
            asked_at = time.monotonic()
            self.enter_context(self._pause(True))
            now = time.monotonic()
            # It may last as long as it took to begin, so updates keep up beside slow requests.
            self._due = now + max(now - asked_at, _LEAST_SECONDS_IN_A_PAUSE)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._due


class _ReplacedError(Exception):
    """The log holds a whole catalog that this server hasn't seen."""


def require_vectors(changes: _native.ItemChanges, layout: Layout, plan: Composition | None) -> None:
    """Refuses a vector of the wrong width, which would make its item vanish without a word."""
    for index, column in enumerate(layout.columns):
        if plan and column.name == plan.column and changes.given[index]:
            lengths = changes.items.lengths(index)
            for length in lengths[(lengths != plan.width) & (lengths != 0)][:1]:
                raise RequestError(
                    f"column {column.name!r} takes {plan.width} numbers, not {length}"
                )
