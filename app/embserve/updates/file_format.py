"""The safetensors file of an update or of a segment. docs/model-format.md lists its tensors."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from math import prod
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from embserve.errors import ModelError, RequestError
from embserve.model.manifest import Manifest
from embserve.storage import atomic_files, safetensors_header
from embserve.storage.safetensors_header import StoredTensor
from embserve.updates.added import Added, check_added
from embserve.updates.rows import Rows, checked_rows

# Rows are read, and segments are written, in pieces of about this size.
PIECE_BYTES = 16 << 20
SEGMENT_FOLDER = re.compile(r"segments-[0-9a-f]+")
_SEGMENTS, _ADDED = "segments", "added"
_CHECKSUM_BYTES = 1 << 20
_NUMPY_TYPES = {"BOOL": "|b1", "BF16": "<u2"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind in "FIU"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("F", 8)
}


@dataclass(frozen=True)
class Segment:
    """A file that holds some of an update's rows."""

    folder: str
    number: int
    crc32: int
    rows: int
    spans: dict[str, tuple[int, int]]  # The lowest and the highest id of each table in the file.

    def __post_init__(self) -> None:
        if not SEGMENT_FOLDER.fullmatch(self.folder):
            raise ValueError(f"{self.folder!r} is no folder of segments")

    @property
    def file(self) -> str:
        return f"{self.folder}/{self.number}.safetensors"


_SEGMENT_LISTS = TypeAdapter(list[Segment])
_ADDED_ENTRIES = TypeAdapter(Added)


@dataclass(frozen=True)
class Update:
    rows: Sequence[Rows] = ()  # At most one entry for each table.
    weights: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # See weights.py.
    segments: Sequence[Segment] = ()
    pushed: bool = False  # Its weights are in step with its rows.
    added: Added = field(default_factory=dict)  # It has every key whose row the import lacks.


@dataclass(frozen=True)
class Header:
    # In nanoseconds. It distinguishes updates that have had the same number. Compaction keeps it.
    written_at: int
    version_id: str = ""
    merged: bool = False
    pushed: bool = False
    crc32: int | None = None
    folders: tuple[str, ...] = ()  # The folders of the update's segments.


def encode(
    update: Update, written_at: int, version_id: str, merged: bool = False
) -> tuple[bytes, int]:
    """Returns the file's contents, and the checksum that it records."""
    arrays = {name: np.require(own, requirements="C") for name, own in update.weights.items()}
    for rows in (rows for rows in update.rows if len(rows.ids)):
        arrays |= {f"{rows.table.name}.ids": rows.ids, f"{rows.table.name}.rows": rows.values}
    if update.segments:
        listed = json.dumps([asdict(segment) for segment in update.segments])
        arrays[_SEGMENTS] = np.frombuffer(listed.encode(), np.uint8)
    if update.added:
        arrays[_ADDED] = np.frombuffer(_ADDED_ENTRIES.dump_json(update.added), np.uint8)
    crc32 = _checksum((name, a.dtype, a.shape, [a.ravel().data]) for name, a in arrays.items())
    metadata = {
        "written_at": str(written_at),
        "crc32": str(crc32),
        "version_id": version_id,
        "merged": "true" * merged,
        "pushed": "true" * update.pushed,
        "folders": ",".join(sorted({segment.folder for segment in update.segments})),
    }
    return safetensors.numpy.save(arrays, {k: own for k, own in metadata.items() if own}), crc32


def read_header(file: BinaryIO) -> tuple[Header, dict[str, StoredTensor]]:
    """If another program wrote the file without metadata, its mtime serves as `written_at`."""
    try:
        tensors, metadata = safetensors_header.read_header(file)
        header = Header(
            int(metadata.get("written_at") or os.fstat(file.fileno()).st_mtime_ns),
            metadata.get("version_id", ""),
            metadata.get("merged") == "true",
            metadata.get("pushed") == "true",
            int(metadata["crc32"]) if "crc32" in metadata else None,
            tuple(filter(None, metadata.get("folders", "").split(","))),
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError("it is not a whole safetensors file") from error
    return header, tensors


class LogFile:
    """Reads a file of a log a piece at a time, since it may be huge. Damage raises ModelError."""

    def __init__(self, file: BinaryIO, version_id: str = "") -> None:
        """Verifies the checksum. The file must stay open for as long as this object is used."""
        self._descriptor = file.fileno()
        self.header, self._stored = read_header(file)
        if self.header.version_id not in ("", version_id):
            raise ModelError("it was written for another import")
        if not _fills(self._stored.values(), file.tell(), os.fstat(self._descriptor).st_size):
            raise ModelError("it is not a whole safetensors file")
        if self.header.crc32 is not None and self.header.crc32 != _checksum(
            (name, _numpy_type(own), tuple(own.shape), self._chunks(own.span))
            for name, own in self._stored.items()
        ):
            raise ModelError("its checksum has changed since it was written")

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def pieces(self, name: str) -> Iterator[NDArray[Any]]:
        """Yields a flat tensor in pieces of at most PIECE_BYTES."""
        whole, step = range(self._stored[name].shape[0]), PIECE_BYTES // 8
        return (self.array(name, whole[start : start + step]) for start in whole[::step])

    def array(self, name: str, rows: range | None = None) -> NDArray[Any]:
        own = self._stored[name]
        shape = own.shape if rows is None else [len(rows), *own.shape[1:]]
        array = np.empty(shape, _numpy_type(own))
        skipped = rows.start * array[:1].nbytes if rows else 0
        self._read_into(array.reshape(-1).view(np.uint8).data, own.span.start + skipped)
        return (array.astype(np.uint32) << 16).view(np.float32) if own.dtype == "BF16" else array

    def _chunks(self, span: range) -> Iterator[memoryview]:
        chunk = memoryview(bytearray(min(len(span), _CHECKSUM_BYTES)))
        for start in span[::_CHECKSUM_BYTES]:
            yield self._read_into(chunk[: span.stop - start], start)

    def _read_into(self, memory: memoryview, start: int) -> memoryview:
        return atomic_files.read_into(memory, self._descriptor, start, "it")


class UpdateFile(LogFile):
    """Invalid contents raise RequestError, as they do in a request."""

    def __init__(self, file: BinaryIO, manifest: Manifest) -> None:
        super().__init__(file, manifest.id)
        self._manifest = manifest
        self._tables = sorted({n.rpartition(".")[0] for n in self._stored if _holds_rows(n)})

    @property
    def row_count(self) -> int:
        return sum(prod(own.shape) for name, own in self._stored.items() if name.endswith(".ids"))

    def segments(self) -> list[Segment]:
        try:
            listed = self.array(_SEGMENTS).tobytes() if _SEGMENTS in self._stored else b"[]"
            return _SEGMENT_LISTS.validate_json(listed)
        except ValidationError as error:
            raise ModelError("its list of segments is invalid") from error

    def added(self) -> Added:
        try:
            listed = self.array(_ADDED).tobytes() if _ADDED in self._stored else b"{}"
            added = _ADDED_ENTRIES.validate_json(listed)
        except ValidationError as error:
            raise RequestError("its new keys are invalid") from error
        check_added(added, self._manifest)
        return added

    def weights(self, forms: Mapping[str, StoredTensor]) -> dict[str, NDArray[Any]]:
        """`forms` has the version's own weights, whose types and shapes the new ones must have."""
        found = {}
        for name, own in self._stored.items():
            if name in (_SEGMENTS, _ADDED) or _holds_rows(name):
                continue
            if not (form := forms.get(name)):
                raise RequestError(
                    f"{name[:100]!r} is neither one of the model's weights, nor half of a pair "
                    "named TABLE.ids and TABLE.rows"
                )
            if (own.dtype, own.shape) != (form.dtype, form.shape):
                raise RequestError(f"{name!r} must be {form.dtype} {form.shape}")
            found[name] = self.array(name)
            if np.isnan(found[name]).any():
                raise RequestError(f"{name!r} holds a NaN")
        return found

    def rows(self, grown: Mapping[str, int]) -> Iterator[Rows]:
        """Yields the file's own rows in order. A later piece may repeat an id, and then wins.

        `grown` has the number of rows of each table to which the update adds keys.
        """
        for table in self._tables:
            names = f"{table}.ids", f"{table}.rows"
            if not self._stored.keys() >= set(names):
                raise RequestError("its tensors must be pairs, named TABLE.ids and TABLE.rows")
            ids, values = (self._stored[name].shape for name in names)
            if len(ids) != 1 or values[:1] != ids:
                raise RequestError(f"table {table[:100]!r} needs flat ids, and a row for each")
            step = max(1, PIECE_BYTES // (4 * prod(values[1:]) + 8))
            for start in range(0, max(ids[0], 1), step):
                piece = [self.array(name, range(ids[0])[start : start + step]) for name in names]
                pushed, count = self.header.pushed, grown.get(table, 0)
                yield checked_rows(self._manifest, table, piece[0], piece[1], pushed, count)


def _holds_rows(name: str) -> bool:
    return name.endswith((".ids", ".rows"))


def _numpy_type(tensor: StoredTensor) -> np.dtype[Any]:
    return np.dtype(_NUMPY_TYPES[tensor.dtype])


def _fills(tensors: Iterable[StoredTensor], start: int, end: int) -> bool:
    """Whether the tensors have known types and valid shapes, and lie end to end in this span."""
    for own in sorted(tensors, key=lambda own: (own.span.start, own.span.stop)):
        sizes = own.shape if type(own.shape) is list else [None]
        if str(own.dtype) not in _NUMPY_TYPES or len(sizes) > 32:
            return False
        if not all(type(size) is int and 0 <= size < 2**48 for size in sizes):
            return False
        stop = start + prod(own.shape) * _numpy_type(own).itemsize
        if (own.span.start, own.span.stop) != (start, stop):
            return False
        start = stop
    return start == end


def _checksum(tensors: Iterable[tuple[str, np.dtype[Any], tuple[int, ...], Iterable[Any]]]) -> int:
    """Takes each tensor's name, type, shape and chunks of bytes."""
    total = 0
    for name, dtype, shape, chunks in sorted(tensors, key=lambda tensor: tensor[0]):
        total = zlib.crc32(f"{name} {dtype.str} {shape}".encode(), total)
        for chunk in chunks:
            total = zlib.crc32(chunk, total)
    return total
