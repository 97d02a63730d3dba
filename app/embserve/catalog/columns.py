"""The columns of a catalog, and the arrays that hold their cells in files and between modules."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from embserve.model.preprocessing import Strict

Kind = Literal["text", "whole", "float32", "float64", "boolean", "timestamp"]


@dataclass(frozen=True)
class Column(Strict):
    name: str
    kind: Kind
    is_list: bool = False

    def __str__(self) -> str:
        return f"list of {self.kind}" if self.is_list else self.kind


@dataclass(frozen=True)
class Layout(Strict):
    """`key` names a column of text or whole numbers, whose cells are distinct and never null."""

    key: str
    columns: tuple[Column, ...]


@dataclass(frozen=True)
class Cells:
    """One column's cells, in the order of the items."""

    present: NDArray[np.bool_]  # False for a null cell.
    # One value for each item, which is 0 for a null. For lists, all elements, with no nulls. Floats
    # have the column's own type. The rest are int64: a boolean is 0 or 1, a timestamp counts
    # microseconds since 1970 in UTC, and a text is its index among the column's distinct texts.
    values: NDArray[Any]
    lengths: NDArray[np.int32]  # The length of each item's list. Empty unless it is a list column.
    text: NDArray[np.uint8]  # The distinct texts in UTF-8, one after another.
    text_lengths: NDArray[np.int32]


@dataclass(frozen=True)
class Items:
    """A whole catalog."""

    layout: Layout
    cells: list[Cells]  # One for each column.

    def __len__(self) -> int:
        return len(self.cells[0].present)
