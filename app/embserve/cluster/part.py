"""The rows that a shard holds of one version."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import torch

from embserve import _native
from embserve.cluster.messages import Assignment
from embserve.cluster.plan import checksums_of
from embserve.errors import ErrorKind, ModelError, RequestError
from embserve.storage.table_file import read_tables
from embserve.storage.version_folder import fingerprint
from embserve.tables.lookup import Feature, Lookup
from embserve.updates.entry import Entry
from embserve.updates.log import UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.rows import Patch


class Part:
    """Any thread may call `answer`, but only one thread at a time may call `catch_up`.

    An update is read ahead of time, and applied when a lookup or `catch_up` first names it. All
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
        self._pending: deque[tuple[int, list[Patch]]] = deque()
        self._using = threading.Lock()
        self._applied: int | None = 0  # None while the tables hold part of an update.

    @property
    def updates(self) -> tuple[int, ...]:
        """The updates that a lookup may name: the applied one, and those that have been read."""
        # Without the lock, so that a heartbeat needn't wait for a lookup or a large update.
        read, applied = [number for number, _ in self._pending.copy()], self._applied
        return () if applied is None else (applied, *(n for n in read if n > applied))

    def answer(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int, update: int
    ) -> tuple[bytes, int]:
        """Runs an order (see `csrc/cluster/order.h`). Returns the reply and its JSON's length."""
        with self._using:
            self._apply(update)
            if self._applied != update:
                raise RequestError(f"it doesn't have update {update}", ErrorKind.UNAVAILABLE)
            return _native.answer_order(self._lookup.plan, guard, body, json_bytes, self._threads)

    def catch_up(
        self, prepared: int, applied: int, on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """May read past `prepared`, if compaction has merged that update into a later one."""
        while True:
            with self._using:
                self._apply(applied)
            if self._reader.last >= prepared:
                return
            # A part that is behind gets no lookups, so it can write rows as it reads them.
            take = self._write if self._reader.last < applied else self._stage
            if not self._reader.advance(partial(take, on_progress)):
                raise ModelError(f"it can't see {self._log.path(self._reader.last + 1)}")

    def _write(self, on_progress: Callable[[], None], entry: Entry) -> None:
        with self._using:
            self._applied = None
        for patch in self._patches(entry, on_progress):
            patch.write_into(self._tables[patch.table])
        self._applied = entry.number

    def _stage(self, on_progress: Callable[[], None], entry: Entry) -> None:
        patches = list(self._patches(entry, on_progress))
        for patch in patches:
            patch.prefetch(self._tables[patch.table])
        self._pending.append((entry.number, patches))

    def _patches(self, entry: Entry, on_progress: Callable[[], None]) -> Iterator[Patch]:
        for rows in entry.rows(self._rows):
            yield rows.patch.within(self._rows[rows.table.name])
            on_progress()

    def _apply(self, update: int) -> None:
        while self._pending and self._pending[0][0] <= update:
            number, patches = self._pending[0]
            for patch in patches:
                patch.write_into(self._tables[patch.table])
            self._applied = number
            self._pending.popleft()


def _require_same_files(assignment: Assignment) -> None:
    found, version = fingerprint(assignment.version), assignment.version
    if not found:
        raise ModelError(f"it can't read {version}: every node needs the repository at that path")
    if found != assignment.fingerprint:
        raise ModelError(f"the files in {version} aren't those that were loaded: load it again")
