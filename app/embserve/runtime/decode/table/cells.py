"""Reads a column of any Arrow type, or of Python objects, into one form with checked values."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import isnan
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embserve.catalog.source.arrays import TEXT
from embserve.catalog.source.numbers import EXACT_BELOW
from embserve.catalog.source.table import Array, null_where
from embserve.runtime.decode.table.values import Kind, convert, unwrapped

Integers = NDArray[np.int64]
Column = Any  # An Arrow array, or a list of Python objects.
Refuse = Callable[[int, str], None]  # Takes a row, and what is wrong with its cell.

_LISTS = (
    pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
)


@dataclass(frozen=True)
class Cells:
    lists: Array  # Each row's values as a flat list, or null if the row has none.
    shapes: Integers  # Each row's shape. It has no columns if the cells are single values.

    @property
    def present(self) -> NDArray[np.bool_]:
        return np.asarray(self.lists.is_valid())

    @cached_property
    def counts(self) -> Integers:
        return np.diff(np.asarray(self.lists.offsets))

    def take(self, rows: Integers) -> Self:
        return type(self)(self.lists.take(rows), self.shapes[rows])

    def filled(self, other: Self) -> Self:
        """Gives the rows with no value those of `other`, which has one row or as many as this.

        If the two can't be given shapes of one rank, those rows stay empty.
        """
        lists, fillers, shapes = self.lists, other.lists, other.shapes
        if shapes.shape[1] != self.shapes.shape[1]:
            if self.shapes.shape[1] > 1 or (self.shapes.size == 0 and (other.counts != 1).any()):
                return self
            shapes = other.counts[:, None][:, : self.shapes.shape[1]]
        if lists.type != fillers.type:
            kind = pa.float64() if pa.types.is_floating(lists.type.value_type) else TEXT
            lists, fillers = (own.cast(pa.large_list(kind)) for own in (lists, fillers))
        rows = np.arange(len(lists))
        rows = np.where(self.present, rows, len(lists) + rows % len(fillers))
        both = pa.concat_arrays([lists, fillers]), np.concatenate([self.shapes, shapes])
        return type(self)(*both).take(rows)

    def to_python(self) -> list[Any]:
        rows: list[Any] = self.lists.to_pylist()
        if self.shapes.shape[1] == 1:
            return rows
        return [
            None if row is None else np.array(row, object).reshape(shape).tolist()
            for row, shape in zip(rows, self.shapes, strict=True)
        ]


def is_nested(cells: Array) -> bool:
    return isinstance(cells.type, _LISTS)


def as_lists(values: Array, counts: Integers, missing: Array | None = None) -> Array:
    offsets = np.concatenate([[0], np.cumsum(counts)])
    return pa.LargeListArray.from_arrays(offsets, values, mask=missing)


def read_cells(column: Column, kind: Kind, refuse: Refuse) -> Cells:
    """The cells of a refused row hold nulls, so the caller must leave that row out."""
    values = _from_objects(column, kind, refuse) if isinstance(column, list) else column
    values, rows = unwrapped(values), len(column)
    if kind is not Kind.NUMBER and pa.types.is_floating(values.type):
        values = null_where(pc.is_nan(values), values)  # pandas writes a missing id as NaN.
    missing, counts, shape = values.is_null(), np.ones(rows, np.int64), list[Integers]()
    if not is_nested(values) and values.null_count:
        counts, values = np.asarray(values.is_valid(), np.int64), values.drop_null()
    while is_nested(values):
        lengths = np.asarray(pc.list_value_length(values).fill_null(0), np.int64)
        if shape:
            owners, size = np.repeat(np.arange(rows), counts), np.zeros(rows, np.int64)
            size[owners] = lengths
            for row in np.unique(owners[size[owners] != lengths]).tolist():
                refuse(row, "its nested lists must be equally long")
            counts = np.bincount(owners, lengths, rows).astype(np.int64)
        else:
            size = counts = lengths
        shape.append(size)
        values = unwrapped(values.flatten())
    converted = _checked(values, kind, counts, refuse)
    shapes = np.stack(shape, axis=1) if shape else np.empty((rows, 0), np.int64)
    return Cells(as_lists(converted, counts, missing), shapes)


def _checked(values: Array, kind: Kind, counts: Integers, refuse: Refuse) -> Array:
    converted = convert(values, kind)
    if not converted.null_count:
        return converted
    is_unfit = converted.is_null()
    if kind is Kind.NUMBER:  # A null among a row's numbers is a NaN, as it is in JSON.
        is_unfit, converted = pc.and_(is_unfit, values.is_valid()), converted.fill_null(np.nan)
    places = np.flatnonzero(np.asarray(is_unfit))
    rows, firsts = np.unique(np.searchsorted(np.cumsum(counts), places, "right"), return_index=True)
    for row, value in zip(rows.tolist(), values.take(places[firsts]).to_pylist(), strict=True):
        refuse(row, _unfit(value, kind))
    return converted


def _unfit(value: Any, kind: Kind) -> str:
    if value is None:
        return "its list holds a null: remove that"
    is_rounded = isinstance(value, float) and value.is_integer() and kind in (Kind.KEY, Kind.ID)
    remedy = ": store ids as integers or text, since a float rounds them" if is_rounded else ""
    return f"{value!r:.80} is not {kind.value}{remedy}"


def _from_objects(cells: list[Any], kind: Kind, refuse: Refuse) -> Array:
    """Arrow can't mix types, so a mixed column becomes text, in lists that are equally deep."""
    with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return pa.array(cells, from_pandas=kind is not Kind.NUMBER)
    texts: list[Any] = []
    for row, cell in enumerate(cells):
        try:
            texts.append(_as_text(cell, kind))
        except ValueError as error:
            refuse(row, str(error))
            texts.append(None)
    depths = [set(_depths(cell)) for cell in texts]
    found = [max(own) for own in depths if own]
    deepest = max(1, int(np.bincount(found).argmax())) if any(found) else 0
    for row, own in enumerate(depths):
        if own == {0} and deepest:  # pandas writes a missing list as NaN.
            texts[row] = None if texts[row] == "nan" and kind is Kind.NUMBER else [texts[row]]
            own = {1}
        if own - {deepest}:
            refuse(row, "its lists are nested more or less deeply than those of the other rows")
            texts[row] = None
    return pa.array(texts)


def _as_text(value: Any, kind: Kind) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_as_text(item, kind) for item in value]
    if value is None or type(value).__name__ == "NAType":
        return None
    if isinstance(value, str):
        return value.encode().decode()  # It raises a ValueError for half of a surrogate pair.
    if type(value) is int or (kind in (Kind.NUMBER, Kind.FLAG) and isinstance(value, bool)):
        return str(value)
    if isinstance(value, float):
        if kind is Kind.NUMBER or isnan(value):
            return str(value) if kind is Kind.NUMBER else None
        if value.is_integer() and abs(value) < EXACT_BELOW:
            return str(int(value))
    raise ValueError(_unfit(value, kind))


def _depths(cell: Any, above: int = 0) -> Iterator[int]:
    if not isinstance(cell, list):
        yield from [above] if above or cell is not None else []
    elif cell:
        yield from (depth for item in cell for depth in _depths(item, above + 1))
    else:
        yield above + 1
