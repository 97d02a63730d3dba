"""Writes and checks `cases.json`: sample requests, and a version's answers to them at import."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from embserve.errors import ModelError, RequestError, describe_invalid
from embserve.model.sample_requests import sample_request
from embserve.runtime.drift import Answer, Request
from embserve.runtime.engine import Engine
from embserve.runtime.in_process import Model
from embserve.runtime.tolerance import require_close
from embserve.storage import version_folder

_MOST_CASES = 16
_MOST_NUMBERS_IN_A_CASE = 50_000


class _Case(BaseModel):
    inputs: dict[str, Any]
    raw: bool
    outputs: dict[str, Any]


class _Record(BaseModel):
    cases: list[_Case]
    crc32: dict[str, int] = {}  # Format 1 keeps its checksums here, and not in the manifest.


def record_cases(
    version: Path, stored: Engine, requests: Iterable[tuple[Mapping[str, Any], bool]]
) -> None:
    """Records the answers of `stored`, which was loaded from the finished folder `version`.

    Each request is paired with a flag that says whether its values are raw. One synthetic request
    is added. Requests that are large, or that the model refuses, are left out.
    """
    candidates = [(sample_request(stored.manifest, rows=4), False), *requests]
    cases = [case for request in candidates[:_MOST_CASES] if (case := _answered(stored, *request))]
    version_folder.write_json(
        version / version_folder.CASES, {"cases": [case.model_dump() for case in cases]}
    )
    version_folder.write_manifest(version, stored.manifest)


def check_cases(version: Path, engine: Engine) -> list[Request]:
    """Returns the cases' requests, or raises ModelError if an answer has changed. Call it before
    any row update is applied."""
    cases = read_record(version).cases
    requests: list[Request] = [partial(_ask, case.inputs, case.raw) for case in cases]
    for index, (case, request) in enumerate(zip(cases, requests, strict=True)):
        about = f"in case {index} of {version_folder.CASES}"
        try:
            found = request(engine)
        except RequestError as error:
            # Any caller can read this message, so omit a refusal's text, which may quote users.
            why = error if error.is_servers_fault else f"the request is refused ({error.kind})"
            raise ModelError(f"{about}, {why}") from error
        expected = {n: torch.tensor(v, dtype=torch.float64) for n, v in case.outputs.items()}
        require_close(expected, found, about, engine.dense_dtype)
    return requests


def _ask(inputs: Mapping[str, Any], raw: bool, engine: Engine) -> Answer:
    return Model(engine, raw=raw).infer(inputs)


def _answered(stored: Engine, request: Mapping[str, Any], raw: bool) -> _Case | None:
    # Convert the inputs to lists first, so that they run exactly as they will at load.
    inputs = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in request.items()}
    try:
        found = _ask(inputs, raw, stored)
    except RequestError:
        return None
    # JSON has no infinity, so a masked score is stored as its type's lowest number.
    outputs = {name: output.nan_to_num().tolist() for name, output in found.items()}
    if _count([*inputs.values(), *outputs.values()]) > _MOST_NUMBERS_IN_A_CASE:
        return None
    return _Case(inputs=inputs, raw=raw, outputs=outputs)


def _count(value: Any) -> int:
    return sum(map(_count, value)) if isinstance(value, list | tuple) else 1


def read_record(version: Path) -> _Record:
    if not (version / version_folder.CASES).exists():
        return _Record(cases=[])
    try:
        return _Record.model_validate(version_folder.read_json(version / version_folder.CASES))
    except ValidationError as error:
        problems = describe_invalid(error.errors())
        raise ModelError(f"{version_folder.CASES} is invalid: {problems}") from error
