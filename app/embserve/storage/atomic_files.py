"""Reads and writes a repository's files safely while other processes do the same."""

import errno
import fcntl
import logging
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from embserve.errors import ModelError

_log = logging.getLogger("embserve.storage")


class ReadOnlyError(ModelError):
    """A change can't be stored, because this process may not write to the folder."""


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
            message = f"{folder} is read-only: make the change where the repository is written"
            raise ReadOnlyError(message) from error
        raise ModelError(f"{folder} can't be written: {error.strerror}") from error


def write_synced(path: Path, content: bytes) -> None:
    """Writes and syncs a new file. An old one is unlinked, as it may be a link to a file in use."""
    path.unlink(missing_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)  # A partial file would keep a full disk full.
        raise


def put(path: Path, text: str | None) -> None:
    """Replaces a small file atomically. If `text` is None, removes the file."""
    with writing_in(path.parent):
        if text is not None:
            draft = path.with_name(f".{path.name}-{secrets.token_hex(8)}")
            write_synced(draft, text.encode())
            draft.replace(path)
        elif os.path.lexists(path):
            path.unlink(missing_ok=True)
        else:
            return
    with after_commit(path):
        sync(path.parent)


@contextmanager
def after_commit(path: Path) -> Iterator[None]:
    """Logs an OSError instead of raising it, for steps that follow an already visible change.

    The change stays in effect even if these steps fail, so the caller must not see a failure.
    """
    try:
        yield
    except OSError as error:
        _log.error(f"{path} is in place, but the disk then failed: {error.strerror}")


def sync(path: Path) -> None:
    """Makes a file's contents, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_lock(path: Path) -> BinaryIO:
    """Opens a lock file for writing, because only then does NFS share the lock between hosts."""
    return path.open("ab")


def is_unlocked(path: Path) -> bool:
    """Returns False if the lock file is held, or if that can't be found out."""
    with suppress(OSError), open_lock(path) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def read_into(memory: memoryview, descriptor: int, start: int, name: str) -> memoryview:
    """Fills `memory` from the byte `start` on. `name` stands for the file in the error."""
    done = 0
    while done < len(memory):
        if not (count := os.preadv(descriptor, [memory[done:]], start + done)):
            raise ModelError(f"{name} shrank while it was read")
        done += count
    return memory


def confine(path: Path, *homes: Path) -> Path:
    """Returns `path`, unless it links outside all `homes`, or is a pipe or device that could block.

    The caller must already know that the parent folder of `path` is inside one of the `homes`.
    """
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            real = Path(os.path.realpath(path))
            if not any(real.is_relative_to(home.resolve()) for home in homes):
                raise ModelError(f"{path.name} is a link that leads out of the model's folder")
            mode = real.stat().st_mode
    except FileNotFoundError:
        return path
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise ModelError(f"{path.name} is not a regular file")
    return path
