"""The rows that a shard holds of one version."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

from embserve import _native
from embserve.cluster.messages import Assignment
from embserve.cluster.plan import checksums_of
from embserve.cluster.row_search import SliceIndex
from embserve.errors import ErrorKind, ModelError, RequestError
from embserve.storage.table_file import read_tables
from embserve.storage.version_folder import fingerprint
from embserve.tables import memory
from embserve.tables.lookup import Feature, Lookup
from embserve.updates.added import Added, row_counts
from embserve.updates.entry import Entry
from embserve.updates.log import UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.rows import Patch


class Part:
    """Any thread may call `answer` and `search`, but only one thread at a time may call `catch_up`.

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
        version, stage, slices = assignment.version, assignment.stage, assignment.slices
        self._threads, self._stage_name = threads, stage
        rows = {each.table.name: each.rows for each in slices}
        _require_same_files(assignment)
        if checksums_of(version / stage, slices, on_progress) != assignment.checksums:
            raise ModelError(f"its rows in {version} are corrupt: their checksum has changed")
        whole, to_map = [each.table for each in slices], rows if mapped else ()
        may_grow = bool(assignment.manifest.stages[stage].vocabularies)
        tables = read_tables(version / stage, whole, to_map, rows, on_progress, may_grow)
        _require_same_files(assignment)
        # These go by the tables' names in the log.
        self._tables = {stage + name: tables[name] for name in rows}
        self._rows = {stage + each.table.name: each.open_rows for each in slices}
        self._counts = {name: table.rows for name, table in self._tables.items()}
        self._indexes: dict[str, SliceIndex] = {}
        self._plan_lookup()
        self._log = UpdateLog(version)
        self._reader = UpdateReader(self._log, assignment.manifest)
        self._pending: deque[tuple[int, Added, list[Patch]]] = deque()
        self._using = threading.Lock()
        self._applied: int | None = 0  # None while the tables hold part of an update.

    @property
    def updates(self) -> tuple[int, ...]:
        """The updates that a lookup may name: the applied one, and those that have been read."""
        # Without the lock, so that a heartbeat needn't wait for a lookup or a large update.
        read, applied = [number for number, *_ in self._pending.copy()], self._applied
        return () if applied is None else (applied, *(n for n in read if n > applied))

    def answer(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int, update: int
    ) -> tuple[bytes, int]:
        """Runs an order (see `csrc/cluster/order.h`). Returns the reply and its JSON's length."""
        with self._using:
            self._require(update)
            return _native.answer_order(self._lookup.plan, guard, body, json_bytes, self._threads)

    def search(self, body: bytes, update: int) -> bytes:
        """Searches this shard's rows of a table (see `row_search.py`)."""
        request = safetensors.numpy.load(body)
        name = self._stage_name + request["table"].tobytes().decode()
        with self._using:
            self._require(update)
            index = self._indexes.get(name)
            if not index or index.token != request["token"].tobytes():
                if "biases" not in request:
                    raise RequestError("it doesn't have that index", ErrorKind.CONFLICT)
                index = SliceIndex(self._tables[name], self._counts[name], request, self._threads)
                self._indexes[name] = index
            return index.answer(request)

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
            self._indexes.clear()
        self._change(entry.added, self._patches(entry, on_progress))
        self._applied = entry.number

    def _stage(self, on_progress: Callable[[], None], entry: Entry) -> None:
        patches = list(self._patches(entry, on_progress))
        for patch in patches:
            table = self._tables[patch.table]
            patch.within(range(table.rows)).prefetch(table)
        self._pending.append((entry.number, entry.added, patches))

    def _patches(self, entry: Entry, on_progress: Callable[[], None]) -> Iterator[Patch]:
        for rows in entry.rows(self._rows):
            yield rows.patch.within(self._rows[rows.table.name])
            on_progress()

    def _apply(self, update: int) -> None:
        while self._pending and self._pending[0][0] <= update:
            number, added, patches = self._pending[0]
            self._change(added, patches)
            self._applied = number
            self._pending.popleft()

    def _require(self, update: int) -> None:
        self._apply(update)
        if self._applied != update:
            raise RequestError(f"it doesn't have update {update}", ErrorKind.UNAVAILABLE)

    def _change(self, added: Added, patches: Iterable[Patch]) -> None:
        for name, count in row_counts(added).items():
            if name in self._rows and count - 1 in self._rows[name]:
                self._counts[name] = max(self._counts[name], count - self._rows[name].start)
                self._tables[name] = memory.grown(self._tables[name], self._counts[name])
                self._plan_lookup()
                self._follow(name, np.empty(0, np.int64))
        for patch in patches:
            patch.write_into(self._tables[patch.table])
            self._follow(patch.table, patch.ids)

    def _follow(self, name: str, changed: NDArray[np.int64]) -> None:
        if index := self._indexes.get(name):
            index.follow(self._tables[name], self._counts[name], changed)

    def _plan_lookup(self) -> None:
        features = [Feature(table, "sum") for table in self._tables.values()]
        self._lookup = Lookup(features, torch.device("cpu"))


def _require_same_files(assignment: Assignment) -> None:
    found, version = fingerprint(assignment.version), assignment.version
    if not found:
        raise ModelError(f"it can't read {version}: every node needs the repository at that path")
    if found != assignment.fingerprint:
        raise ModelError(f"the files in {version} aren't those that were loaded: load it again")
