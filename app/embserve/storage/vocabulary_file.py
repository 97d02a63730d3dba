"""Reads and writes the safetensors file in which a version stores a vocabulary.

A managed-collision map has only the tensor `keys`, with each row's whole number or NO_KEY.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from embserve import _native
from embserve.errors import ModelError
from embserve.model.manifest import Manifest
from embserve.model.preprocessing import Vocabulary

LONGEST_ENTRY_BYTES = 2**16 - 1
NO_KEY = 2**63 - 1
_TYPES = {"text": np.uint8, "lengths": np.int32, "ids": np.int64}


def write_vocabulary(path: Path, ids: Mapping[str, int]) -> None:
    arrays: dict[str, NDArray[Any]] = {
        "text": np.frombuffer("".join(ids).encode(), np.uint8),
        "lengths": np.fromiter((len(entry.encode()) for entry in ids), np.int32, len(ids)),
        "ids": np.fromiter(ids.values(), np.int64, len(ids)),
    }
    path.write_bytes(safetensors.numpy.save(arrays))


def write_mapping(path: Path, mapping: _native.IdMapping, about: Vocabulary) -> Vocabulary:
    """Writes a loaded vocabulary with its added entries, and returns its new description."""
    text, lengths, ids = mapping.entries()
    if about.is_managed:
        keys = np.full(ids.max(initial=0) + 1, NO_KEY)
        keys[ids] = list(map(int, texts_in(text, lengths)))
        write_keys(path, keys)
        return about
    path.write_bytes(safetensors.numpy.save({"text": text, "lengths": lengths, "ids": ids}))
    return replace(about, entries=len(ids))


def texts_in(text: NDArray[np.uint8], lengths: NDArray[np.int32]) -> Iterator[bytes]:
    joined = text.tobytes()
    return (joined[start:end] for start, end in pairwise([0, *lengths.cumsum().tolist()]))


def write_keys(path: Path, keys: NDArray[np.int64]) -> None:
    path.write_bytes(safetensors.numpy.save({"keys": keys}))


def mapping_of_keys(keys: NDArray[np.int64], about: Vocabulary) -> _native.IdMapping:
    """Raises ValueError if a key appears twice."""
    keys = np.require(keys, requirements=["C", "A"])
    return _native.IdMapping.of_keys(
        keys.ctypes.data, keys.size, about.defaults, about.default_span
    )


def read_vocabularies(version: Path, manifest: Manifest) -> dict[str, _native.IdMapping]:
    """Returns the vocabularies by file name, so that inputs which share a file share one copy."""
    named = manifest.vocabularies.items()
    return {file: read_vocabulary(version / file, about) for file, about in named}


def read_vocabulary(path: Path, about: Vocabulary) -> _native.IdMapping:
    try:
        arrays = safetensors.numpy.load_file(path)
        types = {name: array.dtype.type for name, array in arrays.items()}
        if types == {"keys": np.int64}:
            return mapping_of_keys(arrays["keys"], about)
        if types != _TYPES:
            raise ValueError("it holds other tensors")
        text, lengths, ids = (np.require(arrays[name], requirements=["C", "A"]) for name in _TYPES)
        if not lengths.size == ids.size == about.entries:
            raise ValueError(f"it doesn't have the {about.entries} entries that the manifest says")
        addresses = text.ctypes.data, text.size, lengths.ctypes.data, ids.ctypes.data
        return _native.IdMapping.vocabulary(*addresses, about.entries, about.whole_numbers)
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise ModelError(f"the vocabulary {path.name} can't be read: {error}") from error
