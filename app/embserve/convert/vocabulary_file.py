"""Reads a vocabulary from a text, CSV or JSON file. A form that could shift its rows is refused."""

import codecs
import csv
import io
import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from embserve.errors import ModelError, suggest
from embserve.model.vocabulary import LONGEST_ENTRY_BYTES

_log = logging.getLogger("embserve.import")
_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,19})(?:\.0*)?")
_SPECIAL = re.compile(r"\W.*\W|_.*_|pad(ding)?|unk(nown)?|oov|other|none|null|mask|default", re.I)
_HEADER_WORD = re.compile(r"id|key|value|name|token|word|entry|label|vocab(ulary)?|raw(id|value)")
_ID_COLUMN = re.compile(r"|row|rowid|code|.*(index|idx|encoded)")  # pandas leaves its own unnamed.
_HEADER_SAMPLE = 1000


@dataclass(frozen=True)
class Source:
    path: Path
    names: tuple[str, ...]  # The feature's and its table's, by which a header is known.
    first_id: int = 0
    rows: int | None = None  # The table's, where entries are its rows.
    default_id: int | None = None
    header: bool | None = None
    column: str | int | None = None
    id_column: str | int | None = None

    @property
    def room(self) -> int | None:
        """How many entries would fill the table."""
        return self.rows and self.rows - self.first_id - (self.default_id == self.rows - 1)


@dataclass(frozen=True)
class Entries:
    ids: dict[str, int]
    whole_numbers: bool

    @property
    def examples(self) -> tuple[str, ...]:
        usual = (entry for entry in self.ids if not _SPECIAL.fullmatch(entry))
        return tuple(islice(usual, 8)) or tuple(islice(self.ids, 1))


@dataclass(frozen=True)
class _Listing:
    values: list[str]
    lines: Sequence[int]
    ids: list[int] | None = None  # If the file gives them.


def read_entries(source: Source) -> Entries:
    try:
        content = _decode(source.path)
        kind = source.path.suffix.lower()
        if kind == ".json":
            listing = _read_json(content)
        elif kind in (".csv", ".tsv"):
            listing = _read_table(content, source, "\t" if kind == ".tsv" else None)
        else:
            listing = _read_lines(content, source)
        return _number(listing, source)
    except OSError as error:
        raise ModelError(f"the vocabulary {source.path} can't be read: {error.strerror}") from error
    except (ValueError, csv.Error, RecursionError) as error:
        raise ModelError(f"{source.path}: {error}") from error


def _decode(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer: fetch the file with `git lfs pull`")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        content = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        # As a spreadsheet saves it. A file that is partly UTF-8 is damaged instead.
        if is_wide or not data.decode(errors="ignore").isascii():
            raise ValueError(f"line {line} is not valid text: save the file as UTF-8") from error
        _log.warning("%s: line %d is not UTF-8, so the file is read as Windows-1252", path, line)
        content = data.decode("cp1252")
    if "\0" in content:
        raise ValueError("this is not a text file: save it as UTF-8")
    content = content.replace("\r\n", "\n")
    return content if "\n" in content else content.replace("\r", "\n")


def _read_lines(content: str, source: Source) -> _Listing:
    values = content.split("\n")
    while values and not values[-1].strip():
        values.pop()
    skipped = int(_has_header(values, source))
    return _Listing(values[skipped:], range(1 + skipped, len(values) + 1))


def _read_table(content: str, source: Source, delimiter: str | None) -> _Listing:
    top = content.partition("\n")[0]
    delimiter = delimiter or next((mark for mark in ",;\t" if mark in top), ",")
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, strict=True)
    rows, lines = [], []
    try:
        for row in reader:
            rows.append(row)
            lines.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid CSV: {error}") from error
    while rows and not "".join(rows[-1]).strip():
        rows.pop()
    for row, line in zip(rows, lines, strict=False):
        if not row or len(row) != len(rows[0]):
            problem = f"has {len(row)} fields, and line 1 has {len(rows[0])}" if row else "is blank"
            raise ValueError(f"line {line} {problem}")
    columns = [list(column) for column in zip(*rows, strict=True) if any(column)] or [[]]

    named = isinstance(source.column, str) or isinstance(source.id_column, str)
    if len(columns) == 1:
        has_header = named or _has_header(columns[0], source, is_usual=True)
    elif source.header is not None or named:
        has_header = named or bool(source.header)
    else:
        has_header = any(
            _heads_numbers(column) or _names_feature(column[0], source) or _plain(column[0]) == "id"
            for column in columns
        )
        if not has_header and isinstance(source.column, int) and source.column < len(columns):
            has_header = _has_header(columns[source.column], source, is_usual=True)
    titles = [column[0].strip() for column in columns if column] if has_header else []
    columns = [column[has_header:] for column in columns]
    lines = lines[has_header : len(rows)]
    values, ids = _choose_columns(columns, titles, source)
    if ids is None:
        return _Listing(columns[values], lines)
    given = [_id_in(cell.strip(), line) for cell, line in zip(columns[ids], lines, strict=True)]
    return _Listing(columns[values], lines, given)


def _choose_columns(
    columns: list[list[str]], titles: list[str], source: Source
) -> tuple[int, int | None]:
    def find(wanted: str | int) -> int:
        if isinstance(wanted, int) and 0 <= wanted < len(columns):
            return wanted
        if wanted not in titles:
            raise ValueError(f"line 1 has no column {wanted!r}; {suggest(str(wanted), titles)}")
        return titles.index(str(wanted))

    def sole(found: Iterable[int]) -> int | None:
        first, *more = *found, None
        return first if len(more) == 1 else None

    ids = sole(i for i, title in enumerate(titles) if _ID_COLUMN.fullmatch(_plain(title)))
    ids = ids if source.id_column is None else find(source.id_column)
    others = [i for i in range(len(columns)) if i != ids] or [0]
    values = sole(others) if source.column is None else find(source.column)
    if values is None:
        values = sole(i for i in others if titles and _names_feature(titles[i], source))
    if ids is None or ids == values:
        counting = [i for i, column in enumerate(columns) if i != values and _counts_rows(column)]
        ids = sole(counting) if len(columns) == 2 else None
        values = 1 - ids if ids is not None and values is None else values
        # Numbers beside the values may be their ids, or only their counts.
        rivals = [column for i, column in enumerate(columns) if i != values and _are_whole(column)]
        unclear = len(columns) == 2 or any(map(_counts_rows, rivals))
        if ids is None and rivals and unclear and source.column is None:
            values = None
    if values is None:
        raise ValueError(
            f"line 1 has {len(columns)} columns: say in the spec which `column` holds the values "
            "and, unless their order gives their rows, which `id_column` does"
        )
    return values, ids


def _are_whole(column: Iterable[str]) -> bool:
    return all(_WHOLE.fullmatch(cell.strip()) for cell in column)


def _counts_rows(column: list[str]) -> bool:
    """Whether it holds each number from 0, 1 or 2 up, in any order."""
    if not column or not _are_whole(column):
        return False
    numbers = {int(float(cell)) for cell in column}
    return len(numbers) == len(column) == max(numbers) - min(numbers) + 1 and 0 <= min(numbers) <= 2


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _names_feature(title: str, source: Source) -> bool:
    stems = {_plain(name.removeprefix("t_")).removesuffix("id") for name in source.names}
    stems = {stem.removesuffix("s") for stem in stems} - {""}
    return any(re.fullmatch(f"(raw)?{s}s?(id|name|key|value)?s?", _plain(title)) for s in stems)


def _heads_numbers(column: list[str]) -> bool:
    first, rest = column[0].strip(), column[1:_HEADER_SAMPLE]
    return bool(rest) and not re.search(r"\d", first) and _are_whole(rest)


def _has_header(values: list[str], source: Source, is_usual: bool = False) -> bool:
    """By the first line's wording, and by which reading fills the table."""
    if source.header is not None or len(values) < 2:
        return bool(source.header)
    first = values[0].strip()
    if not first or _SPECIAL.fullmatch(first):
        return False
    has_digits = [bool(re.search(r"\d", value)) for value in values[:_HEADER_SAMPLE]]
    stands_out = not has_digits[0] and all(has_digits[1:])
    is_title = bool(
        _HEADER_WORD.fullmatch(_plain(first)) or re.search(r"(_|[a-z])I[dD]$|_id$", first)
    )
    fills_table = len(values) == source.room
    if _names_feature(first, source):
        if stands_out or not fills_table or re.search(r"(id|name|key|value)s?$", _plain(first)):
            return True
        is_title = True
    if (is_title and stands_out) or ((is_title or stands_out) and len(values) - 1 == source.room):
        return True
    # pandas heads a column that has no name with 0.
    is_odd = first.startswith("#") or (is_usual and first == "0" and not _are_whole(values[:3]))
    if stands_out or is_title or is_odd or (is_usual and not has_digits[0] and not fills_table):
        raise ValueError(
            f"line 1, {first[:60]!r}, may be a header or an entry: say which in the spec, as "
            f'vocabulary = {{ file = "{source.path.name}", header = true }} or false'
        )
    return False


def _read_json(content: str) -> _Listing:
    stored = json.loads(content, object_pairs_hook=tuple)
    if not isinstance(stored, list | tuple):
        raise ValueError("it must be a list of values, or an object from each value to its row")
    # Where each value or key starts: after the opening bracket, or a comma outside a string.
    marks = re.finditer(r'"(?:[^"\\]|\\.)*"|([\[{,]\s*)', content)
    lines, line, counted = [], 1, 0
    for start in (mark.end() for mark in marks if mark[1]):
        line += content.count("\n", counted, start)
        lines.append(line)
        counted = start
    lines = lines[: len(stored)]
    if isinstance(stored, list):
        return _Listing([_value_in(*pair) for pair in zip(stored, lines, strict=True)], lines)
    if stored and all(type(value) is str and key.isdecimal() for key, value in stored):
        if _are_whole(value for _, value in stored):
            raise ValueError("line 1: keys and values are both numbers: write the rows unquoted")
        stored = tuple((value, key) for key, value in stored)
    ids = [_id_in(row, line) for (_, row), line in zip(stored, lines, strict=True)]
    return _Listing([value for value, _ in stored], lines, ids)


def _value_in(value: Any, line: int) -> str:
    return value if type(value) is str else str(_id_in(value, line, "a string or a whole number"))


def _id_in(value: Any, line: int, wanted: str = "a row's number") -> int:
    if not (found := _WHOLE.fullmatch(str(value))):
        raise ValueError(f"line {line}: {str(value)[:60]!r} is not {wanted}")
    return int(found[1])


def _number(listing: _Listing, source: Source) -> Entries:
    values, lines = listing.values, listing.lines
    if not values:
        raise ValueError("it holds no entry")
    whole_numbers = _are_whole(values)
    if whole_numbers:
        values = [value.strip().partition(".")[0] for value in values]
    if listing.ids and source.first_id and min(listing.ids) == source.first_id:
        raise ValueError(
            f"its ids already start at {source.first_id}, and first_id would be added to them: "
            "remove first_id"
        )
    if listing.ids is None and len(values) < (source.room or 0):
        _log.warning(
            "%s has %d entries for %d rows: check that line %d, %r, is row %d",
            *(source.path, len(values), source.room, lines[0], values[0][:60], source.first_id),
        )
    numbers = range(len(values)) if listing.ids is None else listing.ids
    limit = min(source.rows or 2**32, 2**32)
    ids: dict[str, int] = {}
    for value, number, line in zip(values, numbers, lines, strict=True):
        if not value.strip() and listing.ids is None:
            raise ValueError(f"line {line} is blank: remove it, or write a placeholder for its row")
        if value in ids:
            earlier = lines[values.index(value)]
            raise ValueError(f"line {line} repeats {value[:60]!r} from line {earlier}: keep one")
        if len(value) > LONGEST_ENTRY_BYTES // 4:
            raise ValueError(f"line {line} is longer than {LONGEST_ENTRY_BYTES // 4} characters")
        ids[value] = row = source.first_id + number
        if not 0 <= row < limit:
            raise ValueError(
                f"line {line} would be row {row}, but the table has rows 0 to {limit - 1}: "
                "check the file, its `header` and the `first_id`"
            )
    return Entries(_with_spellings(ids), whole_numbers)


def _with_spellings(ids: dict[str, int]) -> dict[str, int]:
    """Accents may be composed or not, and spaces around an entry can't be seen in an editor."""
    for value in [value for value in ids if not value.isascii() or value != value.strip()]:
        for form in "NFC", "NFD":
            ids.setdefault(unicodedata.normalize(form, value.strip()), ids[value])
    return ids
