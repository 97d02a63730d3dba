"""Sorts any number of rows by table and id in bounded memory, and keeps each id's last row."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from embserve.model.manifest import Manifest, TableInfo
from embserve.updates.file_format import PIECE_BYTES
from embserve.updates.rows import Rows


class RowSorter:
    """Divides each table's ids into buckets of at most PIECE_BYTES of rows.

    Rows that don't fit in memory are appended to their bucket's scratch file, in the order in which
    they came. Each bucket can then be merged by itself.
    """

    def __init__(self, manifest: Manifest, scratch: Callable[[], Path]) -> None:
        self._tables, self._scratch = manifest.all_tables, scratch
        self._held: dict[TableInfo, list[Rows]] = defaultdict(list)
        self._held_bytes = 0
        self._files: dict[TableInfo, dict[int, Path]] = defaultdict(dict)

    def add(self, rows: Rows) -> None:
        if self._held_bytes + rows.bytes > PIECE_BYTES:
            self._spill()
        self._held[rows.table].append(Rows(rows.table, rows.ids, rows.values))
        self._held_bytes += rows.bytes

    def __iter__(self) -> Iterator[Rows]:
        """Yields the rows a bucket at a time, and deletes the scratch files."""
        if not self._files:
            yield from (Rows.merged(self._held[t]) for t in self._tables if t in self._held)
            return
        self._spill()
        for table in self._tables:
            for bucket, path in sorted(self._files[table].items()):
                yield _merged(table, bucket, path)
                path.unlink()

    def _spill(self) -> None:
        while self._held:
            table, parts = self._held.popitem()
            rows = Rows.merged(parts)
            records = np.empty(len(rows.ids), _record_type(table))
            records["id"], records["values"] = rows.ids, rows.values
            buckets, starts = np.unique(rows.ids // _bucket_rows(table), return_index=True)
            spans = pairwise([*starts, len(records)])
            for bucket, (start, stop) in zip(buckets.tolist(), spans, strict=True):
                path = self._scratch() / f"sorting-{self._tables.index(table)}-{bucket}"
                with self._files[table].setdefault(bucket, path).open("ab") as file:
                    file.write(records[start:stop].data)
        self._held_bytes = 0


def _merged(table: TableInfo, bucket: int, path: Path) -> Rows:
    count = _bucket_rows(table)
    values, is_set = np.empty((count, table.dim), np.float32), np.zeros(count, np.bool_)
    with path.open("rb") as file:
        while len(records := np.fromfile(file, _record_type(table), count)):
            places, from_end = np.unique(records["id"][::-1] % count, return_index=True)
            values[places], is_set[places] = records["values"][len(records) - 1 - from_end], True
    return Rows(table, np.flatnonzero(is_set) + bucket * count, values[is_set])


def _record_type(table: TableInfo) -> np.dtype[Any]:
    return np.dtype([("id", np.int64), ("values", np.float32, (table.dim,))])


def _bucket_rows(table: TableInfo) -> int:
    return max(1, PIECE_BYTES // _record_type(table).itemsize)
