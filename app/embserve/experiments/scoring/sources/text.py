"""Streams a text file, which may be compressed, in pieces that end with a line."""

import codecs
import gzip
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from embserve.catalog.source.read import ARCHIVES, GZIP, PARQUET
from embserve.storage import text_table

PIECE = 2 << 20  # In characters.
_LONGEST_ROW = 8 << 20
_UNKNOWN = "it is not text in {}: save it as UTF-8, or give its encoding with --encoding"
_OTHER_COMPRESSIONS = b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", PARQUET


@dataclass(frozen=True)
class Piece:
    text: str
    lines_above: int
    share: float  # Its part of the file.


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @classmethod
    def detect(cls, path: Path, encoding: str | None) -> Self:
        with _opened(path) as (_, file):
            sample = file.read(PIECE)
            if sample.startswith(ARCHIVES):
                raise ValueError("it is a spreadsheet or a zip archive: save the table as CSV")
            if sample.startswith(_OTHER_COMPRESSIONS):
                raise ValueError("only text may be compressed, and only with gzip: unpack it")
            if encoding or sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                return cls(path, encoding or "utf-16")
            # Every encoding that can be detected reads ASCII alike, so the search skips it.
            is_special = b"\0" in sample or sample.startswith(b"version https://git-lfs")
            while not is_special and sample.isascii() and (more := file.read(PIECE)):
                sample = more
            try:
                return cls(path, text_table.detect(sample + file.readline(PIECE), path).encoding)
            except text_table.UnknownEncodingError as error:
                raise ValueError(_UNKNOWN.format("UTF-8, UTF-16 or Windows-1252")) from error

    def pieces(self, is_unfinished: Callable[[str], bool] = lambda _: False) -> Iterator[Piece]:
        """`is_unfinished` says whether a text ends within a row, which then goes on."""
        size, done, lines = self.path.stat().st_size, 0, 0
        with _opened(self.path) as (raw, binary), self._decoding():
            file = io.TextIOWrapper(binary, self.encoding)
            while text := file.read(PIECE) + file.readline():
                while len(text) < PIECE + _LONGEST_ROW and is_unfinished(text):
                    if not (more := _through_a_quote(file)):
                        break
                    text += more
                text = text if done else text.removeprefix("\ufeff")
                yield Piece(text, lines, (raw.tell() - done) / size)
                done, lines = raw.tell(), lines + text.count("\n")

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise ValueError(_UNKNOWN.format(f"{self.encoding} throughout")) from error
        except LookupError as error:
            problem = f"--encoding {self.encoding} is unknown: give one such as cp1251"
            raise ValueError(problem) from error


def _through_a_quote(file: IO[str]) -> str:
    lines, size = [], 0
    while size < _LONGEST_ROW and (line := file.readline()):
        lines.append(line)
        size += len(line)
        if '"' in line:
            break
    return "".join(lines)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """Yields the file, and a stream of its uncompressed bytes."""
    with path.open("rb") as raw:
        yield raw, gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP) else raw
