"""Checks an imported model against what the original computes."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from embserve.convert.cut import Cut
from embserve.errors import ModelError, RequestError
from embserve.model.manifest import Manifest
from embserve.model.model import Model

TOLERANCE = 2e-4


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Mapping[str, Any]
    outputs: Mapping[str, torch.Tensor]


def largest_error(model: Model, case: Case) -> float:
    """Absolute, or relative where the expected value exceeds 1."""
    try:
        found = model.infer(case.inputs)
    except RequestError as error:
        raise ModelError(f"{case.name} is refused: {error}") from error
    worst = 0.0
    for name, expected in case.outputs.items():
        if found[name].numel() != expected.numel():
            shapes = f"{list(found[name].shape)}, not {list(expected.shape)}"
            raise ModelError(f"in {case.name}, output {name!r} has shape {shapes}")
        wanted, given = expected.double().flatten(), found[name].double().flatten()
        errors = ((given - wanted).abs() / wanted.abs().clamp(min=1)).nan_to_num(torch.inf)
        worst = max([worst, *errors.topk(min(1, len(errors))).values.tolist()])
    return worst


def read_cases(path: Path, manifest: Manifest) -> list[Case]:
    try:
        stored = json.loads(path.read_bytes())["cases"]
        cases = [_read_case(index, case, manifest) for index, case in enumerate(stored)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not a file of cases: {error!r}") from error
    if not cases or not all(case.outputs for case in cases):
        raise ModelError(f"{path} needs at least one case, and outputs in each")
    return cases


def _read_case(index: int, case: Mapping[str, Any], manifest: Manifest) -> Case:
    inputs = dict(case.get("inputs", {}))
    if case.get("dense") is not None:
        inputs["dense"] = case["dense"]
    for feature, parts in case.get("sparse", {}).items():
        for part, values in parts.items():
            if values is not None:
                inputs[feature if part == "values" else f"{feature}.{part}"] = values
    known = [output.name for output in manifest.outputs]
    usual = {"logits": "logit", "probabilities": "probability"}
    outputs = {}
    for name, values in case["outputs"].items():
        own = name if name in known else known[0] if len(known) == 1 else usual.get(name)
        if own not in known:
            raise ModelError(f"the cases name an output {name!r}, but the model gives {known}")
        outputs[own] = torch.tensor(values, dtype=torch.float64)
    return Case(f"case {case.get('name', index)!r}", inputs, outputs)


def cases_from_example(exported: ExportedProgram, cut: Cut, manifest: Manifest) -> Iterator[Case]:
    """The example batch, then its first and last rows alone: batching must change no answer."""
    if exported.example_inputs is None:
        raise ModelError("the exported program has no example inputs to check the import with")
    args, kwargs = exported.example_inputs
    with torch.no_grad():
        results = pytree.tree_leaves(exported.module()(*args, **kwargs))
    outputs = {
        output.name: result.cpu() for output, result in zip(manifest.outputs, results, strict=True)
    }
    given = {
        ref: t.detach().cpu()
        for ref, t in zip(cut.inputs, pytree.tree_leaves((args, kwargs)), strict=True)
    }
    rows = len(results[0])

    for begin, end in (0, rows), (0, 1), (rows - 1, rows):
        inputs = {ref.name: tensor[begin:end] for ref, tensor in given.items()}
        for bag in cut.bags.values():
            for ref in bag.values, bag.offsets, bag.weights:
                inputs.pop(ref.name if ref else "", None)
        for bag in cut.bags.values():
            offsets = [*given[bag.offsets].tolist(), len(given[bag.values])][begin : end + 1]
            inputs[bag.name] = given[bag.values][offsets[0] : offsets[-1]]
            inputs[f"{bag.name}.lengths"] = torch.tensor(offsets).diff()
            if bag.weights:
                inputs[f"{bag.name}.weights"] = given[bag.weights][offsets[0] : offsets[-1]]
        name = "the example batch" if end - begin == rows else f"the example's row {begin} alone"
        yield Case(name, inputs, {output: result[begin:end] for output, result in outputs.items()})
