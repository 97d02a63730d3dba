"""Reads a `torch.save` file with torch's weights-only unpickler, which runs no code from it."""

import argparse
import io
import pickle
import pickletools
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import _weights_only_unpickler

from embserve import torch_errors
from embserve.convert.checkpoints.mapped import damaged, first_bytes
from embserve.errors import ModelError, first_line


class PackedCodes(torch.Tensor):
    """Stands in for TorchRec's 4-bit and 2-bit tensor classes. It supports no operations."""

    elem: torch.Tensor  # The packed bytes.
    N: int  # The number of codes in each byte.

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented


# Torch's allowlist keeps one name for each class, so each TorchRec class needs its own stand-in.
class _UInt4(PackedCodes): ...


class _UInt2(PackedCodes): ...


class Skipped:
    """Stands in for a value that jobs save beside their weights, and discards its contents."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


_SKIPPED = [
    *(
        f"numpy.{core}.{name}"
        for core in ("core", "_core")  # NumPy 2 renamed the module.
        for name in ("multiarray.scalar", "multiarray._reconstruct", "numeric._frombuffer")
    ),
    *("numpy.dtype", "numpy.ndarray", "builtins.bytes", "builtins.frozenset"),
    *("builtins.range", "torch.torch_version.TorchVersion"),
    *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
    *(f"pathlib{home}.{kind}Path" for home in ("", "._local") for kind in ("Posix", "Windows")),
]
_ALLOWED: list[Any] = [
    (_UInt4, "torchrec.tensor_types.UInt4Tensor"),
    (_UInt2, "torchrec.tensor_types.UInt2Tensor"),
    argparse.Namespace,
    *((type("Skipped", (Skipped,), {}), name) for name in _SKIPPED),
]
# This magic number starts a file in torch's legacy format, which is not a zip archive.
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
# Frames and the protocol's number are dropped. Sets hold no weights, so they become sequences.
_REPLACEMENTS = {
    "PROTO": b"",
    "FRAME": b"",
    "EMPTY_SET": pickle.EMPTY_LIST,
    "ADDITEMS": pickle.APPENDS,
    "FROZENSET": pickle.TUPLE,
}


def read_pickled(path: Path) -> Any:
    start = first_bytes(path)
    zipped = start.startswith(b"PK")
    if zipped:
        _check_archive(path)
    elif not start.startswith(pickle.PROTO):
        raise ModelError(f"{path} is neither a torch checkpoint nor a safetensors file")
    elif _LEGACY_MAGIC not in start:
        raise ModelError(f"{path} is a plain pickle: save the state dict with `torch.save`")
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            return _load(path, zipped)
    except Exception as error:
        raise _explained(path, error, zipped) from error


def _check_archive(path: Path) -> None:
    """Checks the archive's kind and its pickle's checksum, to tell damage from refused contents."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2]: name for name in archive.namelist()}
            if "data.pkl" not in names:
                raise ModelError(f"{path} is a zip archive, but not one that `torch.save` wrote")
            if "constants.pkl" in names:
                raise ModelError(
                    f"{path} is a TorchScript program: save `torch.jit.load(path).state_dict()`, "
                    "or export the model with torch.export"
                )
            if archive.getinfo(names["data.pkl"]).CRC:  # Torch can be told to write no checksums.
                archive.read(names["data.pkl"])
    except zipfile.BadZipFile as error:
        raise damaged(path, error) from error


def _load(path: Path, mmap: bool) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            return torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError as error:
        if not torch_errors.is_unknown_pickle_instruction(error):
            raise
    # Torch accepts a `pickle_module` only without `weights_only`. `_Unpickler` is just as strict.
    module = SimpleNamespace(
        __name__=__name__,
        Unpickler=_Unpickler,
        load=lambda file, **options: _Unpickler(file, **options).load(),  # type: ignore[no-untyped-call]
    )
    return torch.load(path, "cpu", module, weights_only=False, mmap=mmap)


class _Unpickler(_weights_only_unpickler.Unpickler):
    """Extends torch's unpickler, which knows only protocol 2, to protocols 3 to 5."""

    def __init__(self, file: IO[bytes], **options: Any) -> None:
        super().__init__(io.BytesIO(_in_protocol_2(file)), **options)


def _in_protocol_2(file: IO[bytes]) -> bytes:
    """Rewrites the file's next pickle one instruction at a time, without running any of them."""
    # Strings stay as text until the end, because two of them may turn out to name a global.
    parts: list[bytes | str] = []
    strings: dict[int, str] = {}
    memos = 0
    start = file.tell()
    instructions = list(pickletools.genops(file))
    ends = [at for _, _, at in instructions[1:]] + [file.tell()]
    file.seek(start)
    for (code, value, _), end in zip(instructions, ends, strict=True):
        original = file.read((end or 0) - file.tell())
        if code.name == "MEMOIZE":
            if isinstance(parts[-1], str):
                strings[memos] = parts[-1]
            else:
                parts.append(pickle.LONG_BINPUT + memos.to_bytes(4, "little"))
            memos += 1
        elif code.name.endswith("BINGET") and value in strings:
            parts.append(strings[value])
        elif code.name == "STACK_GLOBAL":
            parts[-2:] = [pickle.GLOBAL + f"{parts[-2]!s}\n{parts[-1]!s}\n".encode()]
        elif "UNICODE" in code.name:
            parts.append(str(value))
        elif "BYTE" in code.name:
            parts.append(_literal(value))
        elif replacement := _REPLACEMENTS.get(code.name, original):
            parts.append(replacement)
    return b"".join(_literal(part) if isinstance(part, str) else part for part in parts)


def _literal(value: Any) -> bytes:
    """Returns the instructions that push `value`, without a header, memo entries or a stop."""
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def _explained(path: Path, error: Exception, zipped: bool) -> ModelError:
    if torch_errors.is_too_large_to_map(error):
        return ModelError(
            f"{path} is larger than torch can map on this machine: "
            "save it as safetensors, or as a distributed checkpoint"
        )
    cure = "save `model.state_dict()` alone, with `torch.save`'s default options"
    if named := torch_errors.refused_global(error):
        return ModelError(f"{path} holds {named}, and reading that could run code: {cure}")
    if isinstance(error, pickle.UnpicklingError):
        return ModelError(f"{path} holds pickled data that torch's safe reader can't read: {cure}")
    if zipped:
        return ModelError(f"{path} can't be read by torch.load: {first_line(error)}")
    return damaged(path, error)
