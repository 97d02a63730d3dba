"""Adds files to a log's folder, which several replicas may share, and removes the oldest.

A file is written in `.pending/`, and is renamed into place once it is whole and on the disk.
"""

import fcntl
import logging
import os
import re
import secrets
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from embserve.errors import EmbserveError, first_line
from embserve.experiments.log.format import FEEDBACK, PREDICTIONS, files_in
from embserve.storage import atomic_files
from embserve.synchronized import Synchronized

_log = logging.getLogger("embserve.experiments")
_OWN_NAME = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{16}\.parquet")
_SECONDS_TO_LOCK = 5
_SECONDS_BETWEEN_REPORTS = 60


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
            Draft(self, PREDICTIONS, "").close()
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

    def count(self, kind: str, rows: int) -> None:
        self._rows.with_lock(lambda counts: counts.update({kind: counts[kind] + rows}))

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
    """A file that is being written. One thread uses it, and must close it."""

    def __init__(self, folder: LogFolder, kind: str, name: str) -> None:
        self._folder, self._kind, self._name = folder, kind, name
        self._path, self.file = folder.create(new_name() + ".draft")

    def publish(self, rows: int) -> None:
        os.fsync(self.file.fileno())
        home = self._folder.path / self._kind
        home.mkdir(exist_ok=True)
        self._path.replace(path := home / f"{self._name}.parquet")
        self._folder.count(self._kind, rows)
        with atomic_files.after_commit(path):
            atomic_files.sync(home)

    def close(self) -> None:
        """Removes the file, unless it has been published."""
        with suppress(OSError), self.file:
            self._path.unlink(missing_ok=True)
