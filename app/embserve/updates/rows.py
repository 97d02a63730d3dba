"""Validates and encodes new rows for a model's tables, and writes them into loaded tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embserve.errors import ErrorKind, RequestError, suggest
from embserve.model.manifest import QUERY, Manifest, TableInfo
from embserve.model.staging import stage
from embserve.model.tensors import Strings
from embserve.tables.rows import RowType, Table, encode_rows


@dataclass(frozen=True)
class Patch:
    """Some rows of one table, in the table's row type."""

    table: str
    ids: NDArray[np.int64]
    encoded: NDArray[np.uint8]

    def within(self, held: range) -> "Patch":
        """Returns the part for a slice of the table, with ids that count from the slice's start."""
        kept = (self.ids >= held.start) & (self.ids < held.stop)
        return Patch(self.table, self.ids[kept] - held.start, self.encoded[kept])

    def prefetch(self, table: Table) -> None:
        """Pages in the old rows of a mapped table, so that lookups aren't paused for disk reads."""
        if table.data.is_cpu:
            table.data.numpy().take(self.ids, axis=0)

    def write_into(self, table: Table) -> None:
        """Overwrites the table's rows. The caller must keep lookups out of the table meanwhile."""
        data = table.data
        if data.is_cpu:
            data.numpy()[self.ids] = self.encoded  # NumPy copies whole rows; torch, single bytes.
            return
        ids, encoded = (torch.from_numpy(part).to(data.device) for part in (self.ids, self.encoded))
        data.index_copy_(0, ids, encoded)
        # Lookups run on other streams, which don't wait for this one.
        torch.cuda.current_stream(data.device).synchronize()


@dataclass(frozen=True)
class Rows:
    """Some rows of one table, as floats. Their ids are distinct and in range."""

    table: TableInfo
    ids: NDArray[np.int64]
    values: NDArray[np.float32]

    @staticmethod
    def merged(parts: Sequence["Rows"]) -> "Rows":
        """Joins parts of one table, and sorts the rows. If an id is repeated, its last row wins."""
        ids = np.concatenate([part.ids for part in parts])
        values = np.concatenate([part.values for part in parts])
        if (ids[1:] > ids[:-1]).all():
            return Rows(parts[0].table, ids, values)
        distinct, from_end = np.unique(ids[::-1], return_index=True)
        return Rows(parts[0].table, distinct, values[len(ids) - 1 - from_end])

    @property
    def bytes(self) -> int:
        return self.ids.nbytes + self.values.nbytes

    @cached_property
    def patch(self) -> Patch:
        """Raises ValueError for a value that the table can't hold."""
        return Patch(self.table.name, self.ids, _encoded(self.values, self.table.dtype))


def table_named(manifest: Manifest, name: str) -> str:
    """Returns the full name of a table. A composition's table needs its stage before its name only
    if another stage has a table of that name too."""
    own_stage = "" if not manifest.composition else "rank/" if manifest.query_stage else QUERY
    spellings = {}
    for table in manifest.all_tables:
        stage, own = manifest.stage_of(table.name)
        spellings[table.name] = (stage or own_stage) + own, own
    found = [full for full, own in spellings.items() if name in own]
    if len(found) > 1:
        choices = " or ".join(repr(spellings[full][0]) for full in found)
        raise RequestError(f"several stages have a table {name!r}: name {choices}")
    if not found:
        hint = suggest(name[:100], [own for own, _ in spellings.values()])
        raise RequestError(f"there is no table {name[:100]!r}; {hint}", ErrorKind.NOT_FOUND)
    return found[0]


def checked_rows(
    manifest: Manifest, table: str, ids: Any, rows: Any, pushed: bool = False, grown_to: int = 0
) -> Rows:
    """Takes tensors, arrays or lists, and raises RequestError if they are invalid.

    `pushed` says that the update also renews the weights, which may hold a copy of the table.
    `grown_to` is the table's number of rows, if new keys have raised it.
    """
    known = {info.name: info for info in manifest.all_tables}
    if table not in known:
        message = f"there is no table {table[:100]!r}; {suggest(table[:100], known)}"
        raise RequestError(message, ErrorKind.NOT_FOUND)
    info = known[table]
    if info.copied_in_graph and not pushed:
        raise RequestError(
            f"the model also reads table {table!r} outside its lookups, where new rows wouldn't "
            "reach: send the whole model with `embserve.Publisher`, or import a new version"
        )
    numbers, values = _as_array("ids", ids), _as_array("rows", rows, as_floats=True)
    if numbers.shape == (0,) and values.size == 0:
        return Rows(info, np.empty(0, np.int64), np.empty((0, info.dim), np.float32))
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise RequestError("'ids' must be a flat array of whole numbers")
    if values.shape != (len(numbers), info.dim):
        raise RequestError(
            f"table {table!r} has width {info.dim}, so 'rows' must have the shape "
            f"[{len(numbers)}, {info.dim}], not {list(values.shape)}"
        )
    if len(outside := numbers[(numbers < 0) | (numbers >= max(info.rows, grown_to))]):
        raise RequestError(
            f"id {outside[0]} is out of range; table {table!r} has ids 0 to {info.rows - 1}"
        )
    checked = Rows(info, numbers.astype(np.int64), values)
    try:
        rising = np.sort(checked.patch.ids)
    except ValueError as error:
        raise RequestError(f"in the update of table {table!r}, {error}") from error
    return checked if (rising[1:] != rising[:-1]).all() else Rows.merged([checked])


def _as_array(name: str, value: Any, as_floats: bool = False) -> NDArray[Any]:
    """Avoids torch if possible: lookups evict its code from the CPU cache, so it runs slowly."""
    usual = np.float32 if as_floats else np.int64
    if type(value) is np.ndarray and value.dtype == usual and value.flags.carray:
        return value
    tensor = stage(name, value)
    if isinstance(tensor, Strings):
        raise RequestError(
            "'ids' are the numbers of rows, and 'rows' floats: send strings as 'keys'"
        )
    return (tensor.float() if as_floats or tensor.is_floating_point() else tensor).numpy()


def _encoded(values: NDArray[np.float32], dtype: RowType) -> NDArray[np.uint8]:
    if (dtype == "fp32" and np.isfinite(values).all()) or not len(values):
        return values.view(np.uint8)
    chunks = [chunk.numpy() for chunk in encode_rows(torch.from_numpy(values), dtype)]
    return np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
