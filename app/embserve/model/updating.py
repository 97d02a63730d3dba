"""What is done with a version's updates: writing one, applying them, and merging them."""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from embserve.errors import ModelError, RequestError, first_line
from embserve.model import folder
from embserve.model.engine import Engine
from embserve.model.update import Rows, Update, checked_update
from embserve.model.update_log import StalledError, UpdateLog, UpdateReader
from embserve.synchronized import Synchronized

_log = logging.getLogger("embserve.updates")


def update_rows(model: str | PathLike[str], table: str, ids: Any, rows: Any) -> int:
    """Stores new float `rows` [N, width] for `ids` [N], and returns the update's number.

    `model` is a version's folder, or a model's for its pinned or highest version. Once this
    returns, the update is on disk, and every server of that version will apply it. A bad id, width
    or value raises `RequestError`, a folder that can't be written `ModelError`; nothing is stored.
    """
    version = folder.served_version(Path(model))
    update = checked_update(folder.read_manifest(version), table, ids, rows)
    return UpdateLog(version).append(update)


@dataclass(frozen=True)
class Progress:
    last: int = 0
    rows: int = 0
    rejected: int = 0
    stalled: str = ""  # Why later updates have to wait.


class Updater:
    """Keeps an engine's tables in step with its log. Any thread may call anything.

    Rows are written within `alone()`, which must keep lookups out.
    """

    def __init__(
        self,
        version: Path,
        engine: Engine,
        alone: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.progress = Progress()
        self._log, self._tables, self._alone = UpdateLog(version), engine.tables, alone
        self._remote = engine.remote
        self._reader = Synchronized(UpdateReader(self._log, engine.manifest))
        self._version, self._manifest = version, engine.manifest
        self._checked_file: object = None
        self._about = {"model": engine.name, "version": engine.version}

    def catch_up(self) -> None:
        self._reader.with_lock(self._catch_up)

    def write(self, update: Update) -> int:
        """Returns the update's number, once it is on disk and applied."""
        return self._reader.with_lock(self._write, update)

    def _write(self, reader: UpdateReader, update: Update) -> int:
        self._catch_up(reader)
        if self.progress.stalled:
            raise RequestError(f"nothing was stored, since {self.progress.stalled}", 409)
        try:
            self._require_same_version()
        except (ModelError, OSError) as error:
            raise RequestError(f"nothing was stored, since {first_line(error)}", 409) from error
        number = self._log.append(update, after=reader.last)
        # If no other writer came between, and no shard can fail, it needn't be read back.
        if number == reader.last + 1 and not self._remote:
            self._apply(number, update)
            reader.last = number
        else:
            self._catch_up(reader)
        if reader.last < number:
            message = f"update {number} is stored but not yet applied; {self.progress.stalled}"
            raise RequestError(message, 503)
        return number

    def _require_same_version(self) -> None:
        """A deleted version's number can be used again, and its updates are then another's."""
        status = (self._version / folder.MANIFEST).stat()
        if (file := (status.st_ino, status.st_ctime_ns)) != self._checked_file:
            if folder.read_manifest(self._version) != self._manifest:
                raise ModelError("another import has taken this version's number: load it again")
            self._checked_file = file

    def _catch_up(self, reader: UpdateReader) -> None:
        stalled = ""
        try:
            for number, update in reader:
                self._require_same_version()
                if isinstance(update, RequestError):
                    _log.error(f"update {number} is rejected: {update}", extra=self._about)
                    self.progress = Progress(number, self.progress.rows, self.progress.rejected + 1)
                else:
                    self._apply(number, update)
        except Exception as error:
            stalled = f"updates have stopped: {first_line(error)}"
            if stalled != self.progress.stalled:
                _log.error(stalled, extra=self._about)
        self.progress = replace(self.progress, stalled=stalled)

    def _apply(self, number: int, update: Update) -> None:
        remote, count = self._remote, sum(len(rows.ids) for rows in update.values())
        if remote:
            update = {name: rows for name, rows in update.items() if name not in remote.names}
            remote.prepare(number)
        for name, rows in update.items():
            rows.prefetch(self._tables[name])
        with self._alone():
            for name, rows in update.items():
                rows.write_into(self._tables[name])
            if remote:
                remote.switch(number)
        if remote:
            remote.settle()
        self.progress = Progress(number, self.progress.rows + count, self.progress.rejected)


@dataclass(frozen=True)
class Compacted:
    path: Path
    files: int
    rows: int
    left_out: list[str]


def compact(version: Path, skip_broken: bool = False) -> Compacted | None:
    """Merges the updates so far into the last one's file. None if there are none."""
    log, manifest = UpdateLog(version), folder.read_manifest(version)
    if not log.numbers():
        return None
    with log.compacting():
        # What is written from now on is left alone, or a busy writer would keep this going.
        numbers, reader = log.numbers(), UpdateReader(log, manifest)
        parts: dict[str, list[Rows]] = defaultdict(list)
        left_out = []
        while reader.last < numbers[-1]:
            try:
                for number, update in reader:
                    if isinstance(update, RequestError):
                        left_out.append(f"update {number} is rejected: {update}")
                    else:
                        _gather(parts, update)
                    if number >= numbers[-1]:
                        reader.last = number
                        break
            except StalledError as error:
                if not skip_broken:
                    raise ModelError(f"{error}: put it back, or pass --skip-broken") from error
                left_out.append(str(error))
                reader.last = max(error.number, min(n for n in numbers if n > reader.last) - 1)
        merged = {table: Rows.merged(rows) for table, rows in parts.items()}
        log.replace_up_to(reader.last, merged)
    rows = sum(len(part.ids) for part in merged.values())
    return Compacted(log.path(reader.last), len(numbers), rows, left_out)


def _gather(parts: dict[str, list[Rows]], update: Update) -> None:
    """Merges as it goes, as a binary counter carries, so memory follows the distinct rows."""
    for table, rows in update.items():
        held = parts[table]
        held.append(rows)
        while len(held) > 1 and len(held[-2].ids) <= 2 * len(held[-1].ids):
            held[-2:] = [Rows.merged(held[-2:])]
