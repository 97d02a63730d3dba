"""Parses a column of text as numbers, written with a decimal point or a decimal comma."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from embserve.catalog.source.table import (
    Array,
    CellError,
    all_match,
    first_true,
    null_where,
    without_na,
)

EXACT_BELOW = 2**53  # A float64 holds every whole number below this one exactly.

_SPACES = "\xa0\u202f"  # These divide thousands, whichever the decimal mark is.
_THOUSANDS = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_WHOLE = r"[+-]?(?:0|[1-9]\d*)"  # A leading zero marks a code, such as a zip code.


def _pattern(mark: str, whole: str) -> str:
    digits = rf"(?:{whole})(?:[{mark}]\d*)?|[+-]?[{mark}]\d+"
    return rf"(?:{digits})(?:[eE][+-]?\d+)?|[+-]?(?i:inf|infinity)"


PLAIN = _pattern(".", _WHOLE)
_SPELLINGS = {
    mark: _pattern(mark, rf"{_WHOLE}|[+-]?[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+")
    for mark, thousands in _THOUSANDS.items()
}


@dataclass(frozen=True)
class Notation:
    """A file's columns and delimiter, which may show what its `1.234` or `1,234` means."""

    columns: Sequence[Array] = ()
    delimiter: str = ","

    @cached_property
    def marks(self) -> set[str]:
        """The decimal marks of the columns that can be read in only one way."""
        fitting = (_fitting_marks(without_na(cells)) for cells in self.columns)
        return {marks[0] for marks in fitting if len(marks) == 1}


def parse_numbers(cells: Array, notation: Notation) -> Array | None:
    """Returns int64 or float64 values, or None if a cell is no number or would lose digits."""
    if all_match(cells, _WHOLE):
        return _whole(cells)
    if not (marks := _fitting_marks(cells)):
        return None
    mark = marks[0] if len(marks) == 1 else _choose_mark(cells, notation)
    if mark == "," or not all_match(cells, PLAIN):
        cells = pc.replace_substring_regex(cells, _THOUSANDS[mark], "")
        cells = pc.replace_substring(cells, ",", ".")
        if all_match(cells, _WHOLE):
            return _whole(cells)
    values = cells.cast(pa.float64())
    large = cells.filter(pc.greater_equal(pc.abs(values), float(EXACT_BELOW)))
    return None if pc.any(pc.match_substring_regex(large, f"^{_WHOLE}$")).as_py() else values


def in_plain_notation(cells: Array, notation: Notation) -> Array:
    """Rewrites numbers with a decimal point and no thousands separators. Other text stays."""
    is_number = pc.match_substring_regex(cells, f"^(?:{'|'.join(_SPELLINGS.values())})$")
    numbers = null_where(pc.invert(is_number), cells)
    if not (marks := _fitting_marks(numbers)):
        return cells
    mark = marks[0] if len(marks) == 1 else _choose_mark(numbers, notation)
    numbers = pc.replace_substring_regex(numbers, _THOUSANDS[mark], "")
    return pc.coalesce(pc.replace_substring(numbers, ",", "."), cells)


def stray_text(cells: Array) -> int | None:
    """If a column starts mostly with numbers, returns the row of its first cell that is none."""
    values, pattern = without_na(cells), rf"^(?:\d+|{PLAIN})$"
    if (pc.mean(pc.match_substring_regex(values[:100], pattern)).as_py() or 0) <= 0.5:
        return None
    return first_true(pc.invert(pc.match_substring_regex(values, pattern)))


def _whole(cells: Array) -> Array | None:
    try:
        return pc.ascii_ltrim(cells, "+").cast(pa.int64())
    except pa.ArrowInvalid:
        return None


def _fitting_marks(cells: Array) -> list[str]:
    return [mark for mark, pattern in _SPELLINGS.items() if all_match(cells, pattern)]


def _choose_mark(cells: Array, notation: Notation) -> str:
    row = first_true(pc.match_substring_regex(cells, "[.,]"))
    if row is None:
        return "."
    # Programs write semicolons between cells where the comma is the decimal mark.
    is_usual = notation.delimiter != ";" and all_match(cells, PLAIN)
    if is_usual and "," not in notation.marks:
        return "."
    if len(notation.marks) == 1 and not (is_usual and notation.delimiter == ","):
        return next(iter(notation.marks))
    raise CellError(
        row,
        f"{cells[row].as_py()!r} may have decimals or a thousands separator: save the file with "
        "commas between cells, decimal points in all columns, and no thousands separators",
    )
