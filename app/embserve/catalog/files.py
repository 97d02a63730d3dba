"""The files of a catalog's log. docs/model-format.md lists their tensors.

The log is a version's kind of log, in the folder `catalog` of the model. Its first file holds the
whole catalog, and each later one holds the body of one item update.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from pydantic import TypeAdapter

from embserve import _native
from embserve.catalog.columns import Cells, Items, Layout
from embserve.errors import ModelError, first_line
from embserve.updates.file_format import LogFile, Update
from embserve.updates.log import StalledError, UpdateLog
from embserve.updates.reader import LogReader

FOLDER = "catalog"
_LAYOUT, _CHANGES = "layout", "changes"
_LAYOUTS = TypeAdapter(Layout)
_ARRAYS = [field.name for field in fields(Cells)]
_DIVIDERS = [name for name in _ARRAYS if name != "values"]


@dataclass(frozen=True)
class Catalog:
    """A catalog in memory. No thread may read it while another changes it."""

    layout: Layout
    native: _native.Catalog
    is_stored: bool = True  # False if it only lists the rows of a table.

    @staticmethod
    def empty(layout: Layout) -> "Catalog":
        key = [column.name for column in layout.columns].index(layout.key)
        return Catalog(layout, _native.Catalog(layout.columns, key))

    @staticmethod
    def of(items: Items) -> "Catalog":
        catalog = Catalog.empty(items.layout)
        for index, cells in enumerate(items.cells):
            catalog.native.append_values(index, cells.values)
            catalog.native.divide_values(index, *(getattr(cells, name) for name in _DIVIDERS))
        catalog.native.index_keys()
        return catalog

    def compacted(self) -> "Catalog":
        return replace(self, native=self.native.compacted())

    def cells_of(self, item: int) -> dict[str, Any]:
        """Returns one item's value in each column, as a reply would show it."""
        return dict(json.loads(self.native.json_of(item)))

    def items(self) -> Items:
        native = self.native.compacted()
        arrays = map(native.cells, range(len(self.layout.columns)))
        return Items(self.layout, [Cells(own.view(np.bool_), *rest) for own, *rest in arrays])


def log_of(model: Path) -> UpdateLog:
    return UpdateLog(model / FOLDER)


def reader_of(log: UpdateLog) -> LogReader["CatalogEntry"]:
    return LogReader(log, partial(CatalogEntry, log))


def as_whole(items: Items) -> Update:
    arrays = {_LAYOUT: np.frombuffer(_LAYOUTS.dump_json(items.layout), np.uint8)}
    for index, cells in enumerate(items.cells):
        arrays |= {f"{index}.{name}": getattr(cells, name) for name in _ARRAYS}
    return Update(weights=arrays)


def as_changes(body: bytes) -> Update:
    return Update(weights={_CHANGES: np.frombuffer(body, np.uint8)})


class CatalogEntry:
    """One file of the log. It is valid for as long as `file` stays open."""

    def __init__(self, log: UpdateLog, number: int, file: BinaryIO) -> None:
        self.number, self._log = number, log
        with self._reading():
            self._file = LogFile(file)
            self.written_at = self._file.header.written_at
            self.bytes = os.fstat(file.fileno()).st_size
            # The file holds a whole catalog if it has a layout, and otherwise changes.
            self.layout: Layout | None = None
            if _LAYOUT in self._file:
                self.layout = _LAYOUTS.validate_json(self._file.array(_LAYOUT).tobytes())
            else:
                self.changes = self._file.array(_CHANGES).tobytes()

    def verify(self) -> None:
        """Does nothing, because the whole file has been checked already."""

    def catalog(self) -> Catalog:
        assert self.layout
        with self._reading():
            catalog, file = Catalog.empty(self.layout), self._file
            for index in range(len(self.layout.columns)):
                for piece in file.pieces(f"{index}.values"):
                    catalog.native.append_values(index, piece)
                catalog.native.divide_values(
                    index, *(file.array(f"{index}.{n}") for n in _DIVIDERS)
                )
            catalog.native.index_keys()
        return catalog

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ModelError, LookupError, TypeError, ValueError) as error:
            problem = f"can't be read ({first_line(error)})"
            raise StalledError(self._log, self.number, problem) from error
