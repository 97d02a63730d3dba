"""Reads a table in chunks of rows, whether the checkpoint holds it plain, sharded or quantized."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import torch

from embserve import _native
from embserve.model.manifest import TableInfo
from embserve.tables.rows import RowType, encode_rows, row_type_of

# Where a quantized row has its scale and bias: before its codes, or after them.
Layout = Literal["torchrec", "prepack"]
BITS: dict[RowType, int] = {"int8": 8, "int4": 4, "int2": 2}
_CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Sharded:
    """A tensor that several ranks saved in blocks. Slicing it assembles only the requested rows."""

    shape: torch.Size
    dtype: torch.dtype
    blocks: list[tuple[torch.Size, torch.Tensor]]  # Each block's offsets, and its values.

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> torch.Tensor:
        start, stop, _ = rows.indices(len(self))
        joined = torch.empty(stop - start, *self.shape[1:], dtype=self.dtype)
        for (top, *corner), block in self.blocks:
            first, last = max(start, top), min(stop, top + len(block))
            if first < last:
                place = [slice(i, i + n) for i, n in zip(corner, block.shape[1:], strict=True)]
                joined[first - start : last - start, *place] = block[first - top : last - top]
        return joined


Stored = torch.Tensor | Sharded


def joined(shape: torch.Size, blocks: list[tuple[torch.Size, torch.Tensor]]) -> Stored:
    first = blocks[0][1]
    return first if len(blocks) == 1 else Sharded(shape, first.dtype, blocks)


@dataclass(frozen=True)
class Quantized:
    """A table that another library quantized. Its codes, scales and biases are kept exactly."""

    packed: Stored  # A matrix of bytes.
    dim: int
    dtype: RowType
    # A named layout, or the (scales, biases) if those are stored apart from the codes.
    layout: Layout | tuple[Stored, Stored]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.packed), self.dim

    def chunks(self) -> Iterator[torch.Tensor]:
        width = _native.row_bytes(self.dtype, self.dim)
        step = max(1, _CHUNK_BYTES // width)
        for start in range(0, len(self.packed), step):
            codes, affine = self._split(slice(start, start + step))
            if not (finite := affine.isfinite().all(dim=1)).all():
                row = start + int(finite.byte().argmin())
                raise ValueError(f"row {row} has a NaN or an infinity for its scale or bias")
            served = torch.zeros(len(codes), width, dtype=torch.uint8)
            served[:, : codes.shape[1]] = codes
            served.view(torch.float32)[:, -2:] = affine
            yield served

    def _split(self, rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        packed, count = self.packed[rows], code_bytes(self.dtype, self.dim)
        if self.layout == "torchrec":
            return packed[:, 4 : 4 + count], _as_floats(packed[:, :4], torch.float16)
        if self.layout == "prepack":
            kind = torch.float32 if self.dtype == "int8" else torch.float16
            return packed[:, :count], _as_floats(packed[:, count:], kind)
        return packed[:, :count], torch.stack([part[rows].flatten() for part in self.layout], dim=1)


@dataclass(frozen=True)
class Spread:
    """A table that a trainer's ranks hold. No process has all of it, so it can only be written."""

    shape: tuple[int, int]
    dtype: torch.dtype
    write: Callable[[Path, TableInfo], None]  # Has the ranks fill the table in, in a folder's file.


Matrix = Stored | Quantized | Spread


def code_bytes(dtype: RowType, dim: int) -> int:
    return -(-dim * BITS[dtype] // 8)


def own_row_type(matrix: Matrix) -> RowType:
    """Returns the row type that stores the matrix unchanged, or fp32 if there is none."""
    if isinstance(matrix, Quantized):
        return matrix.dtype
    return row_type_of(torch.empty(0, dtype=matrix.dtype))


def served_chunks(matrix: Matrix, dtype: RowType) -> Iterator[torch.Tensor]:
    """Yields this process's rows in the served format. Raises ValueError for an invalid row."""
    if isinstance(matrix, Quantized):
        return matrix.chunks()
    if isinstance(matrix, Spread):
        return iter(())
    # A `Sharded` works too, because `encode_rows` only slices rows.
    return encode_rows(cast(torch.Tensor, matrix), dtype)


def _as_floats(columns: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return columns.flatten().clone().view(dtype).view(len(columns), -1)
