"""Reads the header of a safetensors file, for code that maps or streams the tensors itself.

The safetensors library doesn't tell where a tensor lies, and maps or reads a file only as a whole.
"""

import json
from dataclasses import dataclass
from mmap import mmap
from typing import BinaryIO

# A file starts with the length of its JSON header, as a little-endian integer of this many bytes.
LENGTH_BYTES = 8
_LARGEST_HEADER = 100 << 20


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: list[int]
    span: range  # The positions of the tensor's bytes in the file.


def read_header(file: BinaryIO | mmap) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Returns the tensors and the metadata of the header at the file's current position.

    Raises ValueError if the header is cut off or malformed.
    """
    length = int.from_bytes(file.read(LENGTH_BYTES), "little")
    text = file.read(min(length, _LARGEST_HEADER))
    if len(text) < length:
        raise ValueError("it ends within its header")
    tensors, data = {}, file.tell()
    try:
        entries = json.loads(text)
        metadata = dict(entries.pop("__metadata__", None) or {})
        for name, entry in entries.items():
            begin, end = entry["data_offsets"]
            if begin < 0:
                raise ValueError(f"{name!r} starts within the header")
            span = range(data + begin, data + end)
            tensors[name] = StoredTensor(entry["dtype"], entry["shape"], span)
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its header is malformed ({error!r})") from error
    return tensors, metadata
