"""Detects a checkpoint's format and reads it. Only `read_exported` can run code from a file."""

import json
import logging
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from embserve.convert.checkpoints.distributed import METADATA, read_distributed
from embserve.convert.checkpoints.key_names import kind_of
from embserve.convert.checkpoints.mapped import damaged, first_bytes
from embserve.convert.checkpoints.matrices import Sharded, Stored
from embserve.convert.checkpoints.pickled import Skipped, read_pickled
from embserve.convert.checkpoints.safetensors_file import (
    RANK_FILES,
    is_safetensors,
    read_safetensors,
)
from embserve.errors import ModelError, first_line

StateDict = dict[str, Stored]

_NESTING_KEYS = ("state_dict", "model_state_dict", "model", "module")
_TRAINING_STATE = re.compile(r"(^|_)(opt|optim\w*|scheduler\w*|scaler|rng)(_|$)")
# Up to torch 2.7, a .pt2 archive holds this file. Later ones hold `archive_format`.
_OLDER_PROGRAM = "serialized_exported_program.json"


def is_exported(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return any(n.endswith(("archive_format", _OLDER_PROGRAM)) for n in archive.namelist())
    except zipfile.BadZipFile as error:
        raise damaged(path, error) from error


def read_exported(path: Path) -> torch.export.ExportedProgram:
    """Loads a .pt2 file. Loading runs pickled code, so the file must be trusted."""
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        """Captures the cause that torch logs, because the error that torch raises is vaguer."""
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    logging.getLogger("torch.export").addFilter(keep_cause)
    try:
        with path.open("rb") as file:
            return torch.export.load(file)
    except Exception as error:
        with zipfile.ZipFile(path) as archive:
            if _OLDER_PROGRAM in archive.namelist():
                raise ModelError(
                    f"{path} was saved by torch 2.7 or earlier, and torch {torch.__version__} "
                    f"can't read it ({first_line(error)}): export the model again with this torch"
                ) from error
        cause = first_line([*causes, error][0])
        raise ModelError(f"{path} can't be read by torch.export: {cause}") from error
    finally:
        logging.getLogger("torch.export").removeFilter(keep_cause)


def read_state_dict(path: Path) -> StateDict:
    """Memory-maps the model's tensors from a file, an index of files, or a checkpoint folder."""
    state = _model_in(_read(_entry_of(path) if path.is_dir() else path))
    if not state:
        raise ModelError(f"{path} holds no state dict: save `model.state_dict()`")
    # `torch.compile` inserts `_orig_mod.` into keys, at any depth.
    return {re.sub(r"(^|(?<=\.))_orig_mod\.", "", key): tensor for key, tensor in state.items()}


def _entry_of(folder: Path) -> Path:
    for pattern in METADATA, "*.safetensors.index.json", "*.index.json", "*.safetensors":
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
    if ranks := sorted(folder.glob(RANK_FILES)):
        return ranks[0]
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
    # An index may omit some of its files' keys, such as the other names of a tied tensor.
    unlisted = {k: tensor for own in files.values() for k, tensor in own.items() if k not in homes}
    return {key: files[file][key] for key, file in homes.items()} | unlisted


def _read_file(path: Path) -> Any:
    if is_safetensors(first_bytes(path)) or path.suffix == ".safetensors":
        return read_safetensors(path)
    return read_pickled(path)


def _model_in(saved: Any) -> StateDict:
    """Finds the model's weights among whatever else was saved, such as optimizer state.

    A tensor beside a nested state dict is kept only if it could change a lookup, as an id map does.
    """
    if not isinstance(saved, Mapping):
        return {}
    entries = {str(key): value for key, value in saved.items()}
    branches = {
        key: state
        for key, value in entries.items()
        if not _TRAINING_STATE.search(key) and (state := _model_in(value))
    }
    own = {
        key: torch.empty(1, device="meta") if isinstance(value, Skipped) else value
        for key, value in entries.items()
        if isinstance(value, torch.Tensor | Sharded)
        or (isinstance(value, Skipped) and kind_of(key))
    }
    if nested := next((key for key in _NESTING_KEYS if key in branches), None):
        model = branches.pop(nested)
        beside = own | _flattened({k: v for k, v in branches.items() if v.keys() != model.keys()})
        return model | {k: t for k, t in beside.items() if kind_of(k) and k not in model}
    if not own and len(branches) == 1:
        return next(iter(branches.values()))
    if any("." in k for state in branches.values() for k in state) and "." not in "".join(own):
        # The branches are the state dicts, so a scalar or vector beside them is training state.
        own = {k: t for k, t in own.items() if len(t.shape) == 2 or kind_of(k)}
    return own | _flattened(branches)


def _flattened(branches: Mapping[str, StateDict]) -> StateDict:
    return {f"{name}.{key}": t for name, state in branches.items() for key, t in state.items()}
