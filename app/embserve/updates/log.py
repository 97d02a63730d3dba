"""A version's `updates/` folder, which any number of processes write, follow and compact.

Files are numbered from 1 without gaps, and appear atomically. A merged file replaces every update
up to its own number. Only files below a merged file are deleted, lowest first. Readers take no
lock.

Writers record the last number that they acknowledged, so that losing the newest file is noticed. A
second copy of that record is outside `updates/`, so it survives restoring the folder from a backup.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from embserve.errors import ModelError
from embserve.storage import atomic_files
from embserve.storage.version_folder import UPDATES
from embserve.updates import file_format
from embserve.updates.file_format import Header, Segment, Update

_NAME = re.compile(r"([1-9][0-9]{0,17})\.safetensors")


class StalledError(ModelError):
    """An update is missing or unreadable. It may yet arrive, so later ones must wait for it."""

    def __init__(
        self,
        log: "UpdateLog",
        number: int,
        problem: str,
        cure: str | None = None,
        path: Path | None = None,
    ) -> None:
        self.number, self.problem = number, f"update {number} {problem}"
        cure = cure or f"give it up with `embserve compact {log.folder.parent} --skip-broken`"
        super().__init__(f"{self.problem}: put {path or log.path(number)} back, or {cure}")


class OvertakenError(Exception):
    """Another writer has appended since the update was made. Nothing was stored."""


class UpdateLog:
    def __init__(self, version: Path, version_id: str = "") -> None:
        """`version_id` is the manifest's id, which ties the files written here to their version."""
        self.version, self.version_id = version, version_id
        self.folder = version / UPDATES
        self._records = self.folder / ".last", version / ".last-update"

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.safetensors"

    def numbers(self) -> list[int]:
        """Returns the numbers of the existing update files, in ascending order."""
        try:
            names = os.listdir(self.folder)  # noqa: PTH208 (A Path for each takes 20 times as long.)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)

    def acknowledged(self) -> int:
        """Returns the highest number recorded. A writer records it only after storing the file."""
        return max(map(_read_number, self._records))

    def newest(self) -> int:
        """Returns the highest number that a file has, or that has been acknowledged."""
        return max([self.acknowledged(), *self.numbers()])

    def append(self, update: Update, after: int = 0, directly: bool = False) -> tuple[int, int]:
        """Durably stores an update, numbered above `after`. Returns its number and `written_at`.

        An update that depends on all those before it must follow `after` `directly`. If this
        raises, nothing was stored.
        """
        written_at, draft = time.time_ns(), self.folder / ".appending"
        content, _ = file_format.encode(update, written_at, self.version_id)
        with self.appending():
            number = max(after, self.acknowledged())
            if not self.path(number).exists():
                highest = max(self.numbers(), default=0)
                if highest < number:
                    raise StalledError(self, number, "is missing")
                number = highest
            atomic_files.write_synced(draft, content)
            number += 1
            while not (directly and number > after + 1) and not _link(draft, self.path(number)):
                number += 1
            if directly and number > after + 1:
                draft.unlink()
                raise OvertakenError
            with atomic_files.after_commit(self.path(number)):
                atomic_files.sync(self.folder)
                self._record(number)
                draft.unlink()
        return number, written_at

    def start_over(self, whole: Update) -> int:
        """Appends an update that replaces every earlier one, even those that are lost."""
        draft = self.folder / ".merging"
        content, _ = file_format.encode(whole, time.time_ns(), self.version_id, merged=True)
        with self.compacting():
            atomic_files.write_synced(draft, content)
            with self.appending():
                number = self.newest() + 1
                draft.replace(self.path(number))
                atomic_files.sync(self.folder)
                self._record(number, synced=True)
            self._remove_below(number)
        return number

    def appending(self) -> AbstractContextManager[None]:
        return self._locked(".last")

    def compacting(self) -> AbstractContextManager[None]:
        return self._locked(".compaction")

    def replace_up_to(self, number: int, merged: Update, written_at: int) -> None:
        """Replaces all updates up to `number` with one file. The caller must hold `compacting`."""
        draft = self.folder / ".merging"
        content, _ = file_format.encode(merged, written_at, self.version_id, merged=True)
        atomic_files.write_synced(draft, content)
        draft.replace(self.path(number))
        atomic_files.sync(self.folder)
        # Record the number first, so that no writer reuses a number that is deleted below.
        with self.appending():
            self._record(max(number, self.acknowledged()), synced=True)
        self._remove_below(number)

    def _remove_below(self, number: int) -> None:
        for older in self.numbers():
            if older < number:
                self.path(older).unlink(missing_ok=True)

    def open(self, number: int) -> BinaryIO:
        atomic_files.confine(self.folder, self.version)
        return atomic_files.confine(self.path(number), self.version).open("rb")

    def open_segment(self, segment: Segment) -> BinaryIO:
        atomic_files.confine(self.folder / segment.folder, self.version)
        return atomic_files.confine(self.folder / segment.file, self.version).open("rb")

    def header(self, number: int) -> Header | None:
        """Returns None if the file is gone or unreadable."""
        with suppress(ModelError, OSError), self.open(number) as file:
            return file_format.read_header(file)[0]
        return None

    def _record(self, number: int, synced: bool = False) -> None:
        for path in self._records:
            with _opened(path, os.O_RDWR | os.O_CREAT) as descriptor:
                os.pwrite(descriptor, b"%018d\n" % number, 0)
                if synced:
                    os.fsync(descriptor)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        """Holds an exclusive file lock, which the kernel releases if this process is killed."""
        with atomic_files.writing_in(self.version):
            if not atomic_files.confine(self.folder, self.version).is_dir():
                self.folder.mkdir(exist_ok=True)
                atomic_files.sync(self.version)
            with _opened(self.folder / name, os.O_RDWR | os.O_CREAT) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _link(draft: Path, path: Path) -> bool:
    """Returns False if `path` exists. A rename could overwrite a file written without the lock."""
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    return True


def _read_number(path: Path) -> int:
    with suppress(OSError), _opened(path, os.O_RDONLY) as descriptor:
        text = os.pread(descriptor, 18, 0)
        return int(text) if text.isdigit() else 0
    return 0
