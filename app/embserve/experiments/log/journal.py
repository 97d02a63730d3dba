"""Keeps feedback on the disk from before its receipt is sent until it is in a Parquet file.

Parquet can't be appended to. So each event is first appended to a journal of JSON lines, with one
sync for all the events that waited together. A journal is later closed by a rename, and turned into
a file of feedback. Any replica closes a journal whose owner has been killed.
"""

import json
import os
import queue
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.json

from embserve.experiments.log.event import Event
from embserve.experiments.log.folder import LogFolder, add_feedback_file, new_name
from embserve.experiments.log.format import FEEDBACK_FIELDS
from embserve.storage import atomic_files

_MOST_WAITING = 4096
_LARGEST_JOURNAL_BYTES = 32 << 20
_SECONDS_BETWEEN_TRIES = 1
_AS_WRITTEN = FEEDBACK_FIELDS.set(1, pa.field("time", pa.int64()))

_Waiting = tuple[bytes, Future[None]]


class Journal:
    """Any thread may call `keep` and `close`. The rest runs on the thread in `run`."""

    def __init__(self, folder: LogFolder, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        self._waiting: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()
        self._open: tuple[Path, BinaryIO] | None = None
        # While journals can't be turned into files, new feedback is refused with this error.
        self._trouble: Exception | None = None

    def keep(self, request_id: str, events: Iterable[Event]) -> Future[None]:
        """The future succeeds once the events are on the disk. A cancelled one may keep them."""
        kept = Future[None]()
        if self._waiting.qsize() >= _MOST_WAITING:
            kept.set_exception(TimeoutError())
            return kept
        common = {"request_id": request_id, "time": time.time_ns() // 1000}
        lines = "".join(json.dumps(common | event._asdict()) + "\n" for event in events)
        self._waiting.put((lines.encode(), kept))
        return kept

    def close(self) -> None:
        self._waiting.put(None)

    def run(self) -> None:
        is_closed = False
        while not is_closed:
            self._publish()
            due = time.monotonic() + (_SECONDS_BETWEEN_TRIES if self._trouble else self._seconds)
            size = 0
            while not is_closed and size < _LARGEST_JOURNAL_BYTES and time.monotonic() < due:
                group = self._take_group(due)
                is_closed = None in group
                size += self._commit([waiting for waiting in group if waiting])
        self._publish()

    def _take_group(self, due: float) -> list[_Waiting | None]:
        try:
            first = self._waiting.get(timeout=max(due - time.monotonic(), 0))
        except queue.Empty:
            return []
        return [first, *(self._waiting.get() for _ in range(self._waiting.qsize()))]

    def _commit(self, group: list[_Waiting]) -> int:
        group = [(lines, kept) for lines, kept in group if kept.set_running_or_notify_cancel()]
        content, error = b"".join(lines for lines, _ in group), self._trouble
        if content and not error:
            try:
                self._append(content)
            except OSError as raised:
                self._folder.report("feedback can't be written, and is refused", error := raised)
                self._close_journal()  # Its last line may be torn, so no other may follow that.
        for _, kept in group:
            kept.set_exception(error) if error else kept.set_result(None)
        return len(content)

    def _append(self, content: bytes) -> None:
        if not self._open:
            self._open = self._folder.create(new_name() + ".journal")
            atomic_files.sync(self._folder.pending)
        (path, file), left = self._open, memoryview(content)
        while left:
            left = left[file.write(left) :]
        os.fsync(file.fileno())
        # Another replica may have taken the journal over, or someone has deleted the folder.
        if not os.path.samestat(path.stat(), os.fstat(file.fileno())):
            raise FileNotFoundError(f"{path} has been replaced")

    def _close_journal(self) -> None:
        if self._open:
            (path, file), self._open = self._open, None
            with suppress(OSError), file:  # If the rename fails, the journal counts as abandoned.
                _rename_as_closed(path)

    def _publish(self) -> None:
        self._close_journal()
        try:
            for path in self._folder.pending.glob("*.journal"):
                with suppress(FileNotFoundError):  # Another replica was quicker.
                    if atomic_files.is_unlocked(path):
                        _rename_as_closed(path)
            for path in self._folder.pending.glob("*.closed"):
                self._convert(path)
            self._trouble = None
        except Exception as error:
            self._folder.report("feedback can't be written, and is refused", error)
            self._trouble = error.with_traceback(None)

    def _convert(self, journal: Path) -> None:
        """The file takes the journal's name, so converting one twice gives only one file."""
        try:
            content = journal.read_bytes()
        except FileNotFoundError:
            return
        # No receipt was sent for a torn line, or for what follows the zeros that a crash can leave.
        content = content.partition(b"\0")[0].rpartition(b"\n")[0]
        if content:
            options = pyarrow.json.ParseOptions(explicit_schema=_AS_WRITTEN)
            at_once = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
            events = pyarrow.json.read_json(pa.BufferReader(content), at_once, options)
            add_feedback_file(self._folder, journal.stem, events.cast(FEEDBACK_FIELDS))
        journal.unlink(missing_ok=True)


def _rename_as_closed(journal: Path) -> None:
    journal.rename(journal.with_name(new_name() + ".closed"))
