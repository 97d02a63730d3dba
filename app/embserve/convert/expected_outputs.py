"""Defines the cases (inputs and expected outputs) that check an import, and reads `--check`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embserve.errors import ModelError, suggest
from embserve.model.manifest import Manifest

TOLERANCE = 2e-4
_USUAL_NAMES = {"logits": "logit", "probabilities": "probability"}


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Mapping[str, Any]
    outputs: Mapping[str, torch.Tensor]
    advice: str  # What the error message tells the user if the outputs differ.
    tolerance: float = TOLERANCE
    least_scale: float = 0.0  # A lower bound on the scale that errors are measured against.
    made_up: bool = False  # The import generated the inputs, so the model may rightly refuse them.
    raw: bool = False  # The inputs are raw values, which the server has yet to map or scale.
    # Marks, for each output in order, the elements that rest on a near-tie. It is slow.
    unsettled: Callable[[], Sequence[torch.Tensor]] = list


def read_cases(path: Path, manifest: Manifest) -> list[Case]:
    try:
        stored = json.loads(path.read_bytes())["cases"]
        cases = [_read_case(index, case, manifest) for index, case in enumerate(stored)]
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ModelError(f"{path} is not a file of cases: {error!r}") from error
    if not cases or not all(case.outputs for case in cases):
        raise ModelError(f"{path} needs at least one case, and outputs in each")
    return cases


def _read_case(index: int, case: Mapping[str, Any], manifest: Manifest) -> Case:
    given = case.get("inputs", {})
    inputs = dict(map(_from_tensor, given) if isinstance(given, list) else given)
    inputs |= _from_instances(case.get("instances", []), case.get("context", {}), manifest)
    if case.get("dense") is not None:
        inputs["dense"] = case["dense"]
    for feature, parts in case.get("sparse", {}).items():
        for part, values in parts.items():
            if values is not None:
                inputs[feature if part == "values" else f"{feature}.{part}"] = values
    known = [output.name for output in manifest.outputs]
    outputs = {}
    for name, values in case["outputs"].items():
        own = name if name in known else known[0] if len(known) == 1 else _USUAL_NAMES.get(name)
        if own not in known:
            raise ModelError(f"the cases name an output {name!r}; {suggest(name, known)}")
        outputs[own] = torch.tensor(values, dtype=torch.float64)
    advice = "check the features' order and pooling"
    return Case(f"case {case.get('name', index)!r}", inputs, outputs, advice)


def _from_tensor(tensor: Mapping[str, Any]) -> tuple[str, Any]:
    """Reads an input in the infer route's tensor format, whose data may be a flat list."""
    return tensor["name"], np.array(tensor["data"], object).reshape(tensor["shape"]).tolist()


def _from_instances(
    instances: list[Any], context: Mapping[str, Any], manifest: Manifest
) -> dict[str, list[Any]]:
    """Turns the rows that `:predict` takes into a list for each input."""
    rows = [row if isinstance(row, dict) else {manifest.inputs[0].name: row} for row in instances]
    defaults = {spec.name: spec.default for spec in manifest.inputs}
    columns = {name: [value] for name, value in context.items() if value is not None}
    for name in {name for row in rows for name, value in row.items() if value is not None}:
        columns[name] = [defaults.get(name) if row.get(name) is None else row[name] for row in rows]
    return columns
