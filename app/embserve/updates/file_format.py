"""The file of one update: safetensors with `TABLE.ids`, `TABLE.rows` and optional metadata."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import safetensors.numpy
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError

from embserve.errors import ModelError, RequestError, first_line
from embserve.model.manifest import Manifest
from embserve.storage import safetensors_header
from embserve.updates.rows import Update, checked_update


@dataclass(frozen=True)
class Header:
    # In nanoseconds. It distinguishes updates that have had the same number. Compaction keeps it.
    written_at: int
    version_id: str = ""
    merged: bool = False
    crc32: int | None = None


def encode(update: Update, header: Header) -> bytes:
    arrays: dict[str, NDArray[Any]] = {}
    for table, rows in update.items():
        arrays |= {f"{table}.ids": rows.ids, f"{table}.rows": rows.values}
    metadata = {"written_at": str(header.written_at), "crc32": str(_checksum(arrays))}
    metadata |= {"version_id": header.version_id} if header.version_id else {}
    return safetensors.numpy.save(arrays, metadata | ({"merged": "true"} if header.merged else {}))


def read_header(file: BinaryIO) -> Header:
    """If another program wrote the file without metadata, its mtime serves as `written_at`."""
    try:
        _, metadata = safetensors_header.read_header(file)
        return Header(
            int(metadata.get("written_at") or os.fstat(file.fileno()).st_mtime_ns),
            metadata.get("version_id", ""),
            metadata.get("merged") == "true",
            int(metadata["crc32"]) if "crc32" in metadata else None,
        )
    except (ValueError, TypeError) as error:
        raise ModelError("it is not a whole safetensors file") from error


def read(file: BinaryIO, manifest: Manifest) -> tuple[Header, Update | RequestError]:
    """Returns the header, and the rows or why they are invalid. Raises ModelError if damaged."""
    header = read_header(file)
    if header.version_id not in ("", manifest.id):
        raise ModelError("it was written for another import")
    file.seek(0)
    try:
        tensors = safetensors.torch.load(file.read())
        if header.crc32 is not None and header.crc32 != _checksum(
            {name: tensor.numpy() for name, tensor in tensors.items()}
        ):
            raise ModelError("its checksum has changed since it was written")
    except (SafetensorError, KeyError, TypeError) as error:
        raise ModelError(first_line(error)) from error
    try:
        return header, _from_tensors(manifest, tensors)
    except RequestError as error:
        return header, error


def _checksum(arrays: Mapping[str, NDArray[Any]]) -> int:
    total = 0
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), total)
        total = zlib.crc32(array.ravel().data, total)
    return total


def _from_tensors(manifest: Manifest, tensors: dict[str, torch.Tensor]) -> Update:
    """Validates a file's tensors with the same checks as an update that a request sends."""
    tables = sorted({name.rpartition(".")[0] for name in tensors})
    if set(tensors) != {f"{table}.{part}" for table in tables for part in ("ids", "rows")}:
        raise RequestError("its tensors must be pairs, named TABLE.ids and TABLE.rows")
    update: Update = {}
    for table in tables:
        update |= checked_update(manifest, table, tensors[f"{table}.ids"], tensors[f"{table}.rows"])
    return update
