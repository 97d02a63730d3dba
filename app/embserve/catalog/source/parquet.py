"""Reads a Parquet file, or a folder of parts as Spark writes it."""

from itertools import chain
from os.path import relpath
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from embserve.catalog.source.table import Table, by_name
from embserve.errors import first_line

# Spark's 96-bit timestamps would overflow as nanoseconds after the year 2262.
_OPTIONS = {"coerce_int96_timestamp_unit": "us"}


def read_parquet(source: Path | bytes) -> Table:
    try:
        if isinstance(source, Path) and source.is_dir():
            return _read_parts(source)
        file = pa.BufferReader(source) if isinstance(source, bytes) else source
        with pq.ParquetFile(file, pre_buffer=False, **_OPTIONS) as parquet:
            # Reading all rows at once would take four times the memory of a column of vectors.
            # pyarrow 21 can't read a list of categories in a batch that spans two row groups.
            groups = (parquet.iter_batches(row_groups=[n]) for n in range(parquet.num_row_groups))
            table = pa.Table.from_batches(chain.from_iterable(groups), parquet.schema_arrow)
    except pa.ArrowException as error:
        raise ValueError(
            f"it can't be read as Parquet, so export it again: {first_line(error)}"
        ) from error
    table = _with_range_index(table)
    return Table(by_name(table.column_names, table.columns), lambda row: f"row {row + 1}")


def _with_range_index(table: pa.Table) -> pa.Table:
    """pandas stores an evenly spaced index as three numbers in the metadata, not as a column."""
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *table.column_names):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == len(table):  # The metadata outlives a later filter of the rows.
                table = table.append_column(str(index["name"]), pa.array(values, pa.int64()))
    return table


def _read_parts(folder: Path) -> Table:
    if (folder / "_delta_log").exists():
        raise ValueError("a Delta table keeps deleted rows in its files: export it as Parquet")
    found = ds.dataset(folder, format=ds.ParquetFileFormat(**_OPTIONS), partitioning="hive")
    parts = list(found.get_fragments())
    # The dataset's own schema is that of the first part, which may lack a column of another part.
    schemas = [found.schema, *(part.physical_schema for part in parts)]
    schema = pa.unify_schemas(schemas, promote_options="permissive")
    table = ds.dataset(folder, schema, found.format, partitioning="hive").to_table()

    def place(row: int) -> str:
        for part in parts:
            if row < (count := part.count_rows()):
                break
            row -= count
        return f"row {row + 1} of {relpath(part.path, folder)}"

    return Table(by_name(table.column_names, table.columns), place)
