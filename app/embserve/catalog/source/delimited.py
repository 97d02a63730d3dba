"""Splits CSV or TSV text into columns of trimmed text, in which an empty cell is null.

pyarrow does the parsing. It reports no line numbers, so Python's parser finds them for errors.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embserve.catalog.source.table import Array, Table, all_match, by_name, is_same_name, null_where
from embserve.errors import suggest

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # The header must be among this many lines.
_BLOCK = 16 << 20  # pyarrow can't parse a row that is longer than its block.


class RowWidthError(ValueError):
    """A row has more or fewer cells than the header."""


def read_delimited(text: str, key: str, delimiter: str | None) -> tuple[Table, str]:
    """Returns the table and its delimiter. The header is the first line that names the key."""
    above, delimiter, header = find_header(text, [key], delimiter)
    if not any(is_same_name(name, key) for name in header):
        raise ValueError(
            f"it has no column {key!r} for --key: {suggest(key, [name.strip() for name in header])}"
            + ("" if len(header) > 1 else " (if there are more, set --delimiter)")
        )
    body = Body(text.split("\n", above)[-1], above, delimiter)
    header, columns = body.parse()
    names, kept = [], []
    for index, (name, cells) in enumerate(zip(header, columns, strict=True)):
        if name:
            names.append(name)
            kept.append(cells)
        elif index and cells.null_count < len(cells):  # A nameless first column is pandas' index.
            raise ValueError(f"line {above + 1} has no name for column {index + 1}: add one")
    table = Table(by_name(names, kept), body.place)
    if ends_in_totals(kept):
        raise ValueError(f"{body.place(len(kept[0]) - 1)} holds totals, not an item: remove it")
    return table, delimiter


def ends_in_totals(columns: Sequence[Array]) -> bool:
    last = [cells[-1].as_py() for cells in columns if len(cells)]
    return None in last and bool(re.fullmatch(r"(grand )?totals?:?", last[0] or "", re.I))


def find_header(
    text: str, wanted: Collection[str], delimiter: str | None
) -> tuple[int, str, list[str]]:
    """Returns the number of lines above the header, the delimiter, and the header's cells.

    The header is the first line that names the most `wanted` columns.
    """
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and not re.fullmatch(r'[^"\r\n\0\x80-\U0010ffff]', delimiter):
        raise ValueError(f"--delimiter must be one ASCII character or `tab`, not {delimiter!r}")
    csv.field_size_limit(max(csv.field_size_limit(), _BLOCK))
    readings = []
    for above, line in enumerate(islice(re.finditer(".*\n?", text[:_BLOCK]), _HEADER_WITHIN)):
        for mark in delimiter or _DELIMITERS:
            start = line[0].rstrip(f"{mark} \n")
            if names := next(csv.reader([start], delimiter=mark, skipinitialspace=True)):
                readings.append((above, mark, names))
    folded = {name.strip().casefold() for name in wanted}

    def merit(reading: tuple[int, str, list[str]]) -> tuple[int, bool]:
        # A line of one cell may be a title, so a line of several cells is preferred.
        return len(folded & {name.strip().casefold() for name in reading[2]}), len(reading[2]) > 1

    return max(readings, key=merit, default=(0, ",", []))


class Body:
    """The text from the header on."""

    def __init__(self, text: str, above: int, delimiter: str) -> None:
        self._text, self._above, self._delimiter = text, above, delimiter
        self._is_quoted = True

    def parse(self) -> tuple[list[str], list[Array]]:
        data = self._regular_csv()
        width = len(next(self.rows())[1])
        names = [str(index) for index in range(width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=_BLOCK),
                pyarrow.csv.ParseOptions(
                    delimiter=self._delimiter,
                    quote_char=self._is_quoted and '"',
                    newlines_in_values=True,
                    invalid_row_handler=self._skip_if_blank,
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid as error:
            for line, row in self.rows():
                if len(row) != width:
                    raise RowWidthError(
                        f"line {line} has {len(row)} cell(s), but the header has {width}: correct "
                        f"it, quote any cell that holds {self._delimiter!r}, or set --delimiter"
                    ) from error
            raise
        trimmed = [pc.utf8_trim_whitespace(cells) for cells in table.columns]
        columns = [null_where(pc.equal(cells, ""), cells)[1:] for cells in trimmed]
        is_filled = reduce(pc.or_, (cells.is_valid() for cells in columns))
        if not pc.all(is_filled).as_py():
            columns = [cells.filter(is_filled) for cells in columns]
        return [cells[0].as_py() for cells in trimmed], columns

    def place(self, row: int) -> str:
        return f"line {next(islice(self.rows(), row + 1, None))[0]}"

    def _skip_if_blank(self, row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(self._delimiter, "").strip('" \t\xa0') else "skip"

    def _regular_csv(self) -> bytes:
        """Checks the quotes, because pyarrow lets an unclosed quote swallow the rows after it."""
        data = self._text.encode() + b"\n"
        mark = f"\\x{ord(self._delimiter):02x}"
        cell = rf'"(?:[^"]|"")*" *| *(?:[^" {mark}\n][^{mark}\n]*)?'
        if b'"' not in data or all_match(
            pa.array([data], pa.large_binary()), rf"(?:(?:{cell})[{mark}\n])*"
        ):
            return data
        # Unlike pyarrow, Python's parser accepts spaces before an opening quote.
        rewritten = io.StringIO()
        try:
            writer = csv.writer(rewritten, delimiter=self._delimiter)
            writer.writerows(row for _, row in self.rows(strict=True))
        except ValueError:
            if self._delimiter != "\t":
                raise
            self._is_quoted = False  # Many programs write TSV without any quoting.
            return data
        return rewritten.getvalue().encode()

    def rows(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Yields the header and every row that isn't blank, with the line on which it starts."""
        reader = csv.reader(
            (line[0] for line in re.finditer(".*\n?", self._text)),
            delimiter=self._delimiter,
            quoting=csv.QUOTE_MINIMAL if self._is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self._delimiter != " ",
            strict=strict,
        )
        line = self._above + 1
        try:
            for row in reader:
                if "".join(row).strip():
                    yield line, row
                line = self._above + reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {line} is not valid CSV ({error}): put quotes around the whole cell, and "
                "double each quote inside it"
            ) from error
