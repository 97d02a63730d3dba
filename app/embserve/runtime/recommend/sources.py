"""The three places that items' vectors come from: a table, a column, and an item tower."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from embserve import _native
from embserve.catalog.files import Catalog
from embserve.errors import ModelError, RequestError, suggest
from embserve.retrieval.searcher import ItemNumbers
from embserve.runtime.engine import Engine
from embserve.runtime.recommend.table_items import TableItems

# Runs once the catalog has changed. It takes the changed items, and returns those with new vectors.
Commit = Callable[[ItemNumbers], ItemNumbers]

_TOWER_ROWS = 4096
_NO_ITEMS = np.empty(0, np.int32)


class Source(Protocol):
    """The vectors of one catalog's items."""

    @property
    def vectors(self) -> _native.ItemVectors: ...

    def prepare(self, changes: _native.ItemChanges) -> Commit:
        """Does what can be done while requests still run."""


class TableSource:
    def __init__(self, catalog: Catalog, table: TableItems) -> None:
        self._catalog = catalog
        self.vectors = _native.TableVectors(table.width, table.may_have_biases)
        self.use(table)
        self.find_rows(catalog.native.live())

    def use(self, table: TableItems) -> None:
        self.table = table  # This also keeps the table's memory alive.
        self.vectors.use(table.rows, table.biases)

    def find_rows(self, items: ItemNumbers) -> ItemNumbers:
        """Looks the items' keys up, and returns the items whose row has changed."""
        rows = self.table.rows_of(self._catalog, items)
        moved = rows != self.vectors.rows_of(items)
        self.vectors.assign(items[moved], rows[moved])
        changed: ItemNumbers = items[moved]
        return changed

    def prepare(self, changes: _native.ItemChanges) -> Commit:
        return self.find_rows


class ColumnSource:
    def __init__(self, catalog: Catalog, name: str, width: int) -> None:
        names = [column.name for column in catalog.layout.columns]
        if name not in names:
            raise ModelError(
                f"the catalog has no column {name!r} of vectors; {suggest(name, names)}"
            )
        self._index = names.index(name)
        column = catalog.layout.columns[self._index]
        if not column.is_list or column.kind not in ("float32", "float64", "whole"):
            raise ModelError(
                f"column {name!r} must hold lists of numbers, but its type is {column}"
            )
        self.vectors = _native.ColumnVectors(catalog.native, self._index, width)

    def prepare(self, changes: _native.ItemChanges) -> Commit:
        is_touched = changes.adds_items or changes.given[self._index]
        return lambda items: items if is_touched else _NO_ITEMS


class TowerSource:
    """An item that the tower refuses gets a vector of NaN, which no search returns."""

    def __init__(self, catalog: Catalog, tower: Engine, width: int) -> None:
        self._catalog, self._tower, self._width = catalog.native, tower, width
        names = [column.name for column in catalog.layout.columns]
        inputs = [spec for spec in tower.manifest.inputs if not spec.optional]
        for spec in inputs:
            if spec.name not in names and spec.default is None:
                raise ModelError(
                    f"the item tower needs {spec.name!r}, and the catalog has no such column; "
                    + suggest(spec.name, names)
                )
        self._columns = [names.index(spec.name) for spec in inputs if spec.name in names]
        self.vectors = _native.StoredVectors(width)
        for items, values in self._computed(catalog.native):
            self.vectors.set(items, values)

    def prepare(self, changes: _native.ItemChanges) -> Commit:
        if not (changes.adds_items or any(changes.given[column] for column in self._columns)):
            return lambda _: _NO_ITEMS
        chunks = list(self._computed(changes.items))

        def commit(items: ItemNumbers) -> ItemNumbers:
            for places, values in chunks:
                self.vectors.set(items[places], values)
            return items

        return commit

    def prepare_for_new_rows(self) -> Callable[[], ItemNumbers]:
        """Runs every item again, since any of them may read a row that has changed."""
        changed = []
        for items, values in self._computed(self._catalog):
            places = self.vectors.differing(items, values)
            changed.append((items[places], values[places]))

        def commit() -> ItemNumbers:
            for items, values in changed:
                self.vectors.set(items, values)
            return np.concatenate([_NO_ITEMS, *(items for items, _ in changed)])

        return commit

    def refusal_of(self, item: int) -> str:
        try:
            self._run(self._catalog, np.array([item], np.int32))
        except RequestError as error:
            return f"the item tower refuses it: {error}"
        return "the item tower's vector for it is not finite"

    def _computed(
        self, catalog: _native.Catalog
    ) -> Iterator[tuple[ItemNumbers, NDArray[np.float32]]]:
        live, checked = catalog.live(), _native.Corpus(catalog, None, None)
        checked.check_inputs(self._tower.decoder.schema, live)
        is_fit = ~np.isin(live, checked.unfit())
        for start in range(0, len(live), _TOWER_ROWS):
            items = live[start : start + _TOWER_ROWS]
            values = np.full((len(items), self._width), np.nan, np.float32)
            self._fill(values, catalog, items, np.flatnonzero(is_fit[start : start + _TOWER_ROWS]))
            yield items, values

    def _fill(
        self,
        values: NDArray[np.float32],
        catalog: _native.Catalog,
        items: ItemNumbers,
        places: NDArray[np.intp],
    ) -> None:
        try:
            if len(places):
                values[places] = self._run(catalog, items[places])
        except RequestError as error:
            if not error.may_be_inputs_fault:
                raise
            for half in np.array_split(places, 2) if len(places) > 1 else ():
                self._fill(values, catalog, items, half)

    def _run(self, catalog: _native.Catalog, items: ItemNumbers) -> NDArray[np.float32]:
        decoder = self._tower.decoder
        call = decoder.bind(_native.call_for_items(decoder.schema, catalog, items))
        first = next(iter(self._tower.run_here(call).values()))
        return first.numpy().reshape(len(items), self._width)
