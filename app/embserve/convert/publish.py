"""Adds a version to a model's folder: whole, or not at all."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embserve.errors import ModelError
from embserve.model import folder

_PREFIX = ".importing-"
_SECONDS_TO_LOCK = 60


@contextmanager
def draft_in(out: Path, needed_bytes: int) -> Iterator[Path]:
    """A folder that servers ignore. Afterwards it is gone, with any folders made only for it."""
    made = [path for path in (out, *out.absolute().parents) if not path.exists()]
    try:
        out.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(out)
        if (free := shutil.disk_usage(out).free) < needed_bytes:
            raise ModelError(
                f"the tables need {needed_bytes:,} bytes, but the disk of {out} has {free:,} free"
            )
        with (
            tempfile.TemporaryDirectory(prefix=_PREFIX, dir=out) as holder,
            _opened(holder) as lock,
        ):
            with suppress(OSError):  # A file system without locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            draft = Path(holder) / "version"
            draft.mkdir()  # With the usual permissions, which the holder lacks.
            yield draft
    except OSError as error:
        raise ModelError(f"no version can be written in {out}: {error.strerror}") from error
    finally:
        for path in made:
            with suppress(OSError):  # It holds the new version, or another import's.
                path.rmdir()


def publish(draft: Path, out: Path) -> Path:
    """Makes the draft the next version, durably, and returns its folder."""
    for path in [*draft.rglob("*"), draft]:
        _sync(path)
    while True:
        version = out / str(max(folder.versions(out), default=0) + 1)
        try:
            draft.rename(version)
        except OSError as error:
            taken = error.errno in (errno.ENOTEMPTY, errno.EEXIST)  # By another import.
            if not taken:
                raise
        else:
            _sync(out)
            return version


def _remove_abandoned(out: Path) -> None:
    """An import that was killed leaves its draft, but no longer holds the lock on it."""
    for holder in out.glob(f"{_PREFIX}*"):
        with suppress(OSError), _opened(holder) as lock:
            if time.time() - holder.stat().st_mtime > _SECONDS_TO_LOCK:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(holder)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextmanager
def _opened(path: str | Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
