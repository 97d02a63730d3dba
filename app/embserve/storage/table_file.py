"""Streams tables to and from safetensors files. The library would need twice a table's memory."""

import json
import mmap
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch

from embserve.errors import ModelError
from embserve.model.manifest import TableInfo
from embserve.storage.atomic_files import read_into
from embserve.storage.safetensors_header import LENGTH_BYTES, StoredTensor, read_header
from embserve.tables import memory
from embserve.tables.rows import Table

_FLOAT_CODES = {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}
_ALIGNMENT = 64
_READ_BYTES = 16 << 20


def write_tables(
    folder: Path,
    tables: Sequence[TableInfo],
    chunks_of: Callable[[TableInfo], Iterable[torch.Tensor]],
) -> None:
    """Writes tables that share a file. Rows for which no chunk comes are left to `write_rows`."""
    entries, start = {}, 0
    for table in tables:
        entries[table.name] = _entry(table) | {"data_offsets": [start, start + table.bytes]}
        start += table.bytes
    header = json.dumps(entries).encode()
    header = header.ljust(memory.round_up(LENGTH_BYTES + len(header), _ALIGNMENT) - LENGTH_BYTES)
    with (folder / tables[0].file).open("wb") as file:
        file.write(len(header).to_bytes(LENGTH_BYTES, "little") + header)
        file.truncate(file.tell() + start)
    for table in tables:
        write_rows(folder, table, 0, chunks_of(table))


def write_rows(folder: Path, table: TableInfo, first: int, chunks: Iterable[torch.Tensor]) -> None:
    """Writes encoded rows from row `first` on. Several processes may write to one file at once."""
    with (folder / table.file).open("r+b") as file:
        file.seek(read_header(file)[0][table.name].span.start + first * table.row_bytes)
        for chunk in chunks:
            file.write(chunk.numpy().data)


def read_tables(
    folder: Path,
    tables: Sequence[TableInfo],
    mapped: Collection[str],
    only: Mapping[str, range] | None = None,
    on_progress: Callable[[], None] = lambda: None,
    may_grow: bool = False,
) -> dict[str, Table]:
    """Memory-maps the tables in `mapped` (copy-on-write), and reads the others into huge pages.

    If `only` is given, it maps each table's name to the range of rows to load. If the tables
    `may_grow`, the large ones get room to do so without a copy.
    """
    starts = table_starts(folder, tables)
    if only:
        starts = {t.name: starts[t.name] + only[t.name].start * t.row_bytes for t in tables}
        tables = [replace(table, rows=len(only[table.name])) for table in tables]
    roomy = {t for t in tables if may_grow and t.bytes >= memory.LEAST_BYTES_WITH_ROOM}
    copied = [table for table in tables if table.name not in mapped and table not in roomy]
    homes = dict(zip(copied, memory.allocate([(t.rows, t.row_bytes) for t in copied]), strict=True))
    homes |= {t: memory.with_room(t.rows, t.row_bytes) for t in roomy if t.name not in mapped}
    loaded = {}
    for table in tables:
        with (folder / table.file).open("rb", buffering=0) as file:
            start = starts[table.name]
            if table in homes:
                data = _fill(homes[table], file, start, on_progress)
            elif table in roomy:
                data = memory.with_room(table.rows, table.row_bytes, (file.fileno(), start))
            else:
                data = _map(table, file, start)
        loaded[table.name] = Table(data, table.dim, table.dtype)
    return loaded


def map_cold(folder: Path, table: TableInfo) -> Table:
    """Maps a table so that a few lookups make only their own pages resident, and not all of it."""
    with (folder / table.file).open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        data = _map(table, file, table_starts(folder, [table])[table.name], mmap.MADV_RANDOM)
    return Table(data, table.dim, table.dtype)


def table_starts(folder: Path, tables: Sequence[TableInfo]) -> dict[str, int]:
    """Returns each table's byte offset in its file, after checking it against the manifest."""
    starts = {}
    for name in {table.file for table in tables}:
        path, held = folder / name, [table for table in tables if table.file == name]
        try:
            with path.open("rb") as file:
                stored, _ = read_header(file)
            found = [stored[table.name] for table in held]
        except (ValueError, KeyError) as error:
            raise ModelError(f"{name} is not a safetensors file of this model's tables") from error
        size = path.stat().st_size
        for table, tensor in zip(held, found, strict=True):
            start = starts[table.name] = tensor.span.start
            if tensor != StoredTensor(**_entry(table), span=range(start, start + table.bytes)):
                raise ModelError(f"table {table.name!r} in {name} is not as the manifest says")
            if tensor.span.stop > size:
                raise ModelError(f"{name} is cut off within table {table.name!r}")
    return starts


def _entry(table: TableInfo) -> dict[str, Any]:
    if table.dtype in _FLOAT_CODES:
        return {"dtype": _FLOAT_CODES[table.dtype], "shape": [table.rows, table.dim]}
    return {"dtype": "U8", "shape": [table.rows, table.row_bytes]}


def _fill(
    data: torch.Tensor, file: BinaryIO, start: int, on_progress: Callable[[], None]
) -> torch.Tensor:
    home, name = data.view(-1).numpy().data, Path(file.name).name
    for done in range(0, len(home), _READ_BYTES):
        read_into(home[done : done + _READ_BYTES], file.fileno(), start + done, name)
        on_progress()
    return data


def _map(
    table: TableInfo, file: BinaryIO, start: int, advice: int = mmap.MADV_NORMAL
) -> torch.Tensor:
    lead = start % mmap.ALLOCATIONGRANULARITY
    size = lead + table.bytes
    mapping = mmap.mmap(file.fileno(), size, memory.COPY_ON_WRITE, offset=start - lead)
    mapping.madvise(advice)
    return memory.view(mapping, lead, table.rows, table.row_bytes)
