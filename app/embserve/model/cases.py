"""`cases.json`: what a version answered at its import, and checksums of its weights."""

import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from embserve.errors import ModelError, RequestError, describe_invalid
from embserve.model import folder
from embserve.model.engine import Engine, require_close
from embserve.model.model import Model
from embserve.model.samples import sample_request

_MOST_CASES = 16
_MOST_NUMBERS_IN_A_CASE = 50_000
_CHUNK_BYTES = 1 << 20


class _Case(BaseModel):
    inputs: dict[str, Any]
    raw: bool
    outputs: dict[str, Any]


class _Record(BaseModel):
    cases: list[_Case]
    crc32: dict[str, int]


def record_cases(
    version: Path, stored: Engine, requests: Iterable[tuple[Mapping[str, Any], bool]]
) -> None:
    """Writes what `stored`, loaded from the finished folder `version`, answers to `requests`.

    Each says whether its values are raw. A made-up one is added.
    Those that are refused, or large, are left out.
    """
    candidates = [(sample_request(stored.manifest, rows=4), False), *requests]
    cases = [case for request in candidates[:_MOST_CASES] if (case := _answered(stored, *request))]
    sums = {path.name: _checksum(path) for path in sorted(version.glob("*.safetensors"))}
    folder.write_json(version / folder.CASES, _Record(cases=cases, crc32=sums).model_dump())


def check_cases(version: Path, engine: Engine) -> None:
    """Before any update is applied."""
    for index, case in enumerate(_read(version).cases):
        about = f"in case {index} of {folder.CASES}"
        try:
            found = Model(engine, raw=case.raw).infer(case.inputs)
        except RequestError as error:
            raise ModelError(f"{about}, the request is refused: {error}") from error
        expected = {n: torch.tensor(v, dtype=torch.float64) for n, v in case.outputs.items()}
        require_close(expected, found, about, engine.dense_dtype)


def check_weights(version: Path) -> None:
    """Cases read only a few rows. This reads them all."""
    sums = _read(version).crc32
    for path in version.glob("*.safetensors"):
        if path.name in sums and _checksum(path) != sums[path.name]:
            raise ModelError(
                f"{path.name} is corrupt or half copied: its checksum has changed since import"
            )


def _answered(stored: Engine, request: Mapping[str, Any], raw: bool) -> _Case | None:
    # As they will be read back, so that what passes here passes there.
    inputs = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in request.items()}
    try:
        found = Model(stored, raw=raw).infer(inputs)
    except RequestError:
        return None
    outputs = {name: output.tolist() for name, output in found.items()}
    size = _count([*inputs.values(), *outputs.values()])
    return (
        _Case(inputs=inputs, raw=raw, outputs=outputs) if size <= _MOST_NUMBERS_IN_A_CASE else None
    )


def _count(value: Any) -> int:
    return sum(map(_count, value)) if isinstance(value, list | tuple) else 1


def _read(version: Path) -> _Record:
    if not (version / folder.CASES).exists():
        return _Record(cases=[], crc32={})
    try:
        return _Record.model_validate(folder.read_json(version / folder.CASES))
    except ValidationError as error:
        problems = describe_invalid(error.errors())
        raise ModelError(f"{folder.CASES} is invalid: {problems}") from error


def _checksum(path: Path) -> int:
    total, chunk = 0, memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(chunk):
            total = zlib.crc32(chunk[:count], total)
    return total
