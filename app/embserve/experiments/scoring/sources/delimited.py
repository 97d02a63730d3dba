"""Streams CSV or TSV. Each piece goes through the catalog's parser, under the file's header."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embserve.catalog.source.arrays import TEXT
from embserve.catalog.source.delimited import Body, RowWidthError, ends_in_totals, find_header
from embserve.catalog.source.numbers import Notation
from embserve.catalog.source.table import Array, all_match
from embserve.experiments.scoring.sources.blocks import Block, Source, Wanted, reading
from embserve.experiments.scoring.sources.text import TextFile
from embserve.runtime.decode.table.fields import Fault, Faults
from embserve.runtime.decode.table.values import matches

WHOLE_AS_FLOAT = r"-?(0|[1-9]\d{0,14})\.0"
_NOTATION_ROWS = 1000


def without_decimals(texts: Array, among: Array) -> Array:
    return pc.if_else(among, pc.utf8_slice_codeunits(texts, 0, -2), texts)


def delimited_source(
    file: TextFile, start: str, expected: Collection[str], delimiter: str | None
) -> Source:
    """`start` is the file's first piece, in which a line that names `expected` columns heads it."""
    above, delimiter, _ = find_header(start, expected, delimiter)
    _, header = next(Body(start.split("\n", above)[-1], above, delimiter).rows(), (0, []))
    names = [name.strip() for name in header]
    reader = _Reader(file, above, delimiter, names)
    named = [name for name in names if name]
    return Source(named, pa.schema(dict.fromkeys(named, pa.string())), [reader.blocks])


@dataclass(frozen=True)
class _Reader:
    file: TextFile
    above: int
    delimiter: str
    names: list[str]

    def blocks(self, wanted: Wanted) -> Iterator[Block]:
        with reading(self.file.path):
            for name in (*wanted.columns, *wanted.kept.names):
                if self.names.count(name) > 1:
                    raise ValueError(f"two columns are named {name!r}: rename or remove one")
            yield from self._blocks(wanted)

    def _bodies(self) -> Iterator[tuple[Body, float]]:
        """Yields each piece under a header, with its share of the file."""
        # This stands in for the header in later pieces, so that their rows must be as wide.
        header = self.delimiter.join("x" * len(self.names)) + "\n"
        for index, piece in enumerate(self.file.pieces(self._ends_in_quotes)):
            if index:
                yield Body(header + piece.text, piece.lines_above - 1, self.delimiter), piece.share
            else:
                text = piece.text.split("\n", self.above)[-1]
                yield Body(text, self.above, self.delimiter), piece.share

    def _holds_only_whole_numbers(self, name: str) -> bool:
        """Reads the whole file again, so that a cell's meaning never depends on its piece."""
        columns = (self._parse(body)[0][self.names.index(name)] for body, _ in self._bodies())
        return all(all_match(cells, r"-?\d+(\.0)?") for cells in columns)

    def _blocks(self, wanted: Wanted) -> Iterator[Block]:
        first, earlier, is_whole = 0, list[Array](), cache(self._holds_only_whole_numbers)
        for body, share in self._bodies():
            columns, faults = self._parse(body)
            count, cells = len(columns[0]), dict(zip(self.names, columns, strict=True))
            read = {name: cells[name] for name in wanted.columns}
            for name in wanted.hashed:
                # pandas writes the id 17 as `17.0`. Next to `17.1` or `beta`, that is a version.
                if pc.ends_with(read[name], ".0").true_count and is_whole(name):
                    read[name] = without_decimals(read[name], matches(read[name], WHOLE_AS_FLOAT))
            # The first rows have a say in every piece's decimal mark, so that the pieces agree.
            numbers = [own for name, own in cells.items() if name not in wanted.lists]
            earlier = earlier or [own[:_NOTATION_ROWS] for own in numbers]
            yield from Block(
                range(count),
                partial(_place, str(self.file.path), body, first),
                share,
                read,
                [cells[own.name].cast(own.type) for own in wanted.kept],
                faults,
                Notation([*earlier, *numbers], self.delimiter),
            ).split(wanted.most_rows)
            first += count

    def _parse(self, body: Body) -> tuple[list[Array], Faults]:
        faults, width = Faults(), len(self.names)
        try:
            columns = [cells.combine_chunks() for cells in body.parse()[1]]
        except RowWidthError:
            rows = [row for _, row in body.rows()][1:]
            for index, row in enumerate(rows):
                if len(row) != width:
                    problem = (
                        f"it has {len(row)} cell(s), but the header has {width}: correct it, quote "
                        f"any cell that holds {self.delimiter!r}, or set --delimiter"
                    )
                    faults[index], rows[index] = Fault(None, problem), [""] * width
            columns = [
                pa.array([row[n].strip() or None for row in rows], TEXT) for n in range(width)
            ]
        named = [(name, cells) for name, cells in zip(self.names, columns, strict=True) if name]
        if len(named) > 1:
            repeats = reduce(pc.and_, (pc.equal(cells, name) for name, cells in named))
            for index in np.flatnonzero(np.asarray(repeats.fill_null(False))).tolist():
                faults[index] = Fault(None, "it repeats the header: remove it")
        if ends_in_totals([cells for _, cells in named]):
            faults[len(columns[0]) - 1] = Fault(None, "it holds totals: remove it")
        return columns, faults

    def _ends_in_quotes(self, text: str) -> bool:
        if '"' not in text:
            return False
        mark = f"\\x{ord(self.delimiter):02x}"
        opened = ' *"(?:[^"]|"")*'
        cell = rf'{opened}"(?:[^"{mark}\n][^{mark}\n]*)?| *(?:[^" {mark}\n][^{mark}\n]*)?'
        return all_match(pa.array([text], TEXT), rf"(?:(?:{cell})[{mark}\n])*{opened}")


def _place(path: str, body: Body, first: int, row: int) -> str:
    return f"{path}, row {first + row + 1} ({body.place(row)})"
