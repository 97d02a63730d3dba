"""Host memory for tables. Random rows miss the TLB unless they lie in huge pages."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch

from embserve import _native
from embserve.tables.rows import RowType, Table, encode_rows

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64


def allocate(shapes: Sequence[tuple[int, int]]) -> list[torch.Tensor]:
    """Byte matrices in one mapping, which is returned to the system with the last of them."""
    starts = [0]
    for rows, width in shapes:
        starts.append(starts[-1] + round_up(rows * width, _CACHE_LINE))
    size = round_up(starts[-1], _HUGE_PAGE) + _HUGE_PAGE
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if starts[-1] >= _HUGE_PAGE // 2:
        with suppress(OSError):  # A kernel built without huge pages.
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
    """Copies float matrices into their served layout. A ValueError names the table and row."""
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
