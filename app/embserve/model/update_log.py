"""A version's `updates/` folder, which any number of processes write, follow and compact.

Files count from 1, appear whole, and leave no gap. A merged file stands for every update up to its
own number. Only files below a merged one are removed, lowest first. Readers take no lock.
"""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError

from embserve.errors import ModelError, RequestError, first_line
from embserve.model import files
from embserve.model.folder import UPDATES
from embserve.model.manifest import Manifest
from embserve.model.update import Update, checked_update

_NAME = re.compile(r"([1-9][0-9]{0,17})\.safetensors")
_MERGED = {"merged": "true"}
_LARGEST_HEADER = 100 << 20
# Listing a long log is slow, and while its files are in order only finds that nothing is amiss.
_SECONDS_BETWEEN_LISTINGS = 5


class StalledError(ModelError):
    """An update is missing or unreadable. It may yet arrive, so later ones must wait for it."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(f"update {number} {problem}")
        self.number = number


class UpdateLog:
    def __init__(self, version: Path) -> None:
        self._version = version
        self.folder = version / UPDATES

    def path(self, number: int) -> Path:
        return self.folder / f"{number}.safetensors"

    def numbers(self) -> list[int]:
        """In rising order."""
        try:
            names = os.listdir(self.folder)  # noqa: PTH208 (A Path for each takes 20 times as long.)
        except FileNotFoundError:
            return []
        return sorted(int(found[1]) for found in map(_NAME.fullmatch, names) if found)

    def append(self, update: Update, after: int = 0) -> int:
        """Returns its number, which is above `after`, once it would outlast a power cut."""
        content, draft = _to_safetensors(update), self.folder / ".appending"
        with self._locked(".last") as last:
            number = max(after, _read_number(last))
            if not self.path(number).exists():
                number = max([number, *self.numbers()])
            files.write_synced(draft, content)
            number += 1
            while not _link(draft, self.path(number)):
                number += 1
            draft.unlink()
            files.sync_folder(self.folder)
            _write_number(last, number)
        return number

    @contextmanager
    def compacting(self) -> Iterator[None]:
        with self._locked(".compaction"):
            yield

    def replace_up_to(self, number: int, merged: Update) -> None:
        """While `compacting`."""
        draft = self.folder / ".merging"
        files.write_synced(draft, _to_safetensors(merged, _MERGED))
        draft.replace(self.path(number))
        files.sync_folder(self.folder)
        # From here on, no writer looks for a free number among those about to be removed.
        with self._locked(".last") as last:
            _write_number(last, max(number, _read_number(last)))
            os.fsync(last)
        for older in self.numbers():
            if older < number:
                self.path(older).unlink(missing_ok=True)

    def read(self, number: int) -> bytes:
        return self._confined(number).read_bytes()

    def is_merged(self, number: int) -> bool:
        try:
            with self._confined(number).open("rb") as file:
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(min(length, _LARGEST_HEADER)))
            return bool(_MERGED.items() <= header["__metadata__"].items())
        except (ModelError, OSError, ValueError, LookupError, TypeError, AttributeError):
            return False

    def _confined(self, number: int) -> Path:
        files.confine(self.folder, self._version)
        return files.confine(self.path(number), self._version)

    @contextmanager
    def _locked(self, name: str) -> Iterator[int]:
        """Yields an open file, whose lock the kernel lets go of however this process ends."""
        with files.writing_in(self._version):
            if not files.confine(self.folder, self._version).is_dir():
                self.folder.mkdir(exist_ok=True)
                files.sync_folder(self._version)
            descriptor = os.open(self.folder / name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                yield descriptor
            finally:
                os.close(descriptor)


class UpdateReader:
    """A place in a log. For one thread at a time."""

    def __init__(self, log: UpdateLog, manifest: Manifest) -> None:
        self._log, self._manifest = log, manifest
        self._next_listing = 0.0
        self.last = 0

    def __iter__(self) -> Iterator[tuple[int, Update | RequestError]]:
        """Each update after `last`, or why every reader rejects it. May raise `StalledError`.

        `last` passes an update only when the next is asked for, so one that failed comes again.
        """
        while (number := self._next_number()) is not None:
            try:
                tensors = safetensors.torch.load(self._log.read(number))
            except FileNotFoundError:
                continue  # It has just been merged into a later one.
            except (OSError, SafetensorError, ModelError, KeyError) as error:
                raise StalledError(number, f"can't be read: {first_line(error)}") from error
            update: Update | RequestError
            try:
                update = _from_tensors(self._manifest, tensors)
            except RequestError as error:
                update = error
            yield number, update
            self.last = number

    def _next_number(self) -> int | None:
        log, following = self._log, self.last + 1
        while not log.path(following).exists():
            # Since files go lowest first, `following` wasn't merged away if the last is there.
            if log.path(self.last).exists() and time.monotonic() < self._next_listing:
                return None
            later = [number for number in log.numbers() if number >= self.last]
            if not later and self.last:
                raise StalledError(self.last, "was applied, but its file is gone")
            later = [number for number in later if number > self.last]
            if not later:
                self._next_listing = time.monotonic() + _SECONDS_BETWEEN_LISTINGS
                return None
            if merged := next(filter(log.is_merged, later), None):
                return merged
            # Unless the folder changed while it was listed.
            if os.path.lexists(log.path(later[0])) and not log.path(following).exists():
                raise StalledError(following, f"is missing, though update {later[-1]} is there")
        return following


def _to_safetensors(update: Update, metadata: dict[str, str] | None = None) -> bytes:
    arrays: dict[str, NDArray[Any]] = {}
    for table, rows in update.items():
        arrays |= {f"{table}.ids": rows.ids, f"{table}.rows": rows.values}
    return safetensors.numpy.save(arrays, metadata)


def _from_tensors(manifest: Manifest, tensors: dict[str, torch.Tensor]) -> Update:
    """What a file of an update holds, checked as a request would be."""
    tables = sorted({name.rpartition(".")[0] for name in tensors})
    if set(tensors) != {f"{table}.{part}" for table in tables for part in ("ids", "rows")}:
        raise RequestError("its tensors must be pairs, named TABLE.ids and TABLE.rows")
    update: Update = {}
    for table in tables:
        update |= checked_update(manifest, table, tensors[f"{table}.ids"], tensors[f"{table}.rows"])
    return update


def _link(draft: Path, path: Path) -> bool:
    """Unlike a rename, this never replaces a file, not even of a writer that took no lock."""
    try:
        os.link(draft, path)
    except FileExistsError:
        return False
    return True


def _read_number(descriptor: int) -> int:
    text = os.pread(descriptor, 18, 0)
    return int(text) if text.isdigit() else 0


def _write_number(descriptor: int, number: int) -> None:
    os.pwrite(descriptor, b"%018d\n" % number, 0)
