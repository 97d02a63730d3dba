"""Reads what a training job saved. Only `read_exported` can run a file's code."""

import argparse
import errno
import json
import logging
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embserve.convert.distributed import METADATA, read_distributed
from embserve.convert.files import damaged, first_bytes, map_file, tensor_at
from embserve.convert.matrices import Sharded, Stored
from embserve.errors import ModelError, first_line

StateDict = dict[str, Stored]

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "module")
_TRAINING_STATE = re.compile(r"(^|_)(opt|optim\w*|scheduler\w*|scaler|rng)(_|$)")
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class PackedCodes(torch.Tensor):
    """Stands in for TorchRec's wrappers of 4-bit and 2-bit rows, which are only unpickled."""

    elem: torch.Tensor  # The bytes.
    N: int  # The codes in each.

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


# Torch keeps one name for each class.
class _UInt4(PackedCodes): ...


class _UInt2(PackedCodes): ...


# Beyond tensors: quantized rows, and the flags and metrics that jobs save beside their weights.
_ALLOWED: list[Any] = [
    (_UInt4, "torchrec.tensor_types.UInt4Tensor"),
    (_UInt2, "torchrec.tensor_types.UInt2Tensor"),
    argparse.Namespace,
    np.float64().__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


def is_exported(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("archive_format") for name in archive.namelist())
    except zipfile.BadZipFile as error:
        raise damaged(path, error) from error


def read_exported(path: Path) -> torch.export.ExportedProgram:
    """Runs pickled code, so the file must be trusted."""
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """Torch logs why it failed, with a traceback, and then raises something vaguer."""
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    logging.getLogger("torch.export").addFilter(keep_cause)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = first_line([*causes, error][0])
        raise ModelError(f"{path} can't be read by torch.export: {cause}") from error
    finally:
        logging.getLogger("torch.export").removeFilter(keep_cause)


def read_state_dict(path: Path) -> StateDict:
    """The model's tensors, mapped from a file, an index of files, or a folder of either kind."""
    state = _model_in(_read(_entry_of(path) if path.is_dir() else path))
    if not state:
        raise ModelError(f"{path} holds no state dict: save `model.state_dict()`")
    # `torch.compile` leaves its mark on keys at any depth.
    return {re.sub(r"(^|(?<=\.))_orig_mod\.", "", key): tensor for key, tensor in state.items()}


def _entry_of(folder: Path) -> Path:
    for pattern in METADATA, "*.safetensors.index.json", "*.index.json", "*.safetensors":
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    raise ModelError(
        f"{folder} holds no {METADATA} of a distributed checkpoint, no index, and no lone "
        ".safetensors file: name the file to import"
    )


def _read(path: Path) -> Any:
    if path.name == METADATA:
        return read_distributed(path.parent)
    return _read_index(path) if path.suffix == ".json" else _read_file(path)


def _read_index(path: Path) -> StateDict:
    first_bytes(path)
    try:
        homes = {
            key: path.parent / file
            for key, file in json.loads(path.read_bytes())["weight_map"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not an index, with a `weight_map` of keys to files") from error
    files = {file: _read_file(file) for file in dict.fromkeys(homes.values())}
    for key, file in homes.items():
        if key not in files[file]:
            raise ModelError(f"{path.name} says that {key!r} is in {file}, but it isn't")
    return {key: files[file][key] for key, file in homes.items()}


def _read_file(path: Path) -> Any:
    start = first_bytes(path)
    if start[8:9] == b"{":
        return _read_safetensors(path)
    if not start.startswith((b"PK", b"\x80")):
        raise ModelError(f"{path} is neither a torch checkpoint nor a safetensors file")
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return torch.load(path, "cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except pickle.UnpicklingError as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise ModelError(
            f"{path} holds {named[1] if named else 'more than tensors'}, and reading that could "
            "run code: save `model.state_dict()` alone, or a distributed checkpoint"
        ) from error
    except Exception as error:
        if os.strerror(errno.ENOMEM) in str(error):
            raise ModelError(
                f"{path} is larger than torch can map on this machine: "
                "save it as safetensors, or as a distributed checkpoint"
            ) from error
        raise damaged(path, error) from error


def _read_safetensors(path: Path) -> StateDict:
    """The library's own mapping is refused where the file is larger than RAM."""
    with path.open("rb") as file:
        mapping = map_file(file)
    data = 8 + int.from_bytes(mapping[:8], "little")
    try:
        if data > len(mapping):
            raise ValueError("it ends within its header")
        state: StateDict = {}
        for key, entry in json.loads(mapping[8:data]).items():
            if key != "__metadata__" and entry["dtype"] in _SAFETENSORS_TYPES:
                begin, end = entry["data_offsets"]
                dtype = _SAFETENSORS_TYPES[entry["dtype"]]
                state[key] = tensor = tensor_at(mapping, data + begin, dtype, entry["shape"])
                if tensor.nbytes != end - begin:
                    raise ValueError(f"the size of {key!r} doesn't fit its shape")
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise damaged(path, error) from error
    return state


def _model_in(saved: Any) -> StateDict:
    """Finds the weights among whatever was saved with them."""
    entries = (
        {str(key): value for key, value in saved.items()} if isinstance(saved, Mapping) else {}
    )
    branches = {
        key: state
        for key, value in entries.items()
        if not _TRAINING_STATE.search(key) and (state := _model_in(value))
    }
    if nested := next((key for key in _NESTING_KEYS if key in branches), None):
        return branches[nested]
    own = {
        key: value for key, value in entries.items() if isinstance(value, torch.Tensor | Sharded)
    }
    if not own and len(branches) == 1:
        return next(iter(branches.values()))
    return own | {f"{name}.{k}": t for name, state in branches.items() for k, t in state.items()}
