"""Adds a version to a model's folder atomically, so that servers never see a partial version."""

import errno
import fcntl
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from embserve.errors import ModelError
from embserve.storage import atomic_files, version_folder
from embserve.storage.survey import holds_versions

_PREFIX = ".importing-"
_LOCK = "lock"
_SECONDS_TO_LOCK = 60


def require_model_folder(out: Path) -> None:
    """Raises ModelError if the user named a repository or a version instead of a model's folder."""
    if (out / version_folder.MANIFEST).exists() or (
        out.name.isdecimal() and holds_versions(out.absolute().parent) and not holds_versions(out)
    ):
        raise ModelError(
            f"{out} names a version, which the import numbers itself: name the model's folder, "
            f"{out.absolute().parent}"
        )
    for path in sorted(out.iterdir()) if out.is_dir() else ():
        with suppress(PermissionError):
            if not path.name.startswith(".") and holds_versions(path):
                raise ModelError(
                    f"{out} is a repository, which holds the model {path.name!r}: add the model's "
                    f"name, as in {out / 'NAME'}"
                )


@contextmanager
def draft_in(out: Path, needed_bytes: int) -> Iterator[Path]:
    """Yields a temporary folder that servers ignore. Afterwards removes it, along with any parent
    folders that were created for it and are still empty."""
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
            atomic_files.open_lock(Path(holder, _LOCK)) as lock,
        ):
            with suppress(OSError):  # The file system may not support locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            draft = Path(holder) / "version"
            draft.mkdir()  # Unlike its private parent, this folder has the usual permissions.
            yield draft
    except OSError as error:
        raise ModelError(f"no version can be written in {out}: {error.strerror}") from error
    finally:
        for path in made:
            with suppress(OSError):  # The folder holds the new version, or another import's draft.
                path.rmdir()


def publish(draft: Path, out: Path) -> Path:
    """Syncs the draft to disk, renames it to the next version number, and returns the new path."""
    for path in [*draft.rglob("*"), draft]:
        atomic_files.sync(path)
    while True:  # Retries if another import takes the number first.
        version = out / str(max(version_folder.versions(out), default=0) + 1)
        try:
            draft.rename(version)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        else:
            with atomic_files.after_commit(version):
                atomic_files.sync(out)
            return version


def _remove_abandoned(out: Path) -> None:
    """Deletes the drafts of killed imports. A running import holds the lock on its draft."""
    for holder in out.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            is_old = time.time() - holder.stat().st_mtime > _SECONDS_TO_LOCK
            if is_old and atomic_files.is_unlocked(holder / _LOCK):
                shutil.rmtree(holder)
