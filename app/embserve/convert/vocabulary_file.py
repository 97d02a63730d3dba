"""Gives each entry of a vocabulary file its row.

A wrong guess would give every item another's embedding. So wherever the file gives evidence for
two readings with different rows, the import stops and names the key that settles it.
"""

import json
import logging
import re
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from pathlib import Path
from typing import Literal

from embserve.convert import text_table
from embserve.convert.spellings import DOUBTFUL, SPECIAL, whole_number, with_spellings
from embserve.errors import ModelError, suggest
from embserve.model.vocabulary import LONGEST_ENTRY_BYTES

_log = logging.getLogger("embserve.import")
_DIGITS = re.compile(r"-?[0-9]+")
_TITLE = re.compile(r"(?i:id|key|value|name|token|word|entry|label|vocab\w*|.*[_ ]id)|.*[a-z]I[dD]")
_ROW_WORD = re.compile(r"^(row|index|idx)|(row|rowid|index|idx|encoded)$")
_BESIDE_A_NUMBER = re.compile(r"(.+?)([,;| ]) *(\d+)|(\d+)([,;| ])(.+)")

Column = list[str]


@dataclass(frozen=True)
class Source:
    path: Path
    names: tuple[str, ...]  # The feature's, its table's and the file's, by which a title is known.
    first_id: int = 0
    rows: int | None = None  # The table's, where entries are its rows.
    default_id: int | None = None
    reserved: tuple[int, ...] = ()  # Rows with another use, if the spec states no first_id.
    header: bool | None = None
    column: str | int | None = None
    id_column: str | int | Literal[False] | None = None
    separator: str | Literal[False] | None = None

    @property
    def room(self) -> int | None:
        """How many entries would fill the table."""
        return self.rows and self.rows - self.first_id - (self.default_id == self.rows - 1)

    def fits(self, column: Column) -> bool:
        """Whether each cell could be one of the table's rows."""
        numbers = map(whole_number, column)
        return all(n is not None and 0 <= n < (self.rows or 2**32) for n in numbers)

    def is_named(self, title: str) -> bool:
        """Whether a title is one of `names`, as `movieId` is for `movie`."""
        stems = {_plain(name.removeprefix("t_")).removesuffix("id") for name in self.names}
        either = "|".join(stem.removesuffix("s") for stem in stems if stem)
        return bool(re.fullmatch(f"(raw)?({either})s?(id|name|key|value)?s?", _plain(title)))


@dataclass(frozen=True)
class Entries:
    ids: dict[str, int]
    whole_numbers: bool

    @property
    def examples(self) -> tuple[str, ...]:
        is_usual = _DIGITS.fullmatch if self.whole_numbers else lambda e: not SPECIAL.fullmatch(e)
        usual = filter(is_usual, self.ids)
        return tuple(islice(usual, 8)) or tuple(islice(self.ids, 1))


@dataclass(frozen=True)
class _Listing:
    values: Column
    rows: Column | None  # None if the order of the values gives their rows.
    places: list[int]
    unit: str = "line"


def read_entries(source: Source) -> Entries:
    try:
        read = _read_json if source.path.suffix.lower() == ".json" else _read_table
        return _number(read(text_table.read_text(source.path), source), source)
    except OSError as error:
        raise ModelError(f"the vocabulary {source.path} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source.path}: {error}") from error


def _read_json(text: str, source: Source) -> _Listing:
    stored = json.loads(text, object_pairs_hook=tuple, parse_int=str, parse_float=str)
    values = [value for _, value in stored] if isinstance(stored, tuple) else stored
    if not isinstance(values, list):
        raise ValueError("it must be a list of values, or an object from each value to its row")
    places = list(range(1, len(values) + 1))
    if odd := next((n for n in places if not isinstance(values[n - 1], str)), 0):
        raise ValueError(f"entry {odd} is not a string or a number")
    if isinstance(stored, list):
        return _Listing(values, None, places, "entry")
    keys = [key for key, _ in stored]
    is_usual = _counts_rows(values) and not _counts_rows(keys)
    is_reversed = source.fits(keys) and not source.fits(values)
    if source.id_column is not None:
        is_reversed = source.id_column == 0
    elif source.fits(keys) and source.fits(values) and keys != values and not is_usual:
        raise ValueError("its keys or its values may be the rows: set `id_column` to 0 or to 1")
    return _Listing(*((values, keys) if is_reversed else (keys, values)), places, "entry")


def _read_table(text: str, source: Source) -> _Listing:
    is_csv, separator = source.path.suffix.lower() in (".csv", ".tsv"), source.separator
    if separator is None and not is_csv and source.column is source.id_column is None:
        separator = "\t" if re.search(r"\S\t+\S", text) else False
    if separator is False:
        rows = {n: [line] if line.strip() else [] for n, line in enumerate(text.split("\n"), 1)}
    else:
        rows = text_table.split(text, separator, quoted=is_csv)
    filled = {line: row for line, row in rows.items() if row}
    header = _header_line(filled, source, is_csv) if filled else 0
    body = {line: row for line, row in filled.items() if line > header}
    titles = filled.get(header) or [""] * len(next(iter(body.values()), [""]))
    if longer := next((line for line, row in body.items() if len(row) > len(titles)), 0):
        raise ValueError(
            f"line {longer} has more cells than line {header or min(body)}: if that is a title, "
            "name the `column`; if each line is one value, set `separator = false`"
        )
    columns = [list(column[1:]) for column in zip_longest(titles, *body.values(), fillvalue="")]
    if source.separator is None:
        _refuse_other_cuts(columns, source)
    values, ids = _choose_columns(columns, titles, source)
    blank = next((line for line, row in rows.items() if not row and line > header), None)
    # A blank line could hold a row's place, unless the entries fill the table without it.
    if ids is None and blank and blank < max(body, default=0) and len(body) != source.room:
        raise ValueError(f"line {blank} is blank: remove it, or write a placeholder for its row")
    return _Listing(columns[values], None if ids is None else columns[ids], list(body))


def _header_line(rows: text_table.Rows, source: Source, is_csv: bool) -> int:
    """Returns 0 if there is no header."""
    if names := {_plain(key) for key in (source.column, source.id_column) if isinstance(key, str)}:
        found = (line for line, row in rows.items() if names <= set(map(_plain, row)))
        return next(found, min(rows))
    line, first = next(iter(rows.items()))
    if source.header is not None or len(rows) < 2:
        return line * bool(source.header)
    columns = [list(column) for column in zip_longest(*rows.values(), fillvalue="")]
    numbered = [c[0] for i, c in enumerate(columns) if i != source.column and source.fits(c[1:])]
    verdicts: set[bool | None]
    if len(first) > 1 and (numbered or not first[0]):  # pandas leaves its index untitled.
        verdicts = {not first[0] or whole_number(top) is None for top in numbered or [""]}
    else:
        verdicts = {_is_title(column, source, is_csv) for column in columns} - {False}
    if None in verdicts or len(verdicts) > 1:
        raise ValueError(
            f"line {line}, {first[0][:60]!r}, may be a header or an entry: say which, as "
            f'vocabulary = {{ file = "{source.path.name}", header = true }} or false'
        )
    return line * (True in verdicts)


def _is_title(column: Column, source: Source, is_csv: bool) -> bool | None:
    """Whether the first cell heads the others, or None if there is evidence for both."""
    first, fills_table = column[0].strip(), len(column) == source.room
    if SPECIAL.fullmatch(first):
        return False
    digits = [bool(re.search(r"\d", cell)) for cell in column[:1000] if not SPECIAL.fullmatch(cell)]
    stands_out = len(digits) > 1 and not digits[0] and all(digits[1:])
    if signs := source.is_named(first) + bool(_TITLE.fullmatch(first)) + stands_out:
        return len(column) - 1 == source.room or (signs > 1 and not fills_table) or None
    # A CSV file usually has a header, and pandas heads a column that has no name with 0.
    is_usual = whole_number(column[1]) is None if first == "0" else not (digits[0] or fills_table)
    heads_a_header = not fills_table and any(map(source.is_named, column[1:4]))
    return None if first.startswith("#") or (is_csv and is_usual) or heads_a_header else False


def _refuse_other_cuts(columns: list[Column], source: Source) -> None:
    """A line such as `Oslo 2` may hold a row, and the cells `1,001` may be one number."""
    lines = [",".join(row).strip(", ") for row in islice(zip(*columns, strict=True), 1000)]
    are_numbers = all(whole_number(line) is not None or SPECIAL.fullmatch(line) for line in lines)
    is_doubtful = are_numbers and len(columns) > 1 and any("," in line for line in lines)
    cuts = [_BESIDE_A_NUMBER.fullmatch(line) for line in lines[1:]]
    if len(columns) == 1 and not are_numbers and cuts and all(cuts):
        rests, marks, numbers = zip(
            *((c[1] or c[6], c[2] or c[5], c[3] or c[4]) for c in cuts if c), strict=True
        )
        is_doubtful = len(set(rests)) == len(rests) and (marks[0] != " " or source.fits([*numbers]))
    if is_doubtful:
        raise ValueError(
            f"a line such as {lines[-1][:60]!r} may be one value or two: set `separator` to false, "
            "or to the character between the two"
        )


def _choose_columns(
    columns: list[Column], titles: Column, source: Source
) -> tuple[int, int | None]:
    """Returns the column of values, and that of their rows unless their order gives those."""

    def find(key: str | int) -> int:
        found = [i for i, title in enumerate(titles) if key in (i, title)]
        found = found or [i for i, t in enumerate(titles) if t and _plain(t) == _plain(str(key))]
        if len(found) != 1:
            raise ValueError(f"{len(found)} columns are {key!r}; {suggest(str(key), titles)}")
        return found[0]

    def heads_rows(index: int) -> bool:
        stem = _ROW_WORD.sub("", title := _plain(titles[index]))
        return stem != title and (not stem or source.is_named(stem))

    ids = None if source.id_column is None or source.id_column is False else find(source.id_column)
    used = [i for i, column in enumerate(columns) if any(column) and i != ids] or [0]
    untitled = [i for i in used if not heads_rows(i)] or used
    likely = [i for i in untitled if source.is_named(titles[i])]
    likely = likely or [i for i in untitled if not source.fits(columns[i])] or untitled
    if source.column is None and len(likely) > 1:
        raise ValueError(f"it has {len(columns)} columns: say which `column` holds the values")
    values = likely[0] if source.column is None else find(source.column)
    if source.id_column is not None:
        return values, ids

    source = replace(source, names=(*source.names, titles[values]))
    others = [i for i in used if i != values]
    counting = [i for i in others if _counts_rows(columns[i])]
    order = tuple(range(len(columns[values])))
    rows = {i: tuple(map(whole_number, columns[i])) for i in others}
    if chosen := [i for i in others if heads_rows(i)]:
        # Beside such a title, neither pandas' own index nor the order is evidence.
        rivals = [i for i in counting if titles[i] and rows[i] != order]
    else:
        rivals = [i for i in others if i in counting or source.fits(columns[i])]
        is_plain = len(others) == 1 and (
            not any(titles) or _plain(titles[others[0]]) in ("0", "id")
        )
        chosen = counting if is_plain else []
    if len({rows[i] for i in chosen + rivals} | (set() if chosen else {order})) > 1:
        listed = " or ".join(repr(titles[i] or i) for i in sorted({*chosen, *rivals}))
        raise ValueError(
            f"the rows may be in column {listed}, or follow the order of the lines: set "
            "`id_column` to the column, or to false for the order"
        )
    return values, chosen[0] if chosen else None


def _counts_rows(column: Column) -> bool:
    """Whether it holds each number from 0, 1 or 2 up, in any order."""
    numbers = set(map(whole_number, column))
    return any(numbers == set(range(start, start + len(column))) for start in range(3))


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title).casefold()


def _number(listing: _Listing, source: Source) -> Entries:
    def refuse(index: int, problem: str) -> ValueError:
        return ValueError(f"{listing.unit} {listing.places[index]} {problem}")

    if not (values := listing.values):
        raise ValueError("it holds no entry")
    usual = [value for value in values if not SPECIAL.fullmatch(value)]
    is_numeric = all(whole_number(v) is not None or DOUBTFUL.fullmatch(v.strip()) for v in usual)
    if is_numeric and (doubtful := next((v for v in usual if DOUBTFUL.fullmatch(v.strip())), None)):
        if listing.unit == "line":
            problem = "may be a fraction, or a whole number that was reformatted or rounded"
            raise refuse(values.index(doubtful), f"{problem}: save plain digits, or a JSON list")
        is_numeric = False
    if is_numeric:
        values = [v if (number := whole_number(v)) is None else str(number) for v in values]
    numbers = list(map(whole_number, listing.rows)) if listing.rows else range(len(values))
    if listing.rows and source.first_id and source.first_id == min(n or 0 for n in numbers):
        raise ValueError(f"its rows already start at {source.first_id}: remove `first_id`")
    if not listing.rows and len(values) < (source.room or 0):
        for row in source.reserved:
            if 0 <= row < len(values) and not SPECIAL.fullmatch(values[row]):
                problem = f"would take row {row}, which is for padding or unknown values"
                raise refuse(row, f"{problem}: set `first_id` to the row of the first entry")
        spare = f"{source.path} has {len(values)} entries for {source.room} rows"
        _log.warning("%s; the first, %r, is row %d", spare, values[0][:60], source.first_id)
    limit, ids = min(source.rows or 2**32, 2**32), dict[str, int]()
    for index, (value, number) in enumerate(zip(values, numbers, strict=True)):
        if value in ids:
            earlier = listing.places[values.index(value)]
            raise refuse(index, f"repeats {value[:60]!r} from {listing.unit} {earlier}: keep one")
        if len(value) > LONGEST_ENTRY_BYTES // 4:
            raise refuse(index, f"is longer than {LONGEST_ENTRY_BYTES // 4} characters")
        if number is None:
            raise refuse(index, "has no whole number for its row")
        ids[value] = row = source.first_id + number
        if not 0 <= row < limit:
            problem = f"would be row {row}, but the table has rows 0 to {limit - 1}"
            raise refuse(index, f"{problem}: check the file, its `header` and the `first_id`")
        if is_numeric and not (written := listing.values[index].strip()).startswith(value):
            ids[written] = row  # A caller may send `1,001` as it stands.
    return Entries(with_spellings(ids), is_numeric and bool(usual))
