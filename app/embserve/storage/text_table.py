"""Decodes a text or CSV file and splits it into cells. A bad file raises ValueError."""

import csv
import logging
import re
from collections.abc import Collection
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

# Maps a line number to that row's cells. Blank rows are left out.
Rows = dict[int, tuple[str, ...]]

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # If several encodings fit a file, the first wins.


class UnknownEncodingError(ValueError):
    """No encoding that embserve detects fits the file."""


def read_text(path: Path) -> str:
    return decode(path.read_bytes(), path)


def decode(data: bytes, path: Path) -> str:
    """Returns the text with Unix line ends. `path` only names the file in a warning."""
    return str(detect(data, path)).replace("\r\n", "\n").replace("\r", "\n")


def detect(data: bytes, path: Path) -> CharsetMatch:
    if data.startswith(b"version https://git-lfs"):
        raise ValueError("this is a Git LFS pointer: fetch the file with `git lfs pull`")
    # Ids don't look like prose, so the high threshold turns off the library's test for gibberish.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    found = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    is_legacy = found is not None and found.encoding == "cp1252"
    # A file that is partly UTF-8 is damaged, though Windows-1252 can read it.
    if (
        not found
        or "\0" in str(found)
        or (is_legacy and not data.decode(errors="ignore").isascii())
    ):
        raise UnknownEncodingError(
            "this is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8"
        )
    if is_legacy:
        logging.getLogger("embserve.import").warning("%s is read as Windows-1252", path)
    return found


def split(text: str, separator: str | None, titles: Collection[str], quoted: bool) -> Rows:
    """Splits the text into rows, starting at the header line that holds all `titles`, if any.

    Without a `separator`, a `sep=` line or the first row shows which separator the file uses.
    """
    lines = text.split("\n")
    top = [number for number, line in enumerate(lines[:100]) if line.strip(",;\t ")] or [0]
    if stated := re.fullmatch(r'"?sep=(.)"?[,;\t]*', lines[top[0]], re.I):
        separator, top = stated[1], top[1:] or [0]
    cells = {n: set(map(plain, re.split(r"[,;\t|]", lines[n]))) for n in top}
    headers = [n for n in top if titles and set(map(plain, titles)) <= cells[n]]
    start = max(headers, key=lambda n: len(cells[n]), default=top[0])
    if separator is None:
        first = re.sub(r'"[^"]*"', "", lines[start])
        marks = [mark for mark in ",;\t" + "|" * bool(titles) if mark in first] or [","]
        if len(marks) > 1 and "\t" not in marks:
            raise ValueError(
                f"{marks[0]!r} or {marks[1]!r} may divide its columns: set `separator`"
            )
        separator = marks[-1]
    reader = csv.reader(
        (line + "\n" for line in lines[start:]),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator == " ",
        strict=True,
    )
    try:
        return dict((start + reader.line_num, tuple(r)) for r in reader if "".join(r).strip())  # noqa: C402 (line_num changes as the reader advances.)
    except csv.Error as error:
        raise ValueError(f"line {start + reader.line_num} is not valid CSV: {error}") from error


def plain(title: str) -> str:
    """Normalizes a column title for comparison, by removing case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", title).casefold()
