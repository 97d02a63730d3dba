"""Reads the lists and numbers that a file holds as text. The model says which to expect."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embserve.catalog.source.arrays import TEXT
from embserve.catalog.source.inference import QUOTED, list_of, split_at, split_bracketed
from embserve.catalog.source.numbers import Notation, in_plain_notation
from embserve.catalog.source.table import Array, map_elements, null_where, without_na
from embserve.experiments.scoring.sources.delimited import WHOLE_AS_FLOAT, without_decimals
from embserve.runtime.decode.table.cells import Column, Refuse, as_lists
from embserve.runtime.decode.table.fields import Field
from embserve.runtime.decode.table.values import NUMBER, Kind, matches, unwrapped

# Says which of some texts a vocabulary or a catalog has.
Knows = Callable[[Sequence[str]], Sequence[bool]]

_BARE_LIST = list_of(rf"{NUMBER}|(?i:true|false|null|none)")
_TUPLE_OR_SET = r"""\(['"\d].*,.*\)|\{.*\}"""
_SEPARATORS = "|,; "


@dataclass(frozen=True)
class TextReader:
    """Reads one field's column."""

    field: Field
    knows: Knows | None
    separator: str | None  # From `--list`.

    def read(self, column: Column, notation: Notation | None, refuse: Refuse) -> Column:
        """`notation` is None unless the format has only text. May raise CellError."""
        if isinstance(column, list):
            if not (self.separator and all(isinstance(cell, str | None) for cell in column)):
                return column
            column = pa.array(column, TEXT)
        if (cells := unwrapped(column)).type != TEXT:
            return column
        if notation and self._is_numeric:
            cells = self._without_na(cells)
        if notation and self.field.takes_lists and _holds(cells, "({"):
            self._refuse_as_lists(cells, matches(cells, _TUPLE_OR_SET), refuse)
        if (notation or self.separator) and _holds(cells, "["):
            starts = pc.starts_with(cells, "[").fill_null(False)
            if starts.true_count:
                return self._with_lists(cells, starts, notation, refuse)
        return self._plain(cells, notation, refuse)

    @property
    def _is_numeric(self) -> bool:
        spec = self.field.spec
        return self.field.kind is not Kind.KEY or bool(
            spec and spec.raw and spec.sent_as != "BYTES"
        )

    def _without_na(self, cells: Array) -> Array:
        """A NaN asks for the fill value, so among numbers it is not a word for a missing value."""
        if self.field.kind is not Kind.NUMBER:
            return without_na(cells)
        is_word = pc.and_(without_na(cells).is_null(), pc.not_equal(pc.ascii_lower(cells), "nan"))
        return null_where(is_word.fill_null(False), cells)

    def _plain(self, cells: Array, notation: Notation | None, refuse: Refuse) -> Array:
        """Reads cells that have no brackets."""
        if self.separator:
            return map_elements(
                split_at(cells, self.separator), lambda own: self._values(own, notation)
            )
        if self.field.takes_lists:
            self._refuse_joined(cells, notation is not None, refuse)
        if notation and self.field.kind is Kind.KEY and _holds(cells, "+"):
            for row, text in self._unknown(cells, matches(cells, r"\d(\.\d+)?[eE]\+\d\d")):
                refuse(row, f"{text!r} is an id that lost its digits: export ids as text")
        return self._values(cells, notation)

    def _values(self, texts: Array, notation: Notation | None) -> Array:
        if notation is None:
            return texts
        # In a bag, `1,234` may as well be two ids.
        marks = "" if self.field.is_ragged and self.field.kind is not Kind.NUMBER else ",\xa0\u202f"
        if self._is_numeric and marks and (notation.delimiter != "," or _holds(texts, marks)):
            texts = in_plain_notation(texts, notation)
        return self._without_unknown_decimals(texts) if self.knows else texts

    def _without_unknown_decimals(self, texts: Array) -> Array:
        """pandas writes the id 17 as `17.0` if its column has a NaN."""
        if not _holds(texts, "."):
            return texts
        rows = [row for row, _ in self._unknown(texts, matches(texts, WHOLE_AS_FLOAT))]
        return without_decimals(texts, pa.array(np.isin(np.arange(len(texts)), rows)))

    def _with_lists(
        self, cells: Array, starts: Array, notation: Notation | None, refuse: Refuse
    ) -> Column:
        """Reads lists as JSON, Python or NumPy prints them. Any other cell is a list of one."""
        if len(getattr(self.field.spec, "shape", None) or ()) > 1:
            return [_nested(cell) for cell in cells.to_pylist()]
        is_bare = matches(cells, _BARE_LIST)
        is_quoted = matches(null_where(is_bare, cells), list_of(QUOTED))
        is_list = pc.or_(is_bare, is_quoted)
        is_unread = pc.and_(starts, pc.invert(is_list))
        if self.field.kind is Kind.KEY:  # Text such as `[new] hat` is a value like any other.
            is_unread = pc.and_(is_unread, matches(cells, r"""(?s).*\]|\[\s*["'].*"""))
        self._refuse_as_lists(cells, is_unread, refuse)
        others = self._plain(null_where(is_list, cells), notation, refuse)
        if not self.separator:
            counts = np.asarray(others.is_valid(), np.int64)
            others = as_lists(others.drop_null(), counts, others.is_null())
        bare = split_bracketed(null_where(pc.invert(is_bare), cells), is_quoted=False)
        bare = map_elements(bare, self._numbers_in_list)
        quoted = split_bracketed(null_where(pc.invert(is_quoted), cells), is_quoted=True)
        source = np.asarray(is_bare) + 2 * np.asarray(is_quoted)
        lists = pa.concat_arrays([own.cast(pa.large_list(TEXT)) for own in (others, bare, quoted)])
        return lists.take(source * len(cells) + np.arange(len(cells)))

    def _numbers_in_list(self, texts: Array) -> Array:
        texts = self._values(self._without_na(texts), Notation())
        is_hashed = self.field.kind is Kind.KEY and not self.knows
        return without_decimals(texts, matches(texts, WHOLE_AS_FLOAT)) if is_hashed else texts

    def _refuse_as_lists(self, cells: Array, among: Array, refuse: Refuse) -> None:
        for row, text in self._unknown(cells, among):
            refuse(row, f'{text!r:.80} is no list: write a list as JSON does, such as ["a", "b"]')

    def _refuse_joined(self, cells: Array, is_all_text: bool, refuse: Refuse) -> None:
        """`Drama|Action` would otherwise be one unknown value, which a model may quietly skip."""
        for mark in _SEPARATORS:
            is_sure = self._is_numeric or (is_all_text and mark == "|" and not self.knows)
            if not ((is_sure or self.knows) and _holds(cells, mark)):
                continue
            if self.field.kind is Kind.NUMBER and self.field.is_ragged and mark == ",":
                continue  # It may be a decimal comma.
            for row, text in self._unknown(cells, pc.match_substring(cells, mark)):
                parts = [own for part in text.split(mark) if (own := part.strip())]
                if len(parts) > 1 and (is_sure or (self.knows and all(self.knows(parts)))):
                    flag = f"--list {self.field.name}={mark!r}"
                    refuse(row, f"{text!r:.80} looks like a list: to split it, add {flag}")

    def _unknown(self, texts: Array, among: Array) -> list[tuple[int, str]]:
        """Returns the marked rows and their texts, except for those that the model knows."""
        rows = np.flatnonzero(np.asarray(among.fill_null(False)))
        values = texts.take(rows).to_pylist()
        known = self.knows(values) if self.knows else [False] * len(values)
        found = zip(rows.tolist(), values, known, strict=True)
        return [(row, value) for row, value, is_known in found if not is_known]


def _holds(texts: Array, letters: str) -> bool:
    """A quick search of the array's memory, which may also find a letter outside a slice."""
    memory = bytes(texts.buffers()[2] or b"")
    return any(letter.encode() in memory for letter in letters)


def _nested(cell: str | None) -> object:
    try:
        return cell and json.loads(cell)
    except (ValueError, RecursionError):
        return cell
