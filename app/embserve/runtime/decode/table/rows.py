"""Sorts a table's rows into groups that can each be one request, and slices their tensors.

A tensor can't leave out one row's value, or hold rows of two shapes. Defaults are therefore written
into the columns, and rows that still differ in either way go into different groups.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from embserve.catalog.source.arrays import TEXT
from embserve.catalog.source.table import Array
from embserve.model.manifest import Manifest
from embserve.model.preprocessing import Buckets
from embserve.model.tensors import Staged, Strings
from embserve.runtime.decode.table.cells import Cells, Column, Integers, as_lists, read_cells
from embserve.runtime.decode.table.fields import WEIGHTS, Fault, Faults, Field
from embserve.runtime.decode.table.values import rounded_for_buckets


def refuse(faults: Faults, field: str | None, row: int, problem: str) -> None:
    faults.setdefault(row, Fault(field, problem))


def read_field(field: Field, column: Column, faults: Faults) -> Cells:
    """Converts a column, and adds its bad rows to `faults`."""
    cells = read_cells(column, field.kind, partial(refuse, faults, field.name))
    if field.is_ragged and cells.shapes.shape[1] > 1:
        for row in np.flatnonzero(cells.counts).tolist():
            refuse(faults, field.name, row, "give one value, or a flat list of them")
    return Cells(cells.lists, cells.counts[:, None]) if field.is_ragged else cells


class Group:
    """Rows that give the same inputs, in the same shapes."""

    def __init__(self, rows: Integers, given: Mapping[Field, Cells]) -> None:
        self.rows = rows
        self._columns = [_Tensor(field, cells) for field, cells in given.items()]

    def tensors(self, begin: int, end: int) -> dict[str, Staged]:
        return dict(item for column in self._columns for item in column.cut(begin, end))


def groups_of(
    given: Mapping[Field, Cells], count: int, manifest: Manifest, key: str | None, faults: Faults
) -> Iterator[Group]:
    """Yields groups that hold each of the `count` rows once, except for the rows in `faults`."""
    given = _completed(given, key, faults)
    rows = np.delete(np.arange(count), list(faults))
    # A bag's view is as long as the request's longest row, which an output's shape may follow.
    has_free_output = any(str in map(type, out.shape or ()) for out in manifest.outputs)
    has_free_output |= any(out.shape is None for out in manifest.outputs)
    padded = {view.bag for view in manifest.views if has_free_output and type(view.length) is str}
    traits = []
    for field, cells in given.items():
        traits += [cells.present] if cells.lists.null_count else []
        traits += list(cells.shapes.T) if not field.is_ragged or field.name in padded else []
        # The catalog fills a request's inputs only if every row names one item.
        traits += [cells.counts == 1] if field.name == key else []
    traits = [own for trait in traits if len(own := trait[rows]) and own.min() != own.max()]
    parts = [rows] if len(rows) else []
    if traits:
        order = np.lexsort(traits)
        changes = np.any([own[order][1:] != own[order][:-1] for own in traits], axis=0)
        parts = np.split(rows[order], np.flatnonzero(changes) + 1)
    for part in parts:
        sent = {
            field: cells if len(part) == count else cells.take(part)
            for field, cells in given.items()
            if cells.lists[part[0]].is_valid
            and (field.spec or field.name != key or len(cells.lists[part[0]]) == 1)
        }
        yield Group(part, sent)


def _completed(given: Mapping[Field, Cells], key: str | None, faults: Faults) -> dict[Field, Cells]:
    """Writes defaults, and weights of 1, into the rows that lack them."""
    named = {field.name: cells for field, cells in given.items()}
    for field, cells in given.items():
        if not (field.spec and field.is_input):
            continue
        # A default key names no item, and an item's cell comes before a default.
        is_left = field.name == key or (field.in_catalog and key in named)
        if cells.lists.null_count > 0 and field.spec.default is not None and not is_left:
            default = read_cells([field.spec.default], field.kind, lambda *_: None)
            named[field.name] = cells.filled(default)
    for field, weights in given.items():
        if field.spec and not field.is_input:
            named[field.name] = _weights_for(named.get(field.spec.name), weights, field, faults)
    return {field: named[field.name] for field in given}


def _weights_for(values: Cells | None, weights: Cells, field: Field, faults: Faults) -> Cells:
    present = values.present if values else np.zeros_like(weights.present)
    counts = values.counts if values else np.zeros_like(weights.counts)
    for row in np.flatnonzero(weights.present & (weights.counts != counts)).tolist():
        owner = field.name.removesuffix(WEIGHTS)
        refuse(faults, field.name, row, f"it needs one weight for each value of {owner!r}")
    if weights.lists.null_count:
        ones = as_lists(pa.array(np.ones(counts.sum(), np.float32)), counts)
        weights = weights.filled(Cells(ones, np.ones_like(weights.shapes)))
    lists = as_lists(weights.lists.flatten(), weights.counts, pa.array(~present))
    return Cells(lists, counts[:, None])


class _Tensor:
    """One column of a group, in memory that the native decoder can read."""

    def __init__(self, field: Field, cells: Cells) -> None:
        values, counts = cells.lists.flatten(), cells.counts
        if field.is_input and field.spec and isinstance(field.spec.raw, Buckets):
            values = rounded_for_buckets(values)
        self._name, self._offsets = field.name, np.concatenate([[0], np.cumsum(counts)])
        self._lengths = torch.from_numpy(counts) if field.is_ragged and field.is_input else None
        self._row_shape = (
            cells.shapes[0].tolist() if field.is_input and not field.is_ragged else None
        )
        self._starts: Integers | None = None
        if values.type == TEXT:
            self._values, self._starts = _packed(values)
        else:
            self._values = values.to_numpy(zero_copy_only=False, writable=True)

    def cut(self, begin: int, end: int) -> Iterator[tuple[str, Staged]]:
        first, last = int(self._offsets[begin]), int(self._offsets[end])
        shape = (last - first,) if self._row_shape is None else (end - begin, *self._row_shape)
        if self._starts is None:
            yield self._name, torch.from_numpy(self._values[first:last].reshape(shape))
        else:
            packed = self._values[self._starts[first] : self._starts[last]]
            yield self._name, Strings.of_packed(shape, packed.data)
        if self._lengths is not None:
            yield f"{self._name}.lengths", self._lengths[begin:end]


def _packed(texts: Array) -> tuple[Array, Array]:
    """Returns the bytes of a BYTES tensor, and the offset of each text and of the end in them."""
    data = texts.view(pa.large_binary())
    sizes = pc.binary_length(data).cast(pa.uint32()).view(pa.binary(4)).cast(data.type)
    joined = pc.binary_join_element_wise(sizes, data, pa.scalar(b"", data.type))
    _, starts, memory = joined.buffers()
    return np.frombuffer(memory or b"", np.uint8), np.frombuffer(starts, np.int64, len(texts) + 1)
