"""Keeps the columns of a folder of predictions alike across its files, versions and models."""

import threading
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from embserve import _native
from embserve.experiments.log.format import ARROW_TYPES, INPUT, OUTPUT, files_in, with_type_suffix

# A datatype, the levels of lists around it, and whether it is a time.
Kind = tuple[str, int, bool]

_DATATYPES = {kind: datatype for datatype, kind in ARROW_TYPES.items()}


class Columns:
    """Any thread may use it.

    Readers take a folder's columns from its first file, and fail if a later file lacks one or gives
    it another type. So each file has all the columns of the files before it, for every model.
    """

    def __init__(self, predictions: Path) -> None:
        self._common: dict[str, Kind] = {}
        self._of_models: dict[str, Kind] = {}
        self._lock = threading.Lock()
        for newest in files_in(predictions)[-1:]:
            with suppress(OSError, pa.ArrowException):
                for field in pq.read_schema(newest):
                    if field.name.startswith((INPUT, OUTPUT)) and (kind := _kind_of(field.type)):
                        self._of_models[field.name] = kind

    def all(self) -> dict[str, Kind]:
        with self._lock:
            return self._common | self._of_models

    def enter(self, form: _native.LogForm) -> list[str]:
        """Returns the column for each of the form's fields, and adds those that are new."""
        names = []
        with self._lock:
            for name, datatype, depth, is_time in form.fields:
                known = self._of_models if name.startswith((INPUT, OUTPUT)) else self._common
                if known.setdefault(name, kind := (datatype, depth, is_time)) != kind:
                    known[name := with_type_suffix(name, ARROW_TYPES[datatype], depth)] = kind
                names.append(name)
        return names


def _kind_of(arrow: pa.DataType) -> Kind | None:
    depth = 0
    while pa.types.is_list(arrow):
        arrow, depth = arrow.value_type, depth + 1
    return (_DATATYPES[arrow], depth, False) if arrow in _DATATYPES else None
