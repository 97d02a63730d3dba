"""New rows for a model's tables: checked, stored as safetensors, and written into memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

from embserve.errors import RequestError, suggest
from embserve.model.manifest import Manifest
from embserve.model.staging import staged
from embserve.model.tensors import Strings
from embserve.tables.rows import Table, encode_rows


@dataclass(frozen=True)
class Rows:
    """One table's part of an update. Its ids are distinct, rising and in range."""

    ids: NDArray[np.int64]
    values: NDArray[np.float32]
    encoded: NDArray[np.uint8]  # In the table's own layout.

    @staticmethod
    def latest(ids: NDArray[np.int64], values: NDArray[Any], encoded: NDArray[Any]) -> "Rows":
        """Where an id is repeated, its last row counts."""
        distinct, from_end = np.unique(ids[::-1], return_index=True)
        kept = len(ids) - 1 - from_end
        return Rows(distinct, values[kept], encoded[kept])

    @staticmethod
    def merged(parts: Sequence["Rows"]) -> "Rows":
        columns = zip(*((part.ids, part.values, part.encoded) for part in parts), strict=True)
        return Rows.latest(*map(np.concatenate, columns))

    def prefetch(self, table: Table) -> None:
        """Reads the old rows, so that no lookup waits while a mapped page comes from disk."""
        if table.data.is_cpu:
            table.data.numpy().take(self.ids, axis=0)

    def write_into(self, table: Table) -> None:
        """Nothing may read the table meanwhile."""
        data = table.data
        if data.is_cpu:
            data.numpy()[self.ids] = self.encoded  # Copies whole rows, where torch goes by byte.
            return
        ids, encoded = (torch.from_numpy(part).to(data.device) for part in (self.ids, self.encoded))
        data.index_copy_(0, ids, encoded)
        # Lookups run on other streams, which don't wait for this one.
        torch.cuda.current_stream(data.device).synchronize()


# By the table's name.
Update = dict[str, Rows]


def checked_update(manifest: Manifest, table: str, ids: Any, rows: Any) -> Update:
    """Takes tensors, arrays or lists. Any fault is a RequestError."""
    known = {info.name: info for info in manifest.tables}
    if table not in known:
        message = f"there is no table {table[:100]!r}; {suggest(table[:100], known)}"
        raise RequestError(message, 404, "not_found")
    info = known[table]
    with staged({"ids": ids, "rows": rows}) as given:
        id_tensor, values = given["ids"], given["rows"]
    if isinstance(id_tensor, Strings) or isinstance(values, Strings):
        raise RequestError("'ids' are the numbers of rows, and 'rows' floats: send no strings")
    values = values.float()
    if id_tensor.shape == (0,) and values.numel() == 0:
        return {}
    if id_tensor.dim() != 1 or id_tensor.is_floating_point() or id_tensor.dtype == torch.bool:
        raise RequestError("'ids' must be a flat array of whole numbers")
    numbers = id_tensor.numpy()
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
        encoded = np.concatenate([chunk.numpy() for chunk in encode_rows(values, info.dtype)])
    except ValueError as error:
        raise RequestError(f"in the update of table {table!r}, {error}") from error
    return {table: Rows.latest(numbers.astype(np.int64), values.numpy(), encoded)}


def to_safetensors(update: Update, metadata: dict[str, str] | None = None) -> bytes:
    arrays: dict[str, NDArray[Any]] = {}
    for table, rows in update.items():
        arrays |= {f"{table}.ids": rows.ids, f"{table}.rows": rows.values}
    return safetensors.numpy.save(arrays, metadata)


def from_tensors(manifest: Manifest, tensors: dict[str, torch.Tensor]) -> Update:
    """What a file of an update holds, checked as a request would be."""
    tables = sorted({name.rpartition(".")[0] for name in tensors})
    if set(tensors) != {f"{table}.{part}" for table in tables for part in ("ids", "rows")}:
        raise RequestError("its tensors must be pairs, named TABLE.ids and TABLE.rows")
    update: Update = {}
    for table in tables:
        update |= checked_update(manifest, table, tensors[f"{table}.ids"], tensors[f"{table}.rows"])
    return update
