"""Reduces pyarrow's many types to a catalog's kinds, and hands the values over to NumPy."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from embserve.catalog.columns import Cells, Column, Kind
from embserve.catalog.source.dates import TIMESTAMP
from embserve.catalog.source.table import Array, CellError, first_true, map_elements, null_where

TEXT = pa.large_string()

_KINDS: dict[object, Kind] = {
    TEXT: "text",
    pa.int64(): "whole",
    pa.float32(): "float32",
    pa.float64(): "float64",
    pa.bool_(): "boolean",
    TIMESTAMP: "timestamp",
}


def is_list(cells: Array) -> bool:
    return isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def standard(cells: Array) -> Array:
    """Returns the cells in the type of one of the kinds, or as lists of that type."""
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    if is_list(cells):
        return map_elements(cells, _standard_scalars)
    cells = _standard_scalars(cells)
    return null_where(pc.is_nan(cells), cells) if types.is_floating(cells.type) else cells


def _standard_scalars(cells: Array) -> Array:
    kind = cells.type
    if kind in _KINDS:
        return cells
    if types.is_dictionary(kind):
        return _standard_scalars(cells.dictionary).take(cells.indices)
    if kind in (pa.string(), pa.string_view(), pa.null()):
        return cells.cast(TEXT)
    if kind == pa.uint64():
        row = first_true(pc.greater_equal(cells, pa.scalar(2**63, kind)))
        if row is not None:
            raise CellError(row, f"{cells[row]} doesn't fit int64: store the column as text")
    if types.is_integer(kind):
        return cells.cast(pa.int64())
    if types.is_float16(kind):
        return cells.cast(pa.float32())
    if types.is_decimal(kind):
        # A direct cast may miss the nearest float, and then a filter for 19.99 would not match.
        return cells.cast(TEXT).cast(pa.float64())
    if types.is_date(kind) or types.is_timestamp(kind):
        return pc.cast(cells, options=pc.CastOptions(TIMESTAMP, allow_time_truncate=True))
    raise ValueError(
        f"a catalog can't hold {kind!s:.80} in a cell or a list: remove the column, or convert it "
        "to text, numbers, booleans or timestamps"
    )


def describe(name: str, cells: Array) -> Column:
    return Column(
        name, _KINDS[cells.type.value_type if is_list(cells) else cells.type], is_list(cells)
    )


def to_cells(cells: Array) -> Cells:
    """Takes cells of a standard type. Floats without nulls are not copied."""
    values, lengths = cells, np.empty(0, np.int32)
    text, text_lengths = np.empty(0, np.uint8), np.empty(0, np.int32)
    if is_list(cells):
        values = cells.flatten()
        lengths = np.asarray(pc.list_value_length(cells).fill_null(0), np.int32)
        if values.null_count and types.is_floating(values.type):
            values = values.fill_null(float("nan"))
        elif values.null_count:
            rows = np.repeat(np.arange(len(cells)), lengths)[np.asarray(values.is_valid())]
            values = values.drop_null()
            lengths = np.bincount(rows, minlength=len(cells)).astype(np.int32)
    if values.type == TEXT:
        encoded = values.dictionary_encode()
        values, distinct = encoded.indices, encoded.dictionary
        text_lengths = np.asarray(pc.binary_length(distinct), np.int32)
        text = np.frombuffer(distinct.buffers()[2] or b"", np.uint8, int(text_lengths.sum()))
    if not types.is_floating(values.type):
        values = values.cast(pa.int64())
    values = values.fill_null(0) if values.null_count else values
    return Cells(np.asarray(cells.is_valid()), np.asarray(values), lengths, text, text_lengths)
