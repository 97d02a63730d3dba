"""The host memory that loading a version takes."""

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
from embserve.model.preprocessing import Vocabulary
from embserve.storage import version_folder
from embserve.tables.rows import Table
from embserve.updates.log import UpdateLog

# As read, as tensors, and as packed for the kernels.
_COPIES_OF_WEIGHTS = 3
# As read, as tensors, encoded, and both of those without repeated ids.
_COPIES_OF_AN_UPDATE = 5
# As read, and with its index.
_COPIES_OF_A_VOCABULARY = 3
# Rounding up to huge pages, the warm-up's buffers, and the workers' stacks.
_FIXED_BYTES = 32 << 20


class TooLargeError(ModelError):
    """Unlike other refusals, this one may pass without a change to the version's files."""


def load_bytes(version: Path, manifest: Manifest, mapped: Collection[str]) -> int:
    """At its peak. A swap needs this much beside the version that is being served."""
    log = UpdateLog(version)
    largest_update = max((_size(log.path(number)) for number in log.numbers()), default=0)
    vocabularies = {i.raw.file for i in manifest.inputs if isinstance(i.raw, Vocabulary)}
    return (
        sum(table.bytes for table in manifest.tables if table.name not in mapped)
        + _COPIES_OF_WEIGHTS * _size(version / version_folder.CONSTANTS)
        + _COPIES_OF_AN_UPDATE * largest_update
        + _COPIES_OF_A_VOCABULARY * sum(_size(version / file) for file in vocabularies)
        + _FIXED_BYTES
    )


def require_room(needed: int, free: int | None = None) -> None:
    """Memory is granted lazily, so without this the kernel would end the process instead."""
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
    """Gives back to the system what a version held, once nothing refers to it but itself."""
    gc.collect()
    torch.cuda.empty_cache()  # Does nothing unless a GPU is in use.
    return_free_memory()


def size_text(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
