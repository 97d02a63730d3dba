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
from contextlib import closing, suppress
from enum import IntEnum, auto
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from embserve.experiments.log.event import Event
from embserve.experiments.log.folder import Draft, LogFolder, new_name
from embserve.experiments.log.format import FEEDBACK, FEEDBACK_FIELDS
from embserve.storage import atomic_files

_MOST_WAITING = 4096
_LARGEST_JOURNAL_BYTES = 32 << 20
_SECONDS_BETWEEN_TRIES = 1
_AS_WRITTEN = FEEDBACK_FIELDS.set(1, pa.field("time", pa.int64()))

_Waiting = tuple[bytes, Future[None]]


class _Order(IntEnum):
    PUBLISH = auto()
    CLOSE = auto()


class Journal:
    """Any thread may call the public methods. The rest runs on the thread in `run`."""

    def __init__(self, folder: LogFolder, seconds: float) -> None:
        self._folder, self._seconds = folder, seconds
        self._waiting: queue.SimpleQueue[_Waiting | _Order] = queue.SimpleQueue()
        self._open: tuple[Path, BinaryIO] | None = None
        # While journals can't be turned into files, new feedback is refused with this error.
        self._trouble: Exception | None = None

    def keep(self, request_id: str, events: Iterable[Event]) -> Future[None]:
        """The future succeeds once the events are on the disk. A cancelled one may keep them."""
        common = {"request_id": request_id, "time": time.time_ns() // 1000}
        lines = "".join(json.dumps(common | event._asdict()) + "\n" for event in events)
        return self._queue(lines.encode())

    def keep_overdue(self, lines: bytes) -> Future[None]:
        """Keeps lines that have had their wait already, and so go into a file at once."""
        kept = self._queue(lines)
        self._waiting.put(_Order.PUBLISH)
        return kept

    def close(self) -> None:
        self._waiting.put(_Order.CLOSE)

    def run(self) -> None:
        order = _Order.PUBLISH
        while order is not _Order.CLOSE:
            self._publish()
            order = self._commit_until_due()
        self._publish()

    def _queue(self, lines: bytes) -> Future[None]:
        kept = Future[None]()
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put((lines, kept))
        else:
            kept.set_exception(TimeoutError("too much feedback waits for the disk"))
        return kept

    def _commit_until_due(self) -> _Order:
        due = time.monotonic() + (_SECONDS_BETWEEN_TRIES if self._trouble else self._seconds)
        size = 0
        while size < _LARGEST_JOURNAL_BYTES and time.monotonic() < due:
            group = self._take_group(due)
            size += self._commit([own for own in group if not isinstance(own, _Order)])
            if orders := [own for own in group if isinstance(own, _Order)]:
                return max(orders)
        return _Order.PUBLISH

    def _take_group(self, due: float) -> list[_Waiting | _Order]:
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
        path, file = self._open
        _write_all(file, content)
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
            pq.write_table(events.cast(FEEDBACK_FIELDS), encoded := pa.BufferOutputStream())
            with closing(Draft(self._folder, FEEDBACK, journal.stem)) as draft:
                _write_all(draft.file, encoded.getvalue())
                draft.publish(len(events))
        journal.unlink(missing_ok=True)


def _write_all(file: BinaryIO, content: bytes) -> None:
    left = memoryview(content)
    while left:
        left = left[file.write(left) :]


def _rename_as_closed(journal: Path) -> None:
    journal.rename(journal.with_name(new_name() + ".closed"))
