"""Synthetic requests for a model's warm-up, its metadata, its docs page and `embserve inspect`."""

from typing import Any

import torch

from embserve.model.manifest import TORCH_TYPES, Input, Manifest
from embserve.model.preprocessing import Buckets, Hash, Modulus, Vocabulary


def sample_request(
    manifest: Manifest, rows: int, length: int = 4, filler: int = 1, seed: int = 0
) -> dict[str, torch.Tensor]:
    """Returns a reproducible random request, in which bags and free sizes are `length` long.

    Inputs from which the model may compute ids are set to `filler`. The manifest doesn't say which
    values are valid for those inputs, so the model may refuse the request.
    """
    generator = torch.Generator().manual_seed(rows + seed)
    request = {}
    computes_ids = not {f.ids for f in manifest.features} <= {i.name for i in manifest.graph_inputs}
    for spec in manifest.inputs:
        if spec.optional:
            continue
        shape, dtype = sample_shape(spec, rows, length), TORCH_TYPES[spec.datatype]
        if count := manifest.id_count(spec.name):
            request[spec.name] = torch.randint(count, shape, generator=generator, dtype=dtype)
        elif dtype.is_floating_point and not computes_ids:
            request[spec.name] = torch.rand(shape, generator=generator, dtype=dtype)
        else:
            request[spec.name] = torch.full(shape, filler, dtype=dtype)
        if spec.weighted:
            request[f"{spec.name}.weights"] = torch.rand(shape, generator=generator)
    return request


def sample_shape(spec: Input, rows: int, length: int) -> tuple[int, ...]:
    if spec.shape is None:
        fewest, most = spec.ids_per_row or (length, length)
        return rows, min(max(length, fewest), most)
    sizes = [size if isinstance(size, int) else length for size in spec.shape]
    return rows, *(size + spec.longer_by for size in sizes[:1]), *sizes[1:]


def raw_examples(spec: Input, quoted: bool = True) -> list[str | int | float]:
    """Returns examples of the input's raw values, with real vocabulary entries only if `quoted`."""
    match spec.raw:
        case Vocabulary(whole_numbers=whole_numbers) if not quoted:
            return [0 if whole_numbers else spec.name.upper()]
        case Vocabulary(examples=examples, whole_numbers=whole_numbers):
            return [int(example) if whole_numbers else example for example in examples]
        case Hash():
            return [f"{spec.name}-{number}" for number in range(1, 4)]
        case Modulus(parse="hex"):
            return ["68fd1e64", "05db9164", "8cf07265"]
        case Modulus():
            return [17, 2**40 + 1, 2**62]
        case Buckets(boundaries=boundaries):
            return list(boundaries[:8])
    return []


def example_row(manifest: Manifest, quoted: bool = True) -> dict[str, Any]:
    """Returns one row of each input, as JSON values. Bags and free sizes have length 1."""
    raw = {spec.name: raw_examples(spec, quoted) for spec in manifest.inputs}
    request = sample_request(manifest, rows=1, length=1)
    return {name: _filled(rows[0].tolist(), raw.get(name, [])) for name, rows in request.items()}


def _filled(value: Any, examples: list[Any]) -> Any:
    if isinstance(value, list):
        return [_filled(item, examples) for item in value]
    if examples:
        return examples[0]
    return round(value, 2) if isinstance(value, float) else value
