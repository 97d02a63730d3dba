"""Streams JSON lines. pyarrow parses a regular piece quickly, and Python parses any other."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from embserve.catalog.source.json_lines import without_repeats
from embserve.catalog.source.numbers import EXACT_BELOW
from embserve.catalog.source.table import Array, is_same_name
from embserve.experiments.scoring.sources.blocks import Block, Source, Wanted, reading
from embserve.experiments.scoring.sources.text import Piece, TextFile
from embserve.runtime.decode.table.cells import Column, is_nested
from embserve.runtime.decode.table.fields import Fault, Faults

_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)
_NOT_ARROW = pa.ArrowException, OverflowError, TypeError, UnicodeError


def json_source(file: TextFile, start: str, keep: Collection[str]) -> Source:
    """Reads the whole file once, since any line may bring a new field, or another type for one."""
    first_line = start.lstrip().partition("\n")[0].rstrip()
    if first_line.startswith("[") or first_line == "{":
        raise ValueError(
            "it is JSON, but not JSON lines: write one object on each line, as pandas does with "
            "to_json(orient='records', lines=True)"
        )
    types: dict[str, pa.DataType] = {}
    for piece in file.pieces():
        for name, column in _parse(piece)[0].items():
            kind = types.setdefault(name, pa.null())
            if any(is_same_name(name, kept) for kept in keep):
                types[name] = _widened(kind, column)
    if not types and (faults := _parse(next(file.pieces()))[1]):
        raise ValueError(f"row 1: {faults[min(faults)].problem}")
    return Source(list(types), pa.schema(types), [partial(_blocks, file)])


def _blocks(file: TextFile, wanted: Wanted) -> Iterator[Block]:
    first = 0
    with reading(file.path):
        for piece in file.pieces():
            columns, faults, count = _parse(piece)
            yield from Block(
                range(count),
                partial(_place, str(file.path), piece, first),
                piece.share,
                {name: columns[name] for name in wanted.columns if name in columns},
                [_kept(columns.get(own.name, pa.nulls(count)), own.type) for own in wanted.kept],
                faults,
            ).split(wanted.most_rows)
            first += count


def _place(path: str, piece: Piece, first: int, row: int) -> str:
    lines = [number for number, line in enumerate(piece.text.split("\n"), 1) if line.strip()]
    return f"{path}, row {first + row + 1} (line {piece.lines_above + lines[row]})"


def _parse(piece: Piece) -> tuple[dict[str, Column], Faults, int]:
    lines = [own for line in piece.text.split("\n") if (own := line.strip())]
    with suppress(ValueError, RecursionError, pa.ArrowException):
        if columns := _parse_in_arrow(lines):
            return columns, {}, len(lines)
    records, faults = [], Faults()
    for row, line in enumerate(lines):
        try:
            records.append(_record(line))
        except (ValueError, RecursionError) as error:
            records.append({})
            faults[row] = Fault(None, f"it is no valid JSON object: {_problem(error)}")
    names = dict.fromkeys(name for record in records for name in record)
    if len(names) * len(records) > 500 * max(sum(map(len, records)), len(records)):
        raise ValueError("nearly every line has fields of its own: give the lines the same fields")
    return {name: [record.get(name) for record in records] for name in names}, faults, len(lines)


def _record(line: str) -> dict[str, Any]:
    record = _DECODER.decode(line.removesuffix(",").removeprefix("\ufeff"))
    if not isinstance(record, dict):
        raise ValueError("write each row as {...}")
    return record


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at character {error.colno}"
    return str(error)


def _parse_in_arrow(lines: list[str]) -> dict[str, Array] | None:
    """Returns None if pyarrow may have changed a value, or miscounted the rows."""
    if not lines or any(line[0] != "{" for line in lines):
        return None
    # Without a stated type, pyarrow would turn text that looks like a date into a timestamp.
    texts = [name for name, value in _record(lines[0]).items() if isinstance(value, str)]
    data = "\n".join(lines).encode()
    table = pyarrow.json.read_json(
        pa.BufferReader(data),
        pyarrow.json.ReadOptions(block_size=len(data) + 1),
        pyarrow.json.ParseOptions(pa.schema(dict.fromkeys(texts, pa.string()))),
    )
    table.validate(full=True)
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    is_exact = len(table) == len(lines) and not any(map(_may_be_changed, columns.values()))
    return columns if is_exact else None


def _may_be_changed(cells: Array) -> bool:
    if is_nested(cells):
        return _may_be_changed(cells.flatten())
    if pa.types.is_struct(cells.type):
        return any(map(_may_be_changed, cells.flatten()))
    if pa.types.is_floating(cells.type):
        return (pc.max(pc.abs(cells)).as_py() or 0) >= EXACT_BELOW
    return bool(pa.types.is_timestamp(cells.type))


def _widened(kind: pa.DataType, column: Column) -> pa.DataType:
    """Returns a type that holds `kind` and the column's values. Text can hold any JSON."""
    try:
        own = pa.array(column) if isinstance(column, list) else column
        if kind in (pa.null(), own.type) or own.type == pa.null():
            return kind if own.type == pa.null() else own.type
        schemas = [pa.schema({"": each}) for each in (kind, own.type)]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except _NOT_ARROW:
        return pa.string()


def _kept(column: Column, kind: pa.DataType) -> Array:
    if not isinstance(column, list) and column.type == kind:
        return column
    values = column if isinstance(column, list) else column.to_pylist()
    if kind == pa.string():
        values = [own if isinstance(own, str | None) else json.dumps(own) for own in values]
    return pa.array(values, kind)
