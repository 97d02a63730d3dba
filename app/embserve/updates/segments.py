"""Writes the rows of a large update as bounded files, in a folder beside the log's own files.

The update's own file lists its segments, so they count only once that file is in the log. A writer
locks its folder until then. Compaction deletes each folder that is neither listed nor locked.
"""

import fcntl
import secrets
import shutil
import time
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO, Self

from embserve.storage import atomic_files
from embserve.updates import file_format
from embserve.updates.file_format import PIECE_BYTES, SEGMENT_FOLDER, Segment, Update
from embserve.updates.log import UpdateLog
from embserve.updates.rows import Rows

_LOCK = ".lock"


class SegmentWriter:
    """Collects an update's rows in bounded memory. Leave its `with` block after the append."""

    def __init__(self, log: UpdateLog) -> None:
        self._log, self._folder = log, log.folder / f"segments-{secrets.token_hex(8)}"
        self._lock: BinaryIO | None = None
        self._held: dict[str, list[Rows]] = defaultdict(list)
        self._held_bytes = 0
        self._segments: list[Segment] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        if self._lock:
            self._lock.close()

    @property
    def folder(self) -> Path:
        """The writer's folder. It is made on first use, since a small update needs none."""
        if not self._lock:
            with self._log.appending():
                self._folder.mkdir()
                self._lock = atomic_files.open_lock(self._folder / _LOCK)
                fcntl.flock(self._lock, fcntl.LOCK_EX)
        return self._folder

    def add(self, rows: Rows) -> None:
        """Takes at most about PIECE_BYTES of rows."""
        if self._held_bytes and self._held_bytes + rows.bytes > PIECE_BYTES:
            self._write()
        if len(rows.ids):
            self._held[rows.table.name].append(rows)
            self._held_bytes += rows.bytes

    def finish(self, most_bytes: int = PIECE_BYTES) -> Update:
        """Returns an update that holds its rows itself, if they take at most `most_bytes`."""
        if not self._segments and self._held_bytes <= most_bytes:
            return Update(self._take())
        if self._held_bytes:
            self._write()
        with atomic_files.writing_in(self._folder):
            atomic_files.sync(self._folder)
            atomic_files.sync(self._log.folder)
        return Update(segments=self._segments)

    def discard(self) -> None:
        """Deletes the segments. Call it only if it is certain that no update lists them."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _take(self) -> list[Rows]:
        held, self._held, self._held_bytes = self._held, defaultdict(list), 0
        return [Rows.merged(parts) for parts in held.values()]

    def _write(self) -> None:
        rows = self._take()
        update = Update(rows, pushed=True)
        content, crc32 = file_format.encode(update, time.time_ns(), self._log.version_id)
        spans = {own.table.name: (int(own.ids[0]), int(own.ids[-1])) for own in rows}
        count = sum(len(own.ids) for own in rows)
        segment = Segment(self.folder.name, len(self._segments), crc32, count, spans)
        with atomic_files.writing_in(self._folder):
            atomic_files.write_synced(self._log.folder / segment.file, content)
        self._segments.append(segment)


def remove_unlisted(log: UpdateLog) -> None:
    """Deletes the segments of merged updates and of killed writers. Hold `log.compacting()`."""
    with log.appending():
        headers = [log.header(number) for number in log.numbers()]
        listed = {folder for header in headers if header for folder in header.folders}
        folders = [path for path in log.folder.iterdir() if SEGMENT_FOLDER.fullmatch(path.name)]
        unlisted = [path for path in folders if path.name not in listed]
        unused = [path for path in unlisted if atomic_files.is_unlocked(path / _LOCK)]
    # An unreadable update may list any folder.
    for path in unused if all(headers) else ():
        shutil.rmtree(path, ignore_errors=True)
