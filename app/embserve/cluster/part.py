"""The rows that a shard holds of one version."""

import threading
from collections import deque
from collections.abc import Callable

import torch

from embserve import _native
from embserve.cluster.messages import Assignment
from embserve.cluster.plan import checksums_of
from embserve.errors import ErrorKind, ModelError, RequestError
from embserve.storage.table_file import read_tables
from embserve.storage.version_folder import fingerprint
from embserve.tables.lookup import Feature, Lookup
from embserve.updates.log import UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.rows import Rows, Update


class Part:
    """Any thread may call `answer`, but only one thread at a time may call `catch_up`.

    A row update is read ahead of time, and applied when a lookup or `catch_up` first names it. All
    shards therefore switch between the same two batches, and no batch waits for the disk.
    """

    def __init__(
        self,
        assignment: Assignment,
        mapped: bool,
        threads: int,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        version, slices = assignment.version, assignment.slices
        self._threads = threads
        self._rows = {each.table.name: each.rows for each in slices}
        _require_same_files(assignment)
        if checksums_of(version, slices, on_progress) != assignment.checksums:
            raise ModelError(f"its rows in {version} are corrupt: their checksum has changed")
        whole, to_map = [each.table for each in slices], self._rows if mapped else ()
        self._tables = read_tables(version, whole, to_map, self._rows, on_progress)
        _require_same_files(assignment)
        features = [Feature(self._tables[name], "sum") for name in self._rows]
        self._lookup = Lookup(features, torch.device("cpu"))
        self._log = UpdateLog(version)
        self._reader = UpdateReader(self._log, assignment.manifest)
        self._pending: deque[tuple[int, Update]] = deque()
        self._using = threading.Lock()
        self.prepared = self.applied = 0

    def answer(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int, update: int
    ) -> tuple[bytes, int]:
        """Runs an order (see `csrc/cluster/order.h`). Returns the reply and its JSON's length."""
        with self._using:
            self._apply(update)
            if self.applied < update:
                raise RequestError(f"it doesn't have update {update} yet", ErrorKind.UNAVAILABLE)
            return _native.answer_order(self._lookup.plan, guard, body, json_bytes, self._threads)

    def catch_up(self, prepared: int, applied: int) -> None:
        while True:
            with self._using:
                self._apply(applied)
            if self.prepared >= prepared:
                return
            self._read_next()

    def _read_next(self) -> None:
        if not (entry := self._reader.peek()):
            raise ModelError(f"it can't see {self._log.path(self.prepared + 1)}")
        # Skips an invalid update, as the front end does.
        own = {} if isinstance(entry.rows, RequestError) else self._own_rows(entry.rows)
        for name, rows in own.items():
            rows.prefetch(self._tables[name])
        self._pending.append((entry.number, own))
        self._reader.move_to(entry.number, entry.written_at)
        self.prepared = entry.number

    def _own_rows(self, update: Update) -> Update:
        own = {}
        for name in update.keys() & self._rows.keys():
            rows, held = update[name], self._rows[name]
            within = (rows.ids >= held.start) & (rows.ids < held.stop)
            ids = rows.ids[within] - held.start
            own[name] = Rows(ids, rows.values[within], rows.encoded[within])
        return own

    def _apply(self, update: int) -> None:
        """Applies updates up to `update`, or up to a later one that compaction merged it into."""
        while self.applied < update and self._pending:
            number, own = self._pending[0]
            for name, rows in own.items():
                rows.write_into(self._tables[name])
            self.applied = number
            self._pending.popleft()


def _require_same_files(assignment: Assignment) -> None:
    found, version = fingerprint(assignment.version), assignment.version
    if not found:
        raise ModelError(f"it can't read {version}: every node needs the repository at that path")
    if found != assignment.fingerprint:
        raise ModelError(f"the files in {version} aren't those that were loaded: load it again")
