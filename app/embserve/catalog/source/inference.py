"""Finds the type of a column of text by looking at all its cells, and splits cells into lists."""

import ast
import json
from collections.abc import Callable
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
_QUOTED = r""""(?:[^"\\\x00]|\\.)*"|'(?:[^'\\\x00]|\\.)*'|null|None"""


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
    # A separator at the end of a cell, or a second space, doesn't start another element.
    if separator == " ":
        lists = pc.utf8_split_whitespace(cells)
    else:
        ending = "".join(f"\\x{{{ord(letter):x}}}" for letter in separator) + "$"
        lists = pc.split_pattern(pc.replace_substring_regex(cells, ending, ""), separator)
    typed = map_elements(lists, lambda elements: _scalars(_trimmed(elements), notation))
    if typed.type.value_type == TEXT:
        return typed
    return null_where(without_na(cells).is_null(), typed)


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
    for element in (_BARE, _QUOTED):
        if all_match(cells, rf"\[\s*(?:(?:{element})(?:[,\s]+(?:{element}))*[,\s]*)?\]"):
            break
    else:
        return None
    inner = pc.ascii_trim(cells, "[], \t\n")
    if element == _BARE:
        lists = pc.ascii_split_whitespace(pc.replace_substring(inner, ",", " "))
        convert: Callable[[Array], Array] = partial(_scalars, notation=Notation())
    else:
        # The pattern above has shown that no cell holds a NUL, so one can mark where elements end.
        marked = pc.replace_substring_regex(inner, element, "\\0\0")
        lists = pc.split_pattern(pc.ascii_rtrim(marked, "\0"), "\0")
        convert = _unquoted
    # Splitting an empty text gives one empty element, where there should be none.
    lists = pc.if_else(pc.equal(inner, ""), pa.scalar([], lists.type), lists)
    return map_elements(lists, convert)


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
    return _dates(pc.replace_with_mask(texts, is_escaped, replacements))


def _unescape(literal: str) -> str:
    try:
        return str(json.loads(literal))
    except ValueError:
        return str(ast.literal_eval(literal))
