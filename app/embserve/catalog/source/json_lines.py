"""Reads JSON lines, or one JSON array of objects.

pyarrow reads a regular file quickly. Python's parser reads any other, and locates faults.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from embserve.catalog.source.numbers import EXACT_BELOW
from embserve.catalog.source.table import Array, CellError, Table, by_name

_SAMPLE = 1000
_BLOCK = 16 << 20  # pyarrow can't parse a line that is longer than its block.
_BETWEEN = re.compile(r"[\s,]*")
_ARRAY_START = re.compile(r"\s*\[")
_KINDS = {str: "text", int: "a number", float: "a number", bool: "a boolean", list: "a list"}


def read_json(text: str) -> Table:
    sample = _parse_in_python(text, _SAMPLE)
    with suppress(pa.ArrowException):
        if columns := _parse_in_arrow(text, sample):
            return Table(columns, sample.place)
    return _parse_in_python(text, None)


def _as_lines(text: str) -> str:
    """Puts each object of an array on its own line.

    JSON forbids tabs and line ends in a string, so pyarrow rejects any string that this changes.
    """
    if not _ARRAY_START.match(text):
        return text
    return re.sub(r"\}\s*,\s*\{", "}\n{", text.strip()[1:-1].replace("\n", "\t"))


def _parse_in_arrow(text: str, sample: Table) -> dict[str, Array] | None:
    """Returns None if pyarrow may have rounded a whole number."""
    # Without a stated type, pyarrow would turn keys that look like dates into timestamps.
    texts = [name for name, cells in sample.columns.items() if cells.type == pa.string()]
    table = pyarrow.json.read_json(
        pa.BufferReader(_as_lines(text).encode()),
        pyarrow.json.ReadOptions(block_size=_BLOCK),
        pyarrow.json.ParseOptions(pa.schema((name, pa.large_string()) for name in texts)),
    )
    table.validate(full=True)
    columns = sample.columns | by_name(table.column_names, table.columns)
    for cells in columns.values():
        values = cells.flatten() if pa.types.is_list(cells.type) else cells
        if values.type == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) >= EXACT_BELOW:
            return None
    return columns


def _parse_in_python(text: str, limit: int | None) -> Table:
    records = [record for _, record in islice(_records(text), limit)]
    names = dict.fromkeys(chain.from_iterable(records))
    # Every item gets a cell in every column, so names that hold data would take quadratic memory.
    if len(names) * len(records) > 500 * sum(map(len, records)):
        raise ValueError("nearly every item has fields of its own: give the items the same fields")
    table = Table({}, partial(_place, text))
    for name in names:
        with table.reading(name):
            table.columns[name] = _to_array([record.get(name) for record in records])
    return table


def _to_array(cells: list[Any]) -> Array:
    is_list = _common_kind(cells, range(len(cells)), _KINDS) == "a list"
    if is_list:
        rows = (row for row, cell in enumerate(cells) for _ in cell or ())
        scalars = {kind: name for kind, name in _KINDS.items() if kind is not list}
        _common_kind(list(chain.from_iterable(filter(None, cells))), rows, scalars)
    try:
        return pa.array(cells)
    except (OverflowError, pa.ArrowInvalid):
        # Only text holds these whole numbers exactly.
        return pa.array([cell and _as_text(cell) for cell in cells] if is_list else _as_text(cells))


def _as_text(numbers: list[Any]) -> list[str | None]:
    return [None if number is None else str(number) for number in numbers]


def _common_kind(values: list[Any], rows: Iterable[int], kinds: dict[type, str]) -> str | None:
    found = {kinds.get(kind) for kind in set(map(type, values)) - {type(None)}}
    if len(found) > 1 or None in found:
        first = None
        for row, value in zip(rows, values, strict=True):
            if value is None:
                continue
            if (kind := kinds.get(type(value))) is None:
                raise CellError(
                    row,
                    "a catalog can't hold objects or nested lists: flatten or remove the column",
                )
            if kind != (first := first or kind):
                raise CellError(
                    row,
                    f"{value!r:.60} is {kind}, but an earlier value is {first}: "
                    "write one type throughout, and null for a missing value",
                )
    return next(iter(found), None)


def _records(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object and its offset in the text."""
    decode = json.JSONDecoder(object_pairs_hook=without_repeats).raw_decode
    end, stop = 0, len(text)
    if opening := _ARRAY_START.match(text):
        end, stop = opening.end(), len(text.rstrip()) - 1
        if text[stop] != "]":
            raise ValueError(f"{_line(text, stop)} doesn't close the JSON array: export it again")
    while (gap := _BETWEEN.match(text, end)) and (start := gap.end()) < stop:
        try:
            record, end = decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short fails only on the next line, so the start is named.
            raise ValueError(
                f"{_line(text, start)} is not valid JSON, so correct that item: {error}"
            ) from error
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{_line(text, start)}: {error}") from error
        if not isinstance(record, dict):
            raise ValueError(f"{_line(text, start)} is not an object: write each item as {{...}}")
        yield start, record


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"two fields are named {name!r}: rename or remove one")
    return record


def _place(text: str, row: int) -> str:
    line = _line(text, next(islice(_records(text), row, None))[0])
    return f"item {row + 1} on {line}" if _ARRAY_START.match(text) else line


def _line(text: str, offset: int) -> str:
    number = text.count("\n", 0, offset) + 1
    return f"line {number}"
