"""Reads a user's vocabulary file, and finds the table row of each entry.

A wrong guess would give every item another item's embedding. So if the file has two plausible
readings with different rows, the import stops and names the spec key that decides between them.
"""

import json
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from embserve.convert.spec.spellings import SPECIAL, is_doubtful, whole_number, with_spellings
from embserve.errors import ModelError, suggest
from embserve.storage import text_table
from embserve.storage.text_table import plain
from embserve.storage.vocabulary_file import LONGEST_ENTRY_BYTES

_log = logging.getLogger("embserve.import")
_DIGITS = re.compile(r" *(0|-?[1-9][0-9]{0,19})(?:\.0*)? *")
_PLAIN_DIGITS = re.compile(r"0|-?[1-9][0-9]{0,19}")
_TITLE = re.compile(r"(?i:#.*|id|key|value|name|token|word|label|vocab\w*|.*[_ ]id)|.*[a-z]I[dD]")
_ROW_WORD = re.compile(r"^(row|index|idx)|(row|rowid|index|idx|encoded)$")
_SAMPLE = 1000

Column = Sequence[str]
# The values, their rows (None if their order gives the rows), and their line or entry numbers.
_Listing = tuple[Column, Column | None, Sequence[int]]


@dataclass(frozen=True)
class Source:
    path: Path
    names: tuple[str, ...]  # The feature, table and file names, which a header may repeat.
    first_id: int = 0
    rows: int | None = None  # The table's row count, or None if the input has no table of its own.
    default_id: int | None = None
    reserved: tuple[int, ...] = ()  # Padding and default rows. Empty if the spec sets `first_id`.
    header: bool | None = None
    column: str | int | None = None
    id_column: str | int | Literal[False] | None = None
    separator: str | Literal[False] | None = None
    is_file: bool = True  # False for values from Python, which no spreadsheet has reformatted.

    @property
    def titles(self) -> list[str]:
        """The column names in the spec, which tell the header from any lines above it."""
        return [key for key in (self.column, self.id_column) if isinstance(key, str)]

    @property
    def room(self) -> int | None:
        """The number of entries that would fill the table."""
        return self.rows and self.rows - self.first_id - (self.default_id == self.rows - 1)

    def fits(self, column: Column) -> bool:
        """Whether most cells are valid row numbers. A few bad cells must not hide a row column."""
        numbers = map(whole_number, column[:_SAMPLE])
        fitting = sum(n is not None and 0 <= n <= (self.rows or 2**32) for n in numbers)
        return 2 * fitting > len(column[:_SAMPLE])

    def is_named(self, title: str) -> bool:
        """Whether a column title matches one of `names`, as `movieId` matches `movie`."""
        stems = {plain(name.removeprefix("t_")).removesuffix("id") for name in self.names}
        either = "|".join(stem.removesuffix("s") for stem in stems if stem)
        return bool(re.fullmatch(f"(raw)?({either})s?(id|name|key|value)?s?", plain(title)))

    def heads_rows(self, title: str) -> bool:
        stem = _ROW_WORD.sub("", plain(title))
        return stem != plain(title) and (not stem or self.is_named(stem))


@dataclass(frozen=True)
class Entries:
    ids: dict[str, int]
    whole_numbers: bool

    @property
    def examples(self) -> tuple[str, ...]:
        usual = (entry for entry in self.ids if not SPECIAL.fullmatch(entry))
        return tuple(islice(usual, 8)) or tuple(islice(self.ids, 1))


def read_entries(source: Source) -> Entries:
    try:
        text = text_table.read_text(source.path)
        if source.path.suffix.lower() == ".json":
            return _number(*_read_json(text, source), "entry", source)
        return _number(*_read_table(text, source), "line", source)
    except OSError as error:
        raise ModelError(f"the vocabulary {source.path} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source.path}: {error}") from error


def take_entries(given: Any, source: Source) -> Entries:
    """Takes a mapping from values to rows, or the values in row order. Raises ValueError."""
    is_mapping = hasattr(given, "items")
    if isinstance(given, set | frozenset) or not hasattr(given, "__iter__"):
        raise ValueError(
            "its vocabulary must map each value to its row, or list the values in the order of "
            f"their rows, which a {type(given).__name__} doesn't"
        )
    pairs = list(given.items()) if is_mapping else [(value, 0) for value in given]
    values, rows = ([_as_text(pair[side]) for pair in pairs] for side in (0, 1))
    if is_mapping and source.fits(values) and not any(map(whole_number, rows)) and len(rows) > 1:
        raise ValueError("its vocabulary maps rows to values: swap the keys and the values")
    places = range(1, len(values) + 1)
    source = replace(source, is_file=False)
    return _number(values, rows if is_mapping else None, places, "vocabulary entry", source)


def _as_text(value: Any) -> str:
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError(f"its vocabulary holds {value!r}, which is no string or whole number")
    return str(value)


def _read_json(text: str, source: Source) -> _Listing:
    stored = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    values = [value for _, value in stored] if isinstance(stored, tuple) else stored
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise ValueError("it must be a list or an object that holds only strings and numbers")
    places = range(1, len(values) + 1)
    if isinstance(stored, list):
        return values, None, places
    keys = [key for key, _ in stored]
    is_reversed = source.fits(keys) and not source.fits(values)
    all_fit = all(key.isdecimal() and int(key) < (source.rows or 2**32) for key in keys)
    is_unclear = all_fit and source.fits(values) and keys != values
    if str(source.id_column) in ("0", "1"):
        is_reversed = str(source.id_column) == "0"
    elif is_unclear and (_counts_rows(keys) or not _counts_rows(values)):
        raise ValueError("its keys or its values may be the rows: set `id_column` to 0 or to 1")
    return (values, keys, places) if is_reversed else (keys, values, places)


def _read_table(text: str, source: Source) -> _Listing:
    suffix, separator = source.path.suffix.lower(), source.separator
    is_csv, has_tabs = suffix in (".csv", ".tsv"), re.search(r"\S\t+\S", text[: 1 << 16])
    if separator is None and suffix != ".csv" and (has_tabs or suffix == ".tsv"):
        separator = "\t"
    rows: text_table.Rows
    if separator is False or not (
        separator or is_csv or (source.column, source.id_column) != (None, None)
    ):
        rows = {n: (line,) for n, line in enumerate(text.split("\n"), 1) if line.strip()}
    else:
        rows = text_table.split(text, separator, source.titles, quoted=is_csv or separator != "\t")
    if not rows:
        raise ValueError("it holds no entry")
    width = max(map(len, rows.values()))
    columns = [[row[i] if i < len(row) else "" for row in rows.values()] for i in range(width)]
    if source.separator is None:
        _refuse_other_cuts(list(islice(rows.values(), _SAMPLE)), source, is_csv)
    has_header = bool(source.titles) or _has_header(columns, source, is_csv)
    titles = [column[0].strip() if has_header else "" for column in columns]
    columns, lines = [column[has_header:] for column in columns], list(rows)[has_header:]
    values, ids = _choose_columns(columns, titles, source)
    # A blank line could hold a row's place, unless the entries fill the table without it.
    for expected, line in enumerate(lines, min(rows) + 1 if has_header else 1):
        if ids is None and line != expected and len(lines) != source.room:
            raise ValueError(f"line {expected} is blank: remove it, or write a placeholder there")
    return columns[values], None if ids is None else columns[ids], lines


def _refuse_other_cuts(rows: list[tuple[str, ...]], source: Source, is_csv: bool) -> None:
    """Refuses lines that split in two ways: `Oslo 2` may hold a row, `1,001` may be one number."""
    lines = [",".join(row).strip(", ") for row in rows]
    numbers = [line for line in lines if whole_number(line) is not None]
    fields = [parts for line in lines if len(parts := re.split(r"[,;|:= ]+", line)) > 1]
    if any(len(row) > 1 for row in rows):  # An unquoted comma may lie within a value.
        is_unclear = len(numbers) >= len(lines) - 1 and any("," in line for line in numbers)
        is_unclear |= len(rows[0]) == 1 and not source.titles
    else:
        is_unclear = not is_csv and any(re.fullmatch(r'"[^"]+"', line) for line in lines)
        is_unclear |= len(fields) == len(lines) > 1 and _counts_rows([parts[0] for parts in fields])
        for place in (0, 1, -1) if len(fields) > len(lines) / 2 > len(numbers) else ():
            rests = {(*parts[:place], *parts[place:][1:]) for parts in fields}
            is_marked = all(re.search(r"[,;|]|^[-+.\de ]+$", line) for line in lines[1:])
            judge = replace(source, rows=None) if is_marked else source
            is_unclear |= len(rests) == len(fields) and judge.fits([f[place] for f in fields])
    if is_unclear:
        raise ValueError(
            f"a line such as {lines[-1][:60]!r} may be one value or several: set `separator` to "
            "false or to the character between them, and name the `column` if a title comes first"
        )


def _has_header(columns: Sequence[Column], source: Source, is_csv: bool) -> bool:
    count, tops = len(columns[0]), [column[0].strip() for column in columns]
    if source.header is not None or any(map(_counts_rows, columns[1:])):
        return bool(source.header)
    if count == 1:
        return source.room != 1 and any(map(source.is_named, tops))
    fills_table = count in (source.room, source.rows and source.rows - source.first_id)
    stands_out = any(map(_stands_out, columns))
    is_named = any(source.is_named(top) for top in tops)
    # pandas writes its index as a first column without a title.
    is_indexed = len(tops) > 1 and not tops[0] and source.fits(columns[0][1:])
    if is_indexed or (stands_out and any(map(source.heads_rows, tops[1:]))):
        return True
    if is_named and (stands_out or not fills_table):
        return True
    # A CSV file usually has a header, and pandas gives an unnamed column the title 0.
    is_usual = (tops[-1] == "0" and columns[-1][1] != "1") or not (
        fills_table or SPECIAL.fullmatch(tops[0]) or re.search(r"\d", "".join(tops))
    )
    has_title = not fills_table and any(map(source.is_named, columns[0][1:4]))
    is_title = is_named or any(_TITLE.fullmatch(top) for top in tops)
    if not (is_title or stands_out or has_title or (is_csv and is_usual and len(tops[-1]) > 0)):
        return False
    if count - 1 == source.room and not (fills_table or has_title):
        return True
    raise ValueError(
        f"its first line, {tops[0][:60]!r}, may be a header or an entry: say which, as vocabulary "
        f'= {{ file = "{source.path.name}", header = true }} or false. If it is a title above the '
        "header, name the `column`"
    )


def _stands_out(column: Column) -> bool:
    """Whether the first cell's pattern of digits differs from that of every other cell."""
    shapes = [
        "0"
        if whole_number(cell) is not None
        else re.sub(r"\d+", "0", cell) * bool(re.search(r"\d", cell))
        for cell in column[:_SAMPLE]
        if not SPECIAL.fullmatch(cell.strip())
    ]
    if SPECIAL.fullmatch(column[0].strip()) or len(shapes) < 2 or shapes[0] in shapes[1:]:
        return False
    return not shapes[0] or (len(set(shapes[1:])) == 1 and len(shapes) > 2)


def _choose_columns(
    columns: Sequence[Column], titles: Column, source: Source
) -> tuple[int, int | None]:
    """Returns the column of values, and the column of rows (None if line order gives the rows)."""

    def find(key: str | int) -> int:
        found = [i for i, title in enumerate(titles) if key in (i, title)]
        found = found or [i for i, t in enumerate(titles) if t and plain(t) == plain(str(key))]
        if len(found) != 1:
            raise ValueError(f"{len(found)} columns are {key!r}; {suggest(str(key), titles)}")
        return found[0]

    ids = None if source.id_column is None or source.id_column is False else find(source.id_column)
    used = [i for i, column in enumerate(columns) if any(column) and i != ids] or [0]
    numbered = {i for i in used if source.fits(columns[i])}
    untitled = {i for i in used if not source.heads_rows(titles[i])} or set(used)
    named = {i for i in untitled if source.is_named(titles[i])}
    likely = (named - numbered) or (named | (untitled - numbered)) or untitled
    if source.column is None and len(likely) > 1:
        raise ValueError(f"it has {len(columns)} columns: say which `column` holds the values")
    values = min(likely) if source.column is None else find(source.column)
    if source.id_column is not None or len(columns) == 1:
        return values, ids

    source = replace(source, names=(*source.names, titles[values]))
    others, order = [i for i in used if i != values], tuple(range(len(columns[values])))
    chosen = [i for i, title in enumerate(titles) if i != values and source.heads_rows(title)]
    rows = {i: tuple(map(whole_number, columns[i])) for i in {*numbered, *chosen} - {values}}
    # A column is titled as the rows. Another column competes with it only if that column has a
    # title, has no duplicates, and differs from the line order.
    if chosen:
        rows = {
            i: r
            for i, r in rows.items()
            if i in chosen or (titles[i] and len(set(r)) == len(r) and r != order)
        }
    elif len(others) == 1 and (not any(titles) or plain(titles[others[0]]) in ("0", "id")):
        chosen = [i for i in rows if _counts_rows(columns[i])]
    if len({*rows.values(), *([] if chosen else [order])}) > 1:
        listed = " or ".join(repr(titles[i] or i) for i in sorted(rows))
        raise ValueError(
            f"the rows may be in column {listed}, or follow the order of the lines: set "
            "`id_column` to the column, or to false for the order"
        )
    return values, chosen[0] if chosen else None


def _counts_rows(column: Column) -> bool:
    """Whether the column holds consecutive numbers that start at 0, 1 or 2, in any order."""
    numbers = set(map(whole_number, column)) if whole_number(column[0]) is not None else set()
    return any(numbers == set(range(start, start + len(column))) for start in range(3))


def _number(
    values: Column, rows: Column | None, places: Sequence[int], unit: str, source: Source
) -> Entries:
    def refuse(index: int, problem: str) -> ValueError:
        return ValueError(f"{unit} {places[index]} {problem}")

    if not values:
        raise ValueError("it holds no entry")
    digits = _DIGITS if source.is_file else _PLAIN_DIGITS
    if is_numeric := all(digits.fullmatch(value) or SPECIAL.fullmatch(value) for value in values):
        is_numeric = not all(map(SPECIAL.fullmatch, values))
    numbers = list(map(whole_number, rows)) if rows else range(len(values))
    if rows and source.first_id and source.first_id == min(number or 0 for number in numbers):
        raise ValueError(f"its rows already start at {source.first_id}: remove `first_id`")
    if not rows and len(values) < (source.room or 0):
        for row in source.reserved:
            if 0 <= row < len(values) and not SPECIAL.fullmatch(values[row]):
                problem = f"would take row {row}, which is for padding or unknown values"
                raise refuse(row, f"{problem}: set `first_id` to the row of the first entry")
        spare = f"{source.path} has {len(values)} entries for {source.room} rows"
        _log.warning("%s; the first, %r, is row %d", spare, values[0][:60], source.first_id)
    suspects = "the file, its `header`" if source.is_file else "the entries"
    limit, ids = min(source.rows or 2**32, 2**32), dict[str, int]()
    for index, (value, number) in enumerate(zip(values, numbers, strict=True)):
        if source.is_file and not value.isalnum():
            if is_doubtful(value):
                raise refuse(index, "may have been rounded or reformatted: save plain digits")
            value = found[1] if is_numeric and (found := _DIGITS.fullmatch(value)) else value
        if value in ids:
            raise refuse(
                index,
                f"repeats {value[:60]!r} from {unit} {places[list(ids).index(value)]}: keep one",
            )
        if len(value) > LONGEST_ENTRY_BYTES // 4:
            raise refuse(index, f"is longer than {LONGEST_ENTRY_BYTES // 4} characters")
        if number is None:
            raise refuse(index, "has no whole number for its row")
        ids[value] = row = source.first_id + number
        if not 0 <= row < limit:
            problem = f"would be row {row}, but the table has rows 0 to {limit - 1}"
            raise refuse(index, f"{problem}: check {suspects} and the `first_id`")
    return Entries(with_spellings(ids), is_numeric)
