"""Memory-maps a checkpoint's files, so that a whole table never has to fit in memory."""

import io
import mmap
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import torch

from embserve.errors import ModelError, first_line
from embserve.tables.memory import COPY_ON_WRITE


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer: fetch the file with `git lfs pull`")
    return start


def damaged(path: Path, cause: BaseException | str) -> ModelError:
    reason = cause if isinstance(cause, str) else first_line(cause).partition(". ")[0]
    return ModelError(f"{path} is cut off or damaged: {reason}")


def map_file(file: BinaryIO) -> mmap.mmap:
    return mmap.mmap(file.fileno(), 0, flags=COPY_ON_WRITE)


def tensor_at(
    mapping: mmap.mmap, start: int, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    """Views part of the mapping as a tensor. Raises ValueError if the mapping is too short."""
    count = prod(shape)
    if start + count * dtype.itemsize > len(mapping):
        raise ValueError(f"it ends at byte {len(mapping):,}, before its tensors do")
    if count == 0:
        return torch.empty(tuple(shape), dtype=dtype)
    return torch.frombuffer(mapping, dtype=dtype, count=count, offset=start).view(tuple(shape))


class Window(io.RawIOBase):
    """A read-only file object over a range of a memory mapping."""

    def __init__(self, mapping: mmap.mmap, start: int, length: int) -> None:
        self._bytes = memoryview(mapping)[start : start + length]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._bytes))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        found = self._bytes[self._position : self._position + len(buffer)]
        memoryview(buffer)[: len(found)] = found
        self._position += len(found)
        return len(found)
