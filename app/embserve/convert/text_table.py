"""Splits a text file into rows of cells, as people and spreadsheets save it. Raises ValueError."""

import csv
import io
import re
from pathlib import Path
from typing import Literal

from charset_normalizer import from_bytes

# Each row's cells, by the number of its line. A blank row has none.
Rows = dict[int, list[str]]

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t]*(?=\n)', re.I)


def read_text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer: fetch the file with `git lfs pull`")
    found = from_bytes(data, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    # A file that is partly UTF-8 is damaged, though Windows-1252 can read any byte.
    if found is None or (found.encoding == "cp1252" and not data.decode(errors="ignore").isascii()):
        raise ValueError("this is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8")
    return re.sub(r"\r\n?", "\n", str(found))


def split(text: str, separator: str | None, quoted: bool) -> Rows:
    """With no `separator`, it takes the one that the file states, or that most lines hold."""
    skipped = 0
    if stated := _SEPARATOR_LINE.match(text):
        separator, skipped, text = stated[1], stated[0].count("\n") + 1, text[stated.end() + 1 :]
    if separator is None:
        lines = re.sub(r'"[^"]*"', "", text[: 1 << 16]).split("\n")
        counts = {mark: sum(mark in line for line in lines) for mark in ",;\t|"}
        separator, rival = sorted(counts, key=counts.__getitem__, reverse=True)[:2]
        if counts[separator] == counts[rival] > 0:
            raise ValueError(f"{separator!r} or {rival!r} may divide its columns: set `separator`")
        separator = separator if 2 * counts[separator] >= sum(map(bool, lines)) else ","
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, strict=True)
    rows = {}
    try:
        for row in reader:
            while row and not row[-1].strip():
                row.pop()
            rows[reader.line_num + skipped] = row
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num + skipped} is not valid CSV: {error}") from error
    return rows
