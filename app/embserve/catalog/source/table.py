"""The table that the reader of each format returns, and the errors that point into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from embserve.errors import suggest

Array = Any  # A pyarrow Array, for which pyarrow has no annotations.

_NA_WORDS = ("NA", "N/A", "#N/A", "<NA>", "null", "None", "NaN", "NaT", "\\N")
_NA = pa.array(
    [*_NA_WORDS, *map(str.lower, _NA_WORDS), *map(str.upper, _NA_WORDS)], pa.large_string()
)


class CellError(ValueError):
    """A cell can't be read. `row` counts from 0."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


@dataclass(frozen=True)
class Table:
    columns: dict[str, Array]
    # Says where a row is, such as "line 7". It may parse the file again, so only errors call it.
    place: Callable[[int], str]

    @contextmanager
    def reading(self, name: str) -> Iterator[None]:
        """Adds the column's name, and the cell's place if it is known, to a ValueError."""
        try:
            yield
        except CellError as error:
            raise ValueError(f"{self.place(error.row)}, column {name!r}: {error}") from error
        except ValueError as error:
            raise ValueError(f"column {name!r}: {error}") from error


def is_same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.strip().casefold()


def find_column(wanted: str, names: Sequence[str], flag: str) -> str:
    """Returns the name that equals `wanted`, or else differs only in case or outer spaces."""
    found = [wanted] if wanted in names else [n for n in names if is_same_name(n, wanted)]
    if not found:
        raise ValueError(f"it has no column {wanted!r} for {flag}: {suggest(wanted, names)}")
    if len(found) > 1:
        raise ValueError(f"{flag} {wanted!r} may mean {found[0]!r} or {found[1]!r}: rename one")
    return found[0]


def by_name(names: Sequence[str], columns: Sequence[Array]) -> dict[str, Array]:
    named = {}
    for name, column in zip(names, columns, strict=True):
        if name in named:
            raise ValueError(f"two columns are named {name!r}: rename or remove one")
        # Combining chunks copies them, even if there is only one.
        named[name] = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return named


def first_true(mask: Array) -> int | None:
    row: int = pc.index(mask, True).as_py()
    return None if row < 0 else row


def null_where(mask: Array, cells: Array) -> Array:
    if not pc.any(mask).as_py():
        return cells
    # With a null scalar in place of this array, pyarrow 21 garbles a sliced array of text.
    return pc.if_else(mask, pa.nulls(len(cells), cells.type), cells)


def all_match(cells: Array, pattern: str) -> bool:
    """Tests every text that isn't null against an RE2 pattern, which takes linear time."""
    # Most columns fail within their first cells, which saves a pass over the rest.
    return all(
        pc.all(pc.match_substring_regex(part, rf"^(?:{pattern})$"), min_count=0).as_py()
        for part in (cells[:100], cells)
    )


def without_na(cells: Array) -> Array:
    """Turns the words for a missing value into nulls."""
    return null_where(pc.is_in(cells, _NA), cells)


def map_elements(lists: Array, convert: Callable[[Array], Array]) -> Array:
    """Converts the elements of all lists at once. A CellError is moved to its list's row."""
    try:
        elements = convert(lists.flatten())
    except CellError as error:
        error.row = pc.list_parent_indices(lists)[error.row].as_py()
        raise
    lengths = pc.list_value_length(lists).fill_null(0).cast(pa.int64())
    offsets = pa.concat_arrays([pa.array([0]), pc.cumulative_sum(lengths)])
    return pa.LargeListArray.from_arrays(offsets, elements, mask=lists.is_null())
