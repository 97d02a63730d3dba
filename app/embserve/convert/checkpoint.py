"""Reads what a training job saved. Tensors are mapped, so a table is never in memory whole."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from embserve.errors import ModelError, first_line

StateDict = dict[str, torch.Tensor]

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "module")


def is_exported(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("archive_format") for name in archive.namelist())


def read_exported(path: Path) -> torch.export.ExportedProgram:
    """Runs pickled code, so the file must be trusted."""
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        raise ModelError(f"{path} can't be read by torch.export: {first_line(error)}") from error


def read_state_dict(path: Path) -> StateDict:
    if path.is_dir():
        raise ModelError(f"{path} is a folder: name a .pt, .pt2 or .safetensors file")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer: fetch the file with `git lfs pull`")
    found = _read_safetensors(path) if start[8:9] == b"{" else _read_torch(path, start)
    # `torch.compile` leaves its mark on keys at any depth.
    return {re.sub(r"(^|(?<=\.))_orig_mod\.", "", key): tensor for key, tensor in found.items()}


def _read_safetensors(path: Path) -> StateDict:
    try:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ModelError(f"{path} is cut off or damaged: {first_line(error)}") from error


def _read_torch(path: Path, start: bytes) -> StateDict:
    is_zip = start.startswith(b"PK")
    if not is_zip and not start.startswith(b"\x80"):
        raise ModelError(f"{path} is neither a torch checkpoint nor a safetensors file")
    try:
        saved: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError as error:
        raise ModelError(
            f"{path} holds more than tensors, and reading it could run code: "
            "save `model.state_dict()` instead"
        ) from error
    except Exception as error:
        raise ModelError(f"{path} is cut off or damaged: {first_line(error)}") from error
    while isinstance(saved, Mapping) and (
        nested := next((key for key in _NESTING_KEYS if isinstance(saved.get(key), Mapping)), None)
    ):
        saved = saved[nested]
    entries = saved.items() if isinstance(saved, Mapping) else ()
    tensors = {
        str(key): value.detach() for key, value in entries if isinstance(value, torch.Tensor)
    }
    if not tensors:
        raise ModelError(f"{path} holds no state dict: save `model.state_dict()`")
    return tensors
