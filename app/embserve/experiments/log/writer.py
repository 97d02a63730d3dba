"""The thread that drains the native queue of replies into files of predictions."""

import time
from datetime import UTC, datetime

from embserve import _native
from embserve.experiments.log.columns import Columns, Kind
from embserve.experiments.log.folder import Draft, LogFolder, new_name
from embserve.experiments.log.format import PREDICTIONS
from embserve.experiments.log.journal import Journal
from embserve.machine import wake_without_interrupting

_LARGEST_FILE_BYTES = 256 << 20
# Under --log-max-bytes, removing the oldest file takes about this part of the log at most.
_FEWEST_FILES = 8


class _OpenFile:
    def __init__(self, folder: LogFolder, columns: dict[str, Kind], earliest_ns: int) -> None:
        name = new_name(datetime.fromtimestamp(earliest_ns / 1e9, UTC))
        self.draft = Draft(folder, PREDICTIONS, name)
        fields = [(name, *kind) for name, kind in columns.items()]
        self.places = {name: place for place, name in enumerate(columns)}
        self.parquet = _native.ParquetFile(self.draft.file.fileno(), fields)
        self.requests = self.rows = 0


class PredictionWriter:
    """Only the thread in `run` changes it. Any thread may read `dropped`."""

    def __init__(
        self,
        folder: LogFolder,
        queue: _native.LogQueue,
        columns: Columns,
        journal: Journal,
        seconds: float,
    ) -> None:
        self.dropped = 0  # The requests that were lost to the disk.
        self._folder, self._queue, self._columns = folder, queue, columns
        self._journal, self._seconds = journal, seconds
        share = (folder.most_bytes or _LARGEST_FILE_BYTES * _FEWEST_FILES) // _FEWEST_FILES
        self._file_bytes = min(share, _LARGEST_FILE_BYTES)
        self._file: _OpenFile | None = None

    def run(self) -> None:
        """Returns once the queue has been closed, and all that it held is in files."""
        wake_without_interrupting()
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
            # The labels go first, because predictions without theirs would count as not clicked.
            if labels := table.labels:
                self._journal.keep_overdue(labels).result()
            names = self._columns.enter(table.form)
            if self._file and not self._file.places.keys() >= set(names):
                self._end_file()
            file = self._file or _OpenFile(self._folder, self._columns.all(), table.earliest_ns)
            self._file = file
            table.write_to(file.parquet, [file.places[name] for name in names])
        except Exception as error:
            self.dropped += table.requests
            self._lose_file(error)
            return
        file.requests, file.rows = file.requests + table.requests, file.rows + table.rows
        if file.parquet.size >= self._file_bytes:
            self._end_file()

    def _end_file(self) -> None:
        if file := self._file:
            try:
                file.parquet.finish()
                file.draft.publish(file.rows)
            except Exception as error:
                self._lose_file(error)
            file.draft.close()
            self._file = None
        try:
            self._folder.tidy()
        except OSError as error:
            self._folder.report("the log's old files can't be removed", error)

    def _lose_file(self, error: Exception) -> None:
        self._folder.report("predictions can't be written, and are dropped", error)
        if file := self._file:
            file.draft.close()
            self.dropped, self._file = self.dropped + file.requests, None
