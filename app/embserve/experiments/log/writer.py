"""The thread that drains the native queue of replies into files of predictions."""

import time

import pyarrow as pa
import pyarrow.compute as pc

from embserve import _native
from embserve.experiments.log.columns import Columns, labels_in, table_of
from embserve.experiments.log.folder import Draft, LogFolder, add_feedback_file, new_name
from embserve.experiments.log.format import PREDICTIONS, TIME

_LARGEST_FILE_BYTES = 256 << 20
# Under --log-max-bytes, removing the oldest file takes about this part of the log at most.
_FEWEST_FILES = 8
_MOST_LABELS_WAITING = 1 << 18


class PredictionWriter:
    """Only the thread in `run` changes it. Any thread may read `dropped`."""

    def __init__(
        self, folder: LogFolder, queue: _native.LogQueue, columns: Columns, seconds: float
    ) -> None:
        self.dropped = 0  # The requests that were lost to the disk.
        self._folder, self._queue, self._columns, self._seconds = folder, queue, columns, seconds
        share = (folder.most_bytes or _LARGEST_FILE_BYTES * _FEWEST_FILES) // _FEWEST_FILES
        self._file_bytes = min(share, _LARGEST_FILE_BYTES)
        self._draft: Draft | None = None
        self._requests = 0  # Those in the draft.
        self._labels: list[pa.Table] = []

    def run(self) -> None:
        """Returns once the queue has been closed, and all that it held is in files."""
        due = time.monotonic() + self._seconds
        while not self._queue.has_ended:
            tables = self._queue.take(max(due - time.monotonic(), 0))
            if is_due := time.monotonic() >= due:
                due = time.monotonic() + self._seconds
            for table in tables:
                self._add(table)
            if is_due:
                self._end_file()
        self._end_file()

    def _add(self, table: _native.LogTable) -> None:
        try:
            arrays = self._columns.arrays_of(table)
            schema = self._columns.schema()
            if self._draft and self._draft.schema != schema:
                self._end_file()
            if not self._draft:
                name = new_name(pc.min(arrays["time"]).cast(TIME).as_py())
                self._draft = Draft(self._folder, PREDICTIONS, name, schema)
            self._draft.write(table_of(arrays, schema))
            self._labels += filter(None, [labels_in(arrays)])
            is_full = self._draft.bytes >= self._file_bytes
        except Exception as error:
            self._requests += table.requests
            self._lose_file(error)
            return
        self._requests += table.requests
        if is_full or sum(map(len, self._labels)) >= _MOST_LABELS_WAITING:
            self._end_file()

    def _end_file(self) -> None:
        try:
            # The labels go first, because predictions without theirs would count as not clicked.
            if self._labels:
                add_feedback_file(self._folder, new_name(), pa.concat_tables(self._labels))
            if self._draft:
                self._draft.publish()
        except Exception as error:
            self._lose_file(error)
        self._forget_file()
        try:
            self._folder.tidy()
        except OSError as error:
            self._folder.report("the log's old files can't be removed", error)

    def _lose_file(self, error: Exception) -> None:
        self.dropped += self._requests
        self._folder.report("predictions can't be written, and are dropped", error)
        self._forget_file()

    def _forget_file(self) -> None:
        if self._draft:
            self._draft.discard()
        self._draft, self._requests, self._labels = None, 0, []
