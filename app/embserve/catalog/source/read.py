"""Recognizes a catalog file's format, and takes its columns from the file to arrays."""

import gzip
import logging
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from embserve.catalog.columns import Items, Layout
from embserve.catalog.source import arrays, inference, keys
from embserve.catalog.source.delimited import read_delimited
from embserve.catalog.source.json_lines import read_json
from embserve.catalog.source.numbers import Notation, stray_text
from embserve.catalog.source.parquet import read_parquet
from embserve.catalog.source.table import Array, Table, find_column, is_same_name
from embserve.errors import ModelError, first_line
from embserve.storage import text_table

PARQUET, GZIP = b"PAR1", b"\x1f\x8b"
ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # These begin zip and .xlsx files, and .xls files.


def read_items(
    path: Path,
    key: str,
    lists: Mapping[str, str] = {},
    delimiter: str | None = None,
    encoding: str | None = None,
) -> Items:
    """Reads Parquet, CSV or JSON. `lists` maps a text column to the separator that splits it.

    The arrays may be read-only, because they share pyarrow's memory. Raises ModelError.
    """
    try:
        table, rules = _read_table(path, key, lists, delimiter, encoding)
        return _to_items(path, table, rules, key, lists)
    except OSError as error:
        raise ModelError(f"{path} can't be read: {error.strerror or first_line(error)}") from error
    except (EOFError, zlib.error) as error:
        raise ModelError(f"{path} is damaged or cut short: copy it again") from error
    except (ValueError, pa.ArrowException) as error:
        raise ModelError(f"{path}: {first_line(error)}") from error


def _read_table(
    path: Path, key: str, lists: Mapping[str, str], delimiter: str | None, encoding: str | None
) -> tuple[Table, inference.Rules]:
    if path.is_dir():
        return read_parquet(path), inference.Rules()
    with path.open("rb") as file:
        if file.peek(4).startswith(PARQUET) and file.seekable():
            return read_parquet(path), inference.Rules()
        data = gzip.GzipFile(fileobj=file).read() if file.peek(2)[:2] == GZIP else file.read()
    if data.startswith(PARQUET):
        return read_parquet(data), inference.Rules()
    if data.startswith(ARCHIVES):
        raise ValueError("it is a spreadsheet or a zip archive: save the table as CSV")
    text = _decode(data, path, encoding)
    del data
    if not text or text.isspace():
        raise ValueError("it is empty: export it again")
    is_named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    if re.match(r'\s*(\[\s*)?\{\s*["}]', text) or (is_named_json and not delimiter):
        return read_json(text), inference.Rules(dates=True)
    table, delimiter = read_delimited(text, key, delimiter)
    # A key or a list such as `1,2` says nothing about how the file writes numbers.
    others = [
        cells
        for name, cells in table.columns.items()
        if not any(is_same_name(name, flagged) for flagged in (key, *lists))
    ]
    return table, inference.Rules(everything=True, notation=Notation(others, delimiter))


def _decode(data: bytes, path: Path, encoding: str | None) -> str:
    try:
        if encoding is None:
            return text_table.decode(data, path)
        text = data.decode(encoding).removeprefix("\ufeff")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    except LookupError as error:
        raise ValueError(f"--encoding {encoding} is unknown: give one such as cp1251") from error
    except (text_table.UnknownEncodingError, UnicodeDecodeError) as error:
        readable = re.split("[\0\ufffd]", data.decode(encoding or "utf-8", "replace"), maxsplit=1)
        line = readable[0].count("\n") + 1
        raise ValueError(
            f"line {line} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}: "
            "save the file as UTF-8, or give its encoding with --encoding"
        ) from error


def _to_items(
    path: Path, table: Table, rules: inference.Rules, key: str, lists: Mapping[str, str]
) -> Items:
    names = list(table.columns)
    if not any(map(len, table.columns.values())):
        raise ValueError("it holds no items: add a row for each item")
    spelled = {find_column(key, names, "--key"): key}
    for wanted in lists:
        if (name := find_column(wanted, names, "--list")) in spelled:
            raise ValueError(f"--list {wanted!r} names the key or another list: remove that flag")
        spelled[name] = wanted
    columns, cells = [], []
    for name in names:
        given = table.columns.pop(name)
        if name not in spelled and re.fullmatch(r"__index_level_\d+__", name):
            continue
        name = spelled.get(name, name)
        with table.reading(name):
            if name == key:
                typed = keys.checked(given, table.place)
            elif name in lists:
                typed = inference.split(arrays.standard(given), lists[name], rules.notation)
            else:
                typed = rules.apply(arrays.standard(given))
                if rules.everything and typed.type == arrays.TEXT:
                    _warn_if_nearly_numbers(path, table, name, typed)
        columns.append(arrays.describe(name, typed))
        cells.append(arrays.to_cells(typed))
    return Items(Layout(key, tuple(columns)), cells)


def _warn_if_nearly_numbers(path: Path, table: Table, name: str, cells: Array) -> None:
    """One cell such as `#DIV/0!` makes a column text, on which filters for numbers then fail."""
    if (row := stray_text(cells)) is not None:
        logging.getLogger("embserve.import").warning(
            "%s: column %r is read as text, because %s holds %.60r, which is not a number",
            *(path, name, table.place(row), cells[row].as_py()),
        )
