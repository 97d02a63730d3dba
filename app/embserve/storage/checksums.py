"""Verifies the sizes and checksums of a version's files against those that its import recorded."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

from embserve.errors import ModelError
from embserve.model.manifest import StoredFile

_CHUNK_BYTES = 1 << 20


def describe_file(path: Path) -> StoredFile:
    return StoredFile(path.name, path.stat().st_size, crc32_of(path))


def require_present(version: Path, files: tuple[StoredFile, ...]) -> None:
    """Checks that each file has its recorded size, which detects an unfinished copy cheaply."""
    for file in files:
        try:
            size = (version / file.name).stat().st_size
        except FileNotFoundError:
            raise ModelError(f"{file.name} is missing: copy the version whole") from None
        if size != file.bytes:
            problem = "is cut off" if size < file.bytes else "has grown"
            raise ModelError(f"{file.name} {problem}: it has {size:,} bytes, not {file.bytes:,}")


def require_checksums(version: Path, checksums: Mapping[str, int]) -> None:
    """Verifies each file that has a checksum, which means reading the whole file."""
    for path in version.iterdir():
        if path.name in checksums and crc32_of(path) != checksums[path.name]:
            raise ModelError(
                f"{path.name} is corrupt or half copied: its checksum has changed since import"
            )


def crc32_of(
    path: Path,
    start: int = 0,
    count: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> int:
    """Returns the checksum of `count` bytes from `start`, or by default of the whole file."""
    total, chunk = 0, memoryview(bytearray(_CHUNK_BYTES))
    left = path.stat().st_size if count is None else count
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while read := file.readinto(chunk[:left]):
            total, left = zlib.crc32(chunk[:read], total), left - read
            on_progress()
    return total
