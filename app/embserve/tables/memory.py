"""Allocates host memory for tables in huge pages, which avoid TLB misses on random row reads."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

import torch

from embserve import _native
from embserve.tables.rows import RowType, Table, encode_rows

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
# Without MAP_NORESERVE, Linux refuses a mapping larger than RAM. Python 3.13 adds the constant.
COPY_ON_WRITE = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
_MAP_FIXED = 0x10
# A table of this size is worth address space to grow into. A smaller one is quick to copy.
LEAST_BYTES_WITH_ROOM = 64 << 20
_LEAST_NEW_ROWS = 1024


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


def with_room(rows: int, width: int, source: tuple[int, int] | None = None) -> torch.Tensor:
    """Returns a uint8 matrix after which lie as many rows again, which take no memory until used.

    `source` is a file's descriptor and a byte offset, from which it is mapped copy-on-write.
    """
    size = 2 * rows * width
    memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=COPY_ON_WRITE | mmap.MAP_ANONYMOUS)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    if source:
        descriptor, offset = source
        lead = offset % mmap.ALLOCATIONGRANULARITY
        _map_over(whole.data_ptr() + start, lead + rows * width, descriptor, offset - lead)
        start += lead
    elif size >= _HUGE_PAGE:
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return view(memory, start, 2 * rows, width)[:rows]


def _map_over(address: int, size: int, descriptor: int, offset: int) -> None:
    """Python's `mmap` can't place a mapping, so this calls libc."""
    libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
    libc_mmap.restype = ctypes.c_size_t
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, COPY_ON_WRITE | _MAP_FIXED
    place, length, first = map(ctypes.c_size_t, (address, size, offset))
    if libc_mmap(place, length, access, flags, descriptor, first) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def grown(table: Table, rows: int) -> Table:
    """Returns a table of at least `rows` rows, whose new rows are zeros. It may share its memory
    with `table`, which stays valid."""
    old, (count, width) = table.data, table.data.shape
    if rows <= count:
        return table
    rows = max(rows, count + max(_LEAST_NEW_ROWS, count // 64))
    if not old.is_cpu:
        return replace(table, data=torch.cat([old, old.new_zeros(rows - count, width)]))
    if old.untyped_storage().nbytes() - old.storage_offset() >= rows * width:
        data = old.as_strided((rows, width), (width, 1))
        data.numpy()[count:] = 0  # A mapped table's last page may hold the start of the next table.
    else:
        data = with_room(rows, width)
        data.numpy()[:count] = old.numpy()
    return replace(table, data=data)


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
