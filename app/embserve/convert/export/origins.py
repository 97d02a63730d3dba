"""Records how a cut model's tables and constants follow from its module's tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from embserve.convert.converted import Converted
from embserve.convert.export.lowering import memory_of
from embserve.convert.export.program import Lowered
from embserve.convert.inventory import Inventory
from embserve.model.graph import Graph, Ref, Stage
from embserve.model.origins import CONSTANT, ROWS, Origins, Sources


def paths_of(program: Lowered, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Finds the program's weights among the tensors. The module must still be borrowed."""
    paths: dict[object, str] = {}
    # An attribute may be one more name for a parameter.
    for path in sorted(tensors, key=lambda path: not isinstance(tensors[path], torch.nn.Parameter)):
        if tensors[path].layout == torch.strided:
            paths.setdefault(memory_of(tensors[path]), path)
    return {name: paths[key] for name, t in program.held.items() if (key := memory_of(t)) in paths}


def constant_behind(program: Lowered, table: object) -> str:
    return next(name for name, own in program.constants.items() if own is table)


def with_origins(
    model: Converted,
    program: Lowered,
    inventory: Inventory,
    paths: Mapping[str, str],
    learnt: Iterable[torch.Tensor],
) -> Converted:
    """`paths` is the result of `paths_of`. `learnt` has what the model computed from parameters."""
    assert model.graph
    names = {name + ROWS: constant_behind(program, own) for name, own in model.weights.items()}
    names |= {name + CONSTANT: name for name in model.graph.constants}
    behind = {output: program.sources.get(name, {name}) for output, name in names.items()}
    outputs = {
        output: program.folded.outputs.get(name, Ref("constant", name))
        for output, name in names.items()
        if behind[output] & paths.keys()
    }
    stage = Stage(program.folded.nodes, outputs).pruned()
    read = [ref.name for ref in stage.reads("constant")]
    new_names = {name: paths.get(name, f"fixed:{name}") for name in read}

    def renamed(ref: Ref) -> Ref:
        return replace(ref, name=new_names[ref.name]) if ref.kind == "constant" else ref

    stage = stage.with_refs(renamed)
    fixed = {new_names[name]: program.constants[name] for name in read if name not in paths}

    parameters = [t for t in inventory.tensors.values() if isinstance(t, torch.nn.Parameter)]
    learnt_memory = set(map(_storage_of, [*learnt, *parameters]))
    pathless = set().union(*behind.values()) - paths.keys()
    lost = {name for name in pathless if _storage_of(program.held[name]) in learnt_memory}
    sources = Sources(
        shapes={paths[n]: tuple(program.held[n].shape) for n in read if n in paths}
        | inventory.learnt_shapes,
        renorms={paths[name]: own for name, own in program.renorms.items() if name in paths},
        unreachable=tuple(sorted(lost | program.read_as_numbers & paths.keys())),
    )
    return replace(model, origins=Origins(sources, Graph(Stage([], {}), stage, fixed)))


def _storage_of(tensor: torch.Tensor) -> int:
    is_plain = tensor.layout == torch.strided and tensor.numel()
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)
