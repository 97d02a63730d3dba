"""Made-up inputs that fit a model, for finding its shapes, warming it up and checking it."""

import torch

from embserve.compiler.interpreter import Interpreter, Values
from embserve.model.graph import ROWS, Ref
from embserve.model.manifest import TORCH_TYPES, Input, Manifest
from embserve.model.parts import Parts


def sample_request(
    manifest: Manifest, rows: int, length: int = 2, filler: int = 1, seed: int = 0
) -> dict[str, torch.Tensor]:
    """Seeded. Free sizes and bags are `length` long. What ids may be computed from is `filler`.

    Where a model computes its ids, nothing says which inputs are valid, so it may refuse this.
    """
    generator = torch.Generator().manual_seed(rows + seed)
    request = {}
    computes_ids = not {f.ids for f in manifest.features} <= {i.name for i in manifest.inputs}
    for spec in manifest.inputs:
        if spec.optional:
            continue
        shape, dtype = sample_shape(spec, rows, length), TORCH_TYPES[spec.datatype]
        limits = [manifest.table_of(f).rows for f in manifest.features if f.ids == spec.name]
        if limits:
            request[spec.name] = torch.randint(min(limits), shape, generator=generator, dtype=dtype)
        elif dtype.is_floating_point and not computes_ids:
            request[spec.name] = torch.rand(shape, generator=generator, dtype=dtype)
        else:
            request[spec.name] = torch.full(shape, filler, dtype=dtype)
        if spec.weighted:
            request[f"{spec.name}.weights"] = torch.rand(shape, generator=generator)
    return request


def sample_ids_stage(parts: Parts, rows: int, length: int) -> Values:
    """The inputs and all that the ids stage makes of them, with the right shapes and no meaning."""
    assert parts.graph
    stage = Interpreter.unfused(parts.graph.ids, parts.graph.constants, torch.device("cpu"))
    return stage.evaluate(sample_inputs(parts.manifest, rows, length), [])


def sample_dense_inputs(parts: Parts, rows: int, length: int) -> Values:
    """What the dense stage reads, with the right shapes and no meaning."""
    assert parts.graph
    known, values = (
        sample_ids_stage(parts, rows, length),
        sample_inputs(parts.manifest, rows, length),
    )
    ids = {name: known[ref] for name, ref in parts.graph.ids.outputs.items()}
    shapes = feature_shapes(parts.manifest, values, ids)
    return values | {ref: torch.ones(shape, dtype=torch.float32) for ref, shape in shapes.items()}


def sample_inputs(manifest: Manifest, rows: int, length: int) -> Values:
    values: Values = {ROWS: rows}
    for spec in manifest.inputs:
        ones = torch.ones(sample_shape(spec, rows, length), dtype=TORCH_TYPES[spec.datatype])
        values[Ref("input", spec.name)] = ones.flatten() if spec.kind == "bag" else ones
        values[Ref("weights", spec.name)] = torch.ones(ones.numel(), dtype=torch.float32)
    return values


def feature_shapes(
    manifest: Manifest, inputs: Values, computed: dict[str, torch.Tensor]
) -> dict[Ref, tuple[int, ...]]:
    """What the lookup gives for these inputs, and the ids computed from them."""
    ids = computed | {ref.name: tensor for ref, tensor in inputs.items() if ref.kind == "input"}
    shapes = {}
    for feature in manifest.features:
        leading = ids[feature.ids].shape if feature.pooling == "none" else (inputs[ROWS],)
        shapes[Ref("feature", feature.name)] = *leading, manifest.table_of(feature).dim
    return shapes


def sample_shape(spec: Input, rows: int, length: int) -> tuple[int, ...]:
    if spec.shape is None:
        return rows, length
    return rows, *(size if isinstance(size, int) else length for size in spec.shape)
