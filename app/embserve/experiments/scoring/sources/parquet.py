"""Streams a Parquet file, or a folder of parts, a few pages at a time."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embserve.catalog.source.table import Array, is_same_name
from embserve.errors import first_line
from embserve.experiments.scoring.sources.blocks import Block, Source, Wanted, reading

_BLOCK_BYTES = 16 << 20
# With a buffer, pyarrow reads a row group piece by piece, and not all at once.
_BUFFER_BYTES = 256 << 10
_ROWS_IN_A_PART = 1 << 20


def open_parquet(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
    except pa.ArrowException as error:
        problem = f"it can't be read as Parquet, so export it again: {first_line(error)}"
        raise ValueError(problem) from error


def batches(
    file: pq.ParquetFile, columns: Collection[str], most_rows: int, groups: range | None = None
) -> Iterator[tuple[range, dict[str, Array]]]:
    """Yields the numbers of some rows, and their cells in those `columns` that the file has."""
    groups = range(file.num_row_groups) if groups is None else groups
    names = [name for name in file.schema_arrow.names if name in columns]
    first = sum(file.metadata.row_group(group).num_rows for group in range(groups.start))
    # pyarrow 21 can't read a list of categories in a batch that spans two row groups.
    for group in groups:
        about = file.metadata.row_group(group)
        fitting = _BLOCK_BYTES * about.num_rows // max(about.total_byte_size, 1)
        for batch in file.iter_batches(max(1, min(most_rows, fitting)), [group], names):
            yield range(first, first := first + len(batch)), {name: batch[name] for name in names}


def kept_cells(cells: Mapping[str, Array], kept: pa.Schema, count: int) -> list[Array]:
    return [
        cells[f.name].cast(f.type) if f.name in cells else pa.nulls(count, f.type) for f in kept
    ]


def keepable(schemas: Iterable[pa.Schema], keep: Collection[str]) -> pa.Schema:
    """Joins the columns of several files. Only the types of those in `keep` must fit together."""
    found: dict[str, pa.DataType] = {}
    for own in (own for schema in schemas for own in schema):
        kind = found.setdefault(own.name, own.type)
        if kind != own.type and any(is_same_name(own.name, name) for name in keep):
            found[own.name] = _common_type(own.name, kind, own.type)
    return pa.schema(found)


def _common_type(name: str, *kinds: pa.DataType) -> pa.DataType:
    plain = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in kinds]
    try:
        schemas = [pa.schema({name: kind}) for kind in plain]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        raise ValueError(
            f"column {name!r} is {kinds[0]} in one file and {kinds[1]} in another, so it can't be "
            "kept: score the files one by one"
        ) from None


def place_in(path: Path, row: int) -> str:
    return f"{path}, row {row + 1} (index {row})"


@dataclass(frozen=True)
class _File:
    path: Path
    constants: Mapping[str, Any] = field(default_factory=dict)  # From folders such as `day=3/`.

    def implied(self, file: pq.ParquetFile) -> dict[str, Any]:
        """Returns the columns that take no room: a constant, or a range for pandas' even index."""
        schema, implied = file.schema_arrow, dict(self.constants)
        for index in (schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(index, dict) and index["name"] is not None:
                values = range(index["start"], index["stop"], index["step"])
                if len(values) == file.metadata.num_rows:  # It outlives a filter of the rows.
                    implied[str(index["name"])] = values
        return {name: own for name, own in implied.items() if name not in schema.names}

    def blocks(self, groups: range, total_rows: int, wanted: Wanted) -> Iterator[Block]:
        with reading(self.path), open_parquet(self.path) as file:
            names, implied = {*wanted.columns, *wanted.kept.names}, self.implied(file)
            for rows, cells in batches(file, names, wanted.most_rows, groups):
                cells |= {name: _spelled_out(implied[name], rows) for name in names & set(implied)}
                inputs = {name: cells[name] for name in wanted.columns if name in cells}
                kept = kept_cells(cells, wanted.kept, len(rows))
                yield Block(
                    rows, partial(place_in, self.path), len(rows) / total_rows, inputs, kept
                )


def _spelled_out(value: Any, rows: range) -> Array:
    if isinstance(value, range):
        return pa.array(value.start + value.step * np.arange(rows.start, rows.stop))
    return pa.repeat(value, len(rows))


def parquet_source(path: Path, keep: Collection[str]) -> Source:
    schemas, spans, total_rows = [], [], 0
    for own in _parts_in(path) if path.is_dir() else [_File(path)]:
        with reading(own.path), open_parquet(own.path) as file:
            names = file.schema_arrow.names
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two columns are named {twice[0]!r}: rename or remove one")
            implied = {n: _spelled_out(v, range(1)).type for n, v in own.implied(file).items()}
            schemas += [file.schema_arrow, pa.schema(implied)]
            spans += [(own, groups) for groups in _spans(file)]
            total_rows += file.metadata.num_rows
    schema = keepable(schemas, keep)
    parts = [partial(own.blocks, groups, total_rows) for own, groups in spans]
    return Source(schema.names if total_rows else None, schema, parts)


def _spans(file: pq.ParquetFile) -> Iterator[range]:
    """Divides the row groups into runs that a cluster can read side by side."""
    first = rows = 0
    for group in range(file.num_row_groups):
        rows += file.metadata.row_group(group).num_rows
        if rows >= _ROWS_IN_A_PART or (rows and group + 1 == file.num_row_groups):
            yield range(first, group + 1)
            first, rows = group + 1, 0


def _parts_in(folder: Path) -> Sequence[_File]:
    if (folder / "_delta_log").exists():
        raise ValueError("a Delta table keeps deleted rows in its files: export it as Parquet")
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    parts = [path for path in found if not any(name.startswith((".", "_")) for name in path.parts)]
    if not parts:
        raise ValueError("it holds no Parquet files")
    return [_File(folder / path, _partitions(path)) for path in sorted(parts, key=_in_number_order)]


def _in_number_order(path: Path) -> str:
    """Puts `part.2` before `part.10`, which is the order in which Dask writes them."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def _partitions(path: Path) -> dict[str, str | None]:
    """The values stay text, so that `zip=007/` keeps its zeros."""
    pairs = (unquote(level).split("=", 1) for level in path.parent.parts if "=" in level)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}
