"""Estimates, checks and releases the host memory that a loaded version takes."""

import gc
import mmap
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from pydantic import ByteSize

from embserve.errors import ModelError
from embserve.machine import available_memory, return_free_memory
from embserve.model.manifest import Manifest
from embserve.storage import version_folder
from embserve.tables.rows import Table
from embserve.updates.file_format import PIECE_BYTES
from embserve.updates.log import UpdateLog

# The file's bytes, the tensors, and the packed weights of the kernels.
_COPIES_OF_WEIGHTS = 3
# The pieces that a reader keeps or is reading, as floats and encoded, and their sorted copies.
_PIECES_OF_AN_UPDATE = 8
# The file's contents, and the native copy with its hash index.
_COPIES_OF_A_VOCABULARY = 3
# Covers rounding up to huge pages, the warm-up's buffers, and the workers' stacks.
_INDEX_BYTES_AN_ITEM = 32
_FIXED_BYTES = 32 << 20


class TooLargeError(ModelError):
    """The version doesn't fit in memory. A retry may succeed without any change to its files."""


def stages_load_bytes(version: Path, whole: Manifest, mapped: Collection[str]) -> int:
    """Sums `load_bytes` over the stages. The names in `mapped` have their stage's prefix."""
    return sum(
        load_bytes(version / stage, own, [t.name for t in own.tables if stage + t.name in mapped])
        for stage, own in whole.stages.items()
    )


def index_bytes(items: int, width: int, holds_vectors: bool) -> int:
    """Estimates the memory of an index, with the fp32 vectors that an item tower has made."""
    return items * (width * (5 if holds_vectors else 1) + _INDEX_BYTES_AN_ITEM)


def load_bytes(version: Path, manifest: Manifest, mapped: Collection[str]) -> int:
    """Returns the peak memory of loading the version. A swap needs it on top of the old version."""
    weights = _COPIES_OF_WEIGHTS * _size(version / version_folder.CONSTANTS)
    vocabularies = sum(_size(version / file) for file in manifest.vocabularies)
    # An update may bring new weights, which are prepared while the stored ones are still in use.
    piece = min(PIECE_BYTES, sum(table.rows * (4 * table.dim + 8) for table in manifest.all_tables))
    updates = _PIECES_OF_AN_UPDATE * piece + weights if UpdateLog(version).numbers() else 0
    return (
        sum(table.bytes for table in manifest.tables if table.name not in mapped)
        + weights
        + updates
        + _COPIES_OF_A_VOCABULARY * vocabularies
        + _FIXED_BYTES
    )


def require_room(needed: int, free: int | None = None) -> None:
    """Raises TooLargeError up front, because Linux overcommits and would kill the process later."""
    free = available_memory() if free is None else free
    if needed > free:
        raise TooLargeError(
            f"it is too large: it needs {size_text(needed)} of memory, and {size_text(free)} is "
            "free; add memory, import it with a smaller --dtype, or use --table-memory mmap"
        )


def preload(tables: Iterable[Table]) -> None:
    """Reads each page of mapped tables, so that the first requests don't wait for the disk.

    If the tables exceed the free memory, it does nothing.
    """
    on_host = [table.data for table in tables if table.data.is_cpu]
    if sum(data.numel() for data in on_host) <= available_memory():
        for data in on_host:
            data.view(-1).numpy()[:: mmap.PAGESIZE].max()


def release_memory() -> None:
    """Gives an unloaded version's memory back to the system, even if it is in reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()  # Does nothing unless a GPU is in use.
    return_free_memory()


def size_text(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
