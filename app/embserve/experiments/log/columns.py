"""Turns the native log's buffers into Arrow tables whose columns agree across a whole folder."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from embserve import _native
from embserve.experiments.log.format import (
    FEEDBACK_FIELDS,
    INPUT,
    OUTPUT,
    PREDICTION_FIELDS,
    files_in,
    with_type_suffix,
)

_TYPES = {
    "BYTES": pa.string(),
    "BOOL": pa.bool_(),
    "INT32": pa.int32(),
    "INT64": pa.int64(),
    "FP32": pa.float32(),
    "FP64": pa.float64(),
}


class Columns:
    """The columns of a folder of predictions. Any thread may use it.

    Readers take a folder's columns from its first file, and fail if a later file lacks one or gives
    it another type. So each file has all the columns of the files before it, for every model.
    """

    def __init__(self, predictions: Path) -> None:
        self._types = {field.name: field.type for field in PREDICTION_FIELDS}
        self._lock = threading.Lock()
        for newest in files_in(predictions)[-1:]:
            with suppress(OSError, pa.ArrowException):
                own = (f for f in pq.read_schema(newest) if f.name.startswith((INPUT, OUTPUT)))
                self._types |= {field.name: field.type for field in own}

    def schema(self) -> pa.Schema:
        with self._lock:
            return pa.schema(self._types)

    def enter(self, form: _native.LogForm) -> list[str]:
        """Returns the column for each of the form's fields, and adds those that are new."""
        names = []
        with self._lock:
            for name, datatype, depth in form.fields:
                if name.startswith((INPUT, OUTPUT)):
                    kind = _TYPES[datatype]
                    for _ in range(depth):
                        kind = pa.list_(kind)
                    if self._types.setdefault(name, kind) != kind:
                        self._types[name := with_type_suffix(name, kind)] = kind
                names.append(name)
        return names

    def arrays_of(self, table: _native.LogTable) -> dict[str, pa.Array]:
        form, rows = table.form, table.rows
        arrays = {"model": pa.repeat(form.model, rows), "version": pa.repeat(form.version, rows)}
        fields = zip(self.enter(form), form.fields, table.take_columns(), strict=True)
        for name, (_, datatype, _), buffers in fields:
            arrays[name] = _array_of(_TYPES[datatype], *buffers)
        return arrays


def table_of(arrays: dict[str, pa.Array], schema: pa.Schema) -> pa.Table:
    """The columns that `arrays` lacks are null."""
    rows = len(arrays["request_id"])
    columns = [arrays[f.name] if f.name in arrays else pa.nulls(rows, f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def labels_in(arrays: dict[str, pa.Array]) -> pa.Table | None:
    """Returns the labels that came with the requests themselves, as feedback."""
    if arrays["label"].null_count == len(arrays["label"]):
        return None
    return table_of(arrays, FEEDBACK_FIELDS).filter(pc.is_valid(arrays["label"]))


def _array_of(
    kind: pa.DataType,
    is_valid: NDArray[Any],
    levels: list[NDArray[Any]],
    text_offsets: NDArray[Any],
    values: NDArray[Any],
) -> pa.Array:
    """Wraps the buffers of `LogColumn` in csrc/experiments/log_table.h, with hardly any copying."""
    validity = [_bits(is_valid) if len(is_valid) else None, *[None] * len(levels)]
    if kind == pa.string():
        count, buffers = len(text_offsets) - 1, [pa.py_buffer(text_offsets), pa.py_buffer(values)]
    elif kind == pa.bool_():
        count, buffers = len(values), [_bits(values)]
    else:
        count, buffers = len(values) // kind.byte_width, [pa.py_buffer(values)]
    array = pa.Array.from_buffers(kind, count, [validity.pop(), *buffers])
    for offsets in reversed(levels):
        own = [validity.pop(), pa.py_buffer(offsets)]
        array = pa.Array.from_buffers(pa.list_(array.type), len(offsets) - 1, own, children=[array])
    return array


def _bits(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))
