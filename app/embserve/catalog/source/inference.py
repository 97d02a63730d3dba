"""Finds the type of a column of text by looking at all its cells, and splits cells into lists."""

import ast
import json
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from embserve.catalog.source.arrays import TEXT, is_list
from embserve.catalog.source.dates import parse_dates
from embserve.catalog.source.numbers import PLAIN, Notation, parse_numbers
from embserve.catalog.source.table import (
    Array,
    CellError,
    all_match,
    first_true,
    map_elements,
    null_where,
    without_na,
)

_BARE = rf"{PLAIN}|(?i:true|false|null|none|nan)"
QUOTED = r""""(?:[^"\\\x00]|\\.)*"|'(?:[^'\\\x00]|\\.)*'|null|None"""


@dataclass(frozen=True)
class Rules:
    """Says which types a format writes as text. Parquet writes none, JSON dates, and CSV all."""

    dates: bool = False
    everything: bool = False
    notation: Notation = field(default_factory=Notation)

    def apply(self, cells: Array) -> Array:
        if self.everything:
            lists = _bracketed(cells)
            return _scalars(cells, self.notation) if lists is None else lists
        if self.dates:
            return map_elements(cells, _dates) if is_list(cells) else _dates(cells)
        return cells


def split(cells: Array, separator: str, notation: Notation) -> Array:
    """Carries out `--list`. A column that already holds lists stays as it is."""
    if not separator:
        raise ValueError("--list needs a separator, as in --list genres='|'")
    if is_list(cells):
        return cells
    if cells.type != TEXT:
        raise ValueError("--list splits only text: remove that flag")
    cells = _trimmed(cells)
    if (lists := _bracketed(cells)) is not None:
        return lists
    typed = map_elements(split_at(cells, separator), partial(_scalars, notation=notation))
    if typed.type.value_type == TEXT:
        return typed
    return null_where(without_na(cells).is_null(), typed)


def split_at(cells: Array, separator: str) -> Array:
    """Returns lists of trimmed text, in which an empty element is null."""
    # A separator at the end of a cell, or a second space, doesn't start another element.
    if separator == " ":
        lists = pc.utf8_split_whitespace(cells)
    else:
        ending = "".join(f"\\x{{{ord(letter):x}}}" for letter in separator) + "$"
        lists = pc.split_pattern(pc.replace_substring_regex(cells, ending, ""), separator)
    return map_elements(lists, _trimmed)


def _trimmed(cells: Array) -> Array:
    cells = pc.utf8_trim_whitespace(cells)
    return null_where(pc.equal(cells, ""), cells)


def _scalars(cells: Array, notation: Notation) -> Array:
    values = without_na(cells)
    if values.null_count == len(values):
        return cells
    if all_match(values, "(?i:true|false)"):
        return pc.equal(pc.ascii_lower(values), "true")
    numbers = parse_numbers(values, notation)
    return _dates(cells) if numbers is None else numbers


def _dates(cells: Array) -> Array:
    if cells.type != TEXT or (values := without_na(cells)).null_count == len(cells):
        return cells
    dates = parse_dates(values)
    return cells if dates is None else dates


def _bracketed(cells: Array) -> Array | None:
    """Parses lists as JSON, Python or NumPy prints them. Returns None if any cell is no list."""
    cells = without_na(cells)
    if cells.null_count == len(cells):
        return None
    for element in (_BARE, QUOTED):
        if all_match(cells, list_of(element)):
            break
    else:
        return None
    convert = partial(_scalars, notation=Notation()) if element == _BARE else _dates
    return map_elements(split_bracketed(cells, is_quoted=element == QUOTED), convert)


def list_of(element: str) -> str:
    """Returns the pattern for a list in brackets, whose elements commas or spaces divide."""
    return rf"\[\s*(?:(?:{element})(?:[,\s]+(?:{element}))*[,\s]*)?\]"


def split_bracketed(cells: Array, is_quoted: bool) -> Array:
    """Returns lists of text. Every cell must be a list of QUOTED elements, or of bare ones."""
    inner = pc.ascii_trim(cells, "[], \t\n")
    if is_quoted:
        # No QUOTED element holds a NUL, so one can mark where elements end.
        marked = pc.replace_substring_regex(inner, QUOTED, "\\0\0")
        lists = pc.split_pattern(pc.ascii_rtrim(marked, "\0"), "\0")
    else:
        lists = pc.ascii_split_whitespace(pc.replace_substring(inner, ",", " "))
    # Splitting an empty text gives one empty element, where there should be none.
    lists = pc.if_else(pc.equal(inner, ""), pa.scalar([], lists.type), lists)
    return map_elements(lists, _unquoted) if is_quoted else lists


def _unquoted(elements: Array) -> Array:
    elements = without_na(pc.ascii_ltrim(elements, ", \t\n"))
    texts = pc.utf8_slice_codeunits(elements, 1, -1)
    is_escaped = pc.match_substring(elements, "\\").fill_null(False)
    escaped = elements.filter(is_escaped).dictionary_encode()
    unescaped = []
    for literal in escaped.dictionary.to_pylist():
        try:
            unescaped.append(_unescape(literal).encode())
        except (SyntaxError, ValueError) as error:
            row = first_true(pc.equal(elements, literal)) or 0
            raise CellError(row, f"{literal:.60} has a bad escape: double the backslash") from error
    replacements = pa.array(unescaped, TEXT).take(escaped.indices)
    return pc.replace_with_mask(texts, is_escaped, replacements)


def _unescape(literal: str) -> str:
    try:
        return str(json.loads(literal))
    except ValueError:
        return str(ast.literal_eval(literal))
