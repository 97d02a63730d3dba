"""Allocates host memory for tables in huge pages, which avoid TLB misses on random row reads."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch

from embserve import _native
from embserve.tables.rows import RowType, Table, encode_rows

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
# Without MAP_NORESERVE, Linux refuses a mapping larger than RAM. Python 3.13 adds the constant.
COPY_ON_WRITE = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)


def allocate(shapes: Sequence[tuple[int, int]]) -> list[torch.Tensor]:
    """Allocates uint8 matrices in one mapping, which is unmapped when the last one is freed."""
    starts = [0, *accumulate(round_up(rows * width, _CACHE_LINE) for rows, width in shapes)]
    size = round_up(starts[-1], _HUGE_PAGE) + _HUGE_PAGE
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if starts[-1] >= _HUGE_PAGE // 2:
        with suppress(OSError):  # The kernel may have been built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    skipped = -torch.frombuffer(memory, dtype=torch.uint8, count=1).data_ptr() % _HUGE_PAGE
    return [
        view(memory, skipped + start, *shape) for start, shape in zip(starts, shapes, strict=False)
    ]


def view(memory: mmap.mmap, start: int, rows: int, width: int) -> torch.Tensor:
    if rows == 0:
        return torch.empty(0, width, dtype=torch.uint8, device="cpu")
    flat = torch.frombuffer(memory, dtype=torch.uint8, count=rows * width, offset=start)
    return flat.view(rows, width)


def build_tables(weights: Sequence[torch.Tensor], dtypes: Sequence[RowType]) -> list[Table]:
    """Encodes float matrices as tables. For a bad value, a ValueError names the table and row."""
    pairs = list(zip(weights, dtypes, strict=True))
    matrices = allocate([(len(w), _native.row_bytes(dtype, w.shape[1])) for w, dtype in pairs])
    tables: list[Table] = []
    for data, (weight, dtype) in zip(matrices, pairs, strict=True):
        filled = 0
        try:
            for chunk in encode_rows(weight, dtype):
                data[filled : filled + len(chunk)] = chunk
                filled += len(chunk)
        except ValueError as error:
            raise ValueError(f"table {len(tables)}: {error}") from None
        tables.append(Table(data, weight.shape[1], dtype))
    return tables


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
