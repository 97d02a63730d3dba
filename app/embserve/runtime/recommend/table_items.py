"""Treats the rows of a query model's table as items: which rows count, and what their keys are."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from embserve import _native
from embserve.catalog.columns import Cells, Column, Items, Layout
from embserve.catalog.files import Catalog
from embserve.model.parts import Parts
from embserve.model.preprocessing import Buckets, Vocabulary
from embserve.retrieval.head import Head
from embserve.retrieval.naming import naming_inputs, reserved_rows
from embserve.retrieval.searcher import ItemNumbers
from embserve.runtime.decode.native_schema import mapping_of
from embserve.storage.vocabulary_file import texts_in


class TableItems:
    """It describes `parts` as they were, so new weights or new keys call for another one."""

    def __init__(self, parts: Parts, name: str, head: Head | None) -> None:
        self.name, self._table = name, parts.on_host(name)
        self.count = next(own.rows for own in parts.manifest.tables if own.name == name)
        self.width, data = self._table.dim, self._table.data
        self.rows = _native.TableRows(data.data_ptr(), self.count, self.width, self._table.dtype)
        self.biases = head.biases if head else np.empty(0, np.float32)
        # A bias of -inf only hides its row, which takes no room in the index.
        self.may_have_biases = bool(self.biases[np.isfinite(self.biases)].any())
        self._reserved = [*reserved_rows(parts, name), *(head.padding if head else ())]
        self.inputs = naming_inputs(parts, name)
        named = [own for own in self.inputs if own.raw and not isinstance(own.raw, Buckets)]
        self._raw = named[0].raw if named else None
        self.mapping = mapping_of(parts, named[0]) if named else None
        self.vocabulary = self._raw.file if isinstance(self._raw, Vocabulary) else None

    def rows_of(self, catalog: Catalog, items: ItemNumbers) -> NDArray[np.int64]:
        """Returns -1 for an item that has no row of its own."""
        # The keys of a table's own catalog are the numbers of rows, unless it has a vocabulary.
        mapping = self.mapping if self.vocabulary or catalog.is_stored else None
        rows = _native.rows_of_keys(catalog.native, items, mapping)
        return np.where(np.isin(rows, self._reserved) | (rows < 0) | (rows >= self.count), -1, rows)

    def catalog(self, key: str) -> Catalog:
        """Returns a catalog with an item for each row that may be returned, in the rows' order."""
        text, lengths = np.empty(0, np.uint8), np.empty(0, np.int32)
        values = rows = np.arange(self.count)
        if self.vocabulary and self.mapping:
            text, lengths, ids = self.mapping.entries()
            rows, values = np.unique(ids, return_index=True)  # A row's first entry is its key.
        is_hidden = np.isin(rows, [*self._reserved, *np.flatnonzero(np.isinf(self.biases))])
        values = values[~is_hidden & (rows < self.count)]
        if isinstance(self._raw, Vocabulary) and self._raw.whole_numbers:
            numbers = np.array([*map(int, texts_in(text, lengths))])
            if numbers.dtype == np.int64:
                values, text, lengths = numbers[values], text[:0], lengths[:0]
        cells = Cells(np.ones(len(values), np.bool_), values, lengths[:0], text, lengths)
        column = Column(key, "text" if len(lengths) else "whole")
        return replace(Catalog.of(Items(Layout(key, (column,)), [cells])), is_stored=False)
