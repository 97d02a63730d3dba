"""Validates and encodes new rows for a model's tables, and writes them into loaded tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embserve.errors import ErrorKind, RequestError, suggest
from embserve.model.manifest import Manifest
from embserve.model.staging import stage
from embserve.model.tensors import Strings
from embserve.tables.rows import RowType, Table, encode_rows


@dataclass(frozen=True)
class Rows:
    """One table's part of an update. Its ids are distinct and in range, and in no order."""

    ids: NDArray[np.int64]
    values: NDArray[np.float32]
    encoded: NDArray[np.uint8]  # The same rows in the table's row type.

    @staticmethod
    def latest(ids: NDArray[np.int64], values: NDArray[Any], encoded: NDArray[Any]) -> "Rows":
        """Removes duplicates. If an id is repeated, its last row is kept."""
        rising = np.sort(ids)
        if (rising[1:] != rising[:-1]).all():
            return Rows(ids, values, encoded)
        distinct, from_end = np.unique(ids[::-1], return_index=True)
        kept = len(ids) - 1 - from_end
        return Rows(distinct, values[kept], encoded[kept])

    @staticmethod
    def merged(parts: Sequence["Rows"]) -> "Rows":
        columns = zip(*((part.ids, part.values, part.encoded) for part in parts), strict=True)
        return Rows.latest(*map(np.concatenate, columns))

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


# Maps a table's name to its new rows.
Update = dict[str, Rows]


def checked_update(manifest: Manifest, table: str, ids: Any, rows: Any) -> Update:
    """Builds an update from tensors, arrays or lists. Raises RequestError if they are invalid."""
    known = {info.name: info for info in manifest.tables}
    if table not in known:
        message = f"there is no table {table[:100]!r}; {suggest(table[:100], known)}"
        raise RequestError(message, ErrorKind.NOT_FOUND)
    info = known[table]
    if info.copied_in_graph:
        raise RequestError(
            f"the model also reads table {table!r} outside its lookups, where an update wouldn't "
            "reach: import a new version instead"
        )
    numbers, values = _as_array("ids", ids), _as_array("rows", rows, as_floats=True)
    if numbers.shape == (0,) and values.size == 0:
        return {}
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise RequestError("'ids' must be a flat array of whole numbers")
    if values.shape != (len(numbers), info.dim):
        raise RequestError(
            f"table {table!r} has width {info.dim}, so 'rows' must have the shape "
            f"[{len(numbers)}, {info.dim}], not {list(values.shape)}"
        )
    if len(outside := numbers[(numbers < 0) | (numbers >= info.rows)]):
        raise RequestError(
            f"id {outside[0]} is out of range; table {table!r} has ids 0 to {info.rows - 1}"
        )
    try:
        encoded = _encoded(values, info.dtype)
    except ValueError as error:
        raise RequestError(f"in the update of table {table!r}, {error}") from error
    return {table: Rows.latest(numbers.astype(np.int64), values, encoded)}


def _as_array(name: str, value: Any, as_floats: bool = False) -> NDArray[Any]:
    """Avoids torch if possible: lookups evict its code from the CPU cache, so it runs slowly."""
    usual = np.float32 if as_floats else np.int64
    if type(value) is np.ndarray and value.dtype == usual and value.flags.carray:
        return value
    tensor = stage(name, value)
    if isinstance(tensor, Strings):
        raise RequestError("'ids' are the numbers of rows, and 'rows' floats: send no strings")
    return (tensor.float() if as_floats or tensor.is_floating_point() else tensor).numpy()


def _encoded(values: NDArray[np.float32], dtype: RowType) -> NDArray[np.uint8]:
    if dtype == "fp32" and np.isfinite(values).all():
        return values.view(np.uint8)
    chunks = [chunk.numpy() for chunk in encode_rows(torch.from_numpy(values), dtype)]
    return np.concatenate(chunks) if len(chunks) > 1 else chunks[0]
