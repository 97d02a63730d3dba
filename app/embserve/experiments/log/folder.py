"""Adds files to a log's folder, which several replicas may share, and removes the oldest.

A file is written in `.pending/`, and is renamed into place once it is whole and on the disk.
"""

import fcntl
import logging
import re
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from embserve.errors import EmbserveError, first_line
from embserve.experiments.log.format import FEEDBACK, PREDICTIONS, files_in
from embserve.storage import atomic_files
from embserve.synchronized import Synchronized

_log = logging.getLogger("embserve.experiments")
_OWN_NAME = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{16}\.parquet")
_SECONDS_TO_LOCK = 5
_SECONDS_BETWEEN_REPORTS = 60
# Readers skip row groups by these columns. Statistics for the others would only cost time.
_WITH_STATISTICS = ["time", "model", "version"]


def new_name(moment: datetime | None = None) -> str:
    """Returns a name that sorts by time, and that no other replica will choose."""
    return f"{moment or datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{secrets.token_hex(8)}"


class LogFolder:
    """Any thread may use it. Its methods raise OSError if the disk fails."""

    def __init__(self, path: Path, most_bytes: int | None) -> None:
        self.path, self.most_bytes, self.pending = path, most_bytes, path / ".pending"
        self._rows = Synchronized({PREDICTIONS: 0, FEEDBACK: 0})
        self._quiet_until = 0.0
        try:
            for kind in PREDICTIONS, FEEDBACK:
                (path / kind).mkdir(parents=True, exist_ok=True)
            probe, file = self.create(new_name() + ".draft")
            with file:
                probe.unlink()
        except OSError as error:
            raise EmbserveError(
                f"--log-predictions can't write in {path}: {error.strerror}"
            ) from error

    def create(self, name: str) -> tuple[Path, BinaryIO]:
        """Creates a pending file. While it is open, other replicas see that it has an owner."""
        self.pending.mkdir(parents=True, exist_ok=True)
        file = (path := self.pending / name).open("xb", buffering=0)
        with suppress(OSError):  # The file system may not support locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        return path, file

    def publish(self, draft: Path, kind: str, name: str, rows: int) -> None:
        (self.path / kind).mkdir(exist_ok=True)
        atomic_files.sync(draft)
        draft.replace(self.path / kind / f"{name}.parquet")
        self._rows.with_lock(lambda counts: counts.update({kind: counts[kind] + rows}))
        with atomic_files.after_commit(self.path / kind / name):
            atomic_files.sync(self.path / kind)

    def rows(self) -> dict[str, int]:
        """Returns how many rows this process has added to each of the two folders."""
        return self._rows.with_lock(dict)

    def tidy(self) -> None:
        """Removes the drafts of killed servers, and the oldest files beyond the limit."""
        for draft in self.pending.glob("*.draft"):
            with suppress(FileNotFoundError):
                is_old = time.time() - draft.stat().st_mtime > _SECONDS_TO_LOCK
                if is_old and atomic_files.is_unlocked(draft):
                    draft.unlink()
        if self.most_bytes is not None:
            self._remove_oldest(self.most_bytes)

    def report(self, loss: str, error: Exception) -> None:
        """Logs a failure, but only one a minute, since a full disk fails every write."""
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + _SECONDS_BETWEEN_REPORTS
            _log.error(loss, extra={"folder": str(self.path), "reason": first_line(error)})

    def _remove_oldest(self, most_bytes: int) -> None:
        """Predictions are named for their first request, and feedback for a time after its last
        event. So a request's feedback outlasts the request, whose clicks would else turn into 0."""
        found = [*files_in(self.path / PREDICTIONS), *files_in(self.path / FEEDBACK)]
        own = [path for path in found if _OWN_NAME.fullmatch(path.name)]
        total = 0
        for place, path in enumerate(sorted(own, key=lambda path: path.name, reverse=True)):
            with suppress(FileNotFoundError):  # Another replica has removed it.
                total += path.stat().st_size
                if total > most_bytes and place > 0:
                    path.unlink()


class Draft:
    """A Parquet file that is being written. One thread uses it, and must publish or discard it."""

    def __init__(self, folder: LogFolder, kind: str, name: str, schema: pa.Schema) -> None:
        self.schema, self._folder, self._kind, self._name = schema, folder, kind, name
        self._rows = 0
        self._path, self._lock = folder.create(new_name() + ".draft")
        self._writer: pq.ParquetWriter | None = None

    @property
    def bytes(self) -> int:
        return self._path.stat().st_size

    def write(self, table: pa.Table) -> None:
        """Adds the table as one row group."""
        self._writer = self._writer or pq.ParquetWriter(
            self._path,
            self.schema,
            use_dictionary=[own.name for own in self.schema if pa.types.is_string(own.type)],
            write_statistics=_WITH_STATISTICS,
        )
        self._writer.write_table(table, row_group_size=len(table))
        self._rows += len(table)

    def publish(self) -> None:
        if self._writer:
            self._writer.close()
            self._folder.publish(self._path, self._kind, self._name, self._rows)

    def discard(self) -> None:
        """Frees whatever is left of the draft. Call it after `publish` too."""
        with suppress(OSError, pa.ArrowException):
            if self._writer:
                self._writer.close()
        with suppress(OSError), self._lock:
            self._path.unlink(missing_ok=True)


def add_feedback_file(folder: LogFolder, name: str, table: pa.Table) -> None:
    draft = Draft(folder, FEEDBACK, name, table.schema)
    try:
        draft.write(table)
        draft.publish()
    finally:
        draft.discard()
