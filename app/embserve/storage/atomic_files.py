"""Reading and writing a repository's files while other processes do the same."""

import errno
import logging
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from embserve.errors import ModelError

_log = logging.getLogger("embserve.storage")


class ReadOnlyError(ModelError):
    """This process may not write where a change would have to be stored."""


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
    """Always makes a new file, since what has that name may be a link to one in use."""
    path.unlink(missing_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)  # Or it would keep a full disk full.
        raise


def put(path: Path, text: str | None) -> None:
    """Replaces a small file in one step, or with None removes it."""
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
    """For the steps that follow a change which other processes can see already.

    The change stands whatever happens here, so its caller must not be told that it failed.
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


def confine(path: Path, *homes: Path) -> Path:
    """Refuses a link that leads out of all the homes, and a pipe or device, which could block.

    The folder that holds `path` must be known to lie in one of them.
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
