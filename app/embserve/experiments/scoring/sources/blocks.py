"""What every reader gives: a description of its source, and then the rows in blocks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from zlib import error as ZlibError

import pyarrow as pa

from embserve.catalog.source.numbers import Notation
from embserve.catalog.source.table import Array
from embserve.errors import EmbserveError, first_line
from embserve.runtime.decode.table.cells import Column
from embserve.runtime.decode.table.fields import Faults


@dataclass(frozen=True)
class Block:
    """Consecutive rows. It can be pickled, so that another process may score it."""

    rows: Sequence[int]  # The numbers by which `place` knows the rows.
    place: Callable[[int], str]  # Says where a row is. It may be slow, so only errors call it.
    share: float  # The block's part of the whole source.
    cells: dict[str, Column]  # It may lack a column that has no value in these rows.
    kept: list[Array]
    faults: Faults = field(default_factory=dict)  # The rows that couldn't be read.
    notation: Notation | None = None  # It is set if every cell is text, as in CSV.

    def split(self, most_rows: int) -> Iterator["Block"]:
        count = len(self.rows)
        for first in range(0, count, most_rows):
            part = slice(first, last := min(first + most_rows, count))
            yield replace(
                self,
                rows=self.rows[part],
                share=self.share * (last - first) / count,
                cells={name: cells[part] for name, cells in self.cells.items()},
                kept=[cells[part] for cells in self.kept],
                faults={
                    row - first: own for row, own in self.faults.items() if first <= row < last
                },
            )


@dataclass(frozen=True)
class Wanted:
    """What to read from a source."""

    columns: Collection[str]
    lists: Collection[str]  # Those of the columns in which `1,2` is no decimal number.
    hashed: Collection[str]  # Those in which no vocabulary can tell whether `17.0` means 17.
    kept: pa.Schema
    most_rows: int  # In one block.


Part = Callable[[Wanted], Iterator[Block]]  # It can be pickled, and read apart from the others.


@dataclass(frozen=True)
class Source:
    names: Sequence[str] | None  # The columns that may be inputs. None if the source is empty.
    keepable: pa.Schema
    parts: Sequence[Part]
    prefix: str = ""  # What the files put before each of the `names`.


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a reader raises about a file into one line that names the file."""
    try:
        yield
    except (EOFError, ZlibError) as error:
        raise EmbserveError(f"{path} is damaged or cut short: copy it again") from error
    except OSError as error:
        raise EmbserveError(
            f"{path} can't be read: {error.strerror or first_line(error)}"
        ) from error
    except (ValueError, pa.ArrowException) as error:
        raise EmbserveError(f"{path}: {first_line(error)}") from error
