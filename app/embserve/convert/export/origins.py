"""Records how a cut model's tables and constants follow from its module's tensors."""

import zlib
from collections.abc import Mapping
from dataclasses import replace

import torch

from embserve.convert.converted import Converted
from embserve.convert.export.borrowing import FirstRun
from embserve.convert.export.lowering import memory_of
from embserve.convert.export.program import Lowered
from embserve.convert.export.provenance import Provenance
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
    first_run: FirstRun,
) -> Converted:
    """`paths` is the result of `paths_of`."""
    assert model.graph
    names = {name + ROWS: constant_behind(program, own) for name, own in model.weights.items()}
    names |= {name + CONSTANT: name for name in model.graph.stored_constants}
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

    pathless = [program.held[name] for name in set().union(*behind.values()) - paths.keys()]
    as_numbers = {paths[name] for name in program.read_as_numbers & paths.keys()}
    copied = _copied(first_run.provenance, inventory, pathless, as_numbers)
    sources = Sources(
        shapes={paths[n]: tuple(program.held[n].shape) for n in read if n in paths}
        | inventory.learnt_shapes,
        renorms={paths[name]: own for name, own in program.renorms.items() if name in paths},
        copied={path: None if _is_learnt(t) else checksum_of(t) for path, t in copied.items()},
        aliases=_aliases(inventory.tensors, {paths[name] for name in read if name in paths}),
        empty_buffers=tuple(sorted(inventory.empty_buffers)),
    )
    return replace(model, origins=Origins(sources, Graph(Stage([], {}), stage, fixed)))


def checksum_of(tensor: torch.Tensor) -> int:
    own, total = tensor.detach().cpu(), 0
    entries = None if own.layout == torch.strided else own.to_sparse_coo().coalesce()
    for part in [own] if entries is None else [entries.indices(), entries.values()]:
        total = zlib.crc32(part.flatten().contiguous().view(torch.uint8).numpy().data, total)
    return total


def _copied(
    provenance: Provenance, inventory: Inventory, pathless: list[torch.Tensor], as_numbers: set[str]
) -> dict[str, torch.Tensor]:
    """Finds the tensors whose values the graph holds in a form that no recipe can compute again."""
    path_of = {id(tensor): path for path, tensor in reversed(inventory.tensors.items())}
    sources = provenance.sources
    # Export shows exactly which parameters were read as numbers, but not which attributes were.
    numbers = [
        ids
        for ids in provenance.behind_numbers
        if all(own in path_of and not _is_learnt(sources[own]) for own in ids)
    ]
    sparse = [own for own, tensor in sources.items() if tensor.layout != torch.strided]
    return {path: inventory.tensors[path] for path in sorted(as_numbers)} | {
        path_of.get(own, "a parameter outside the module"): sources[own]
        for own in sorted(provenance.behind(pathless).union(sparse, *numbers))
        if own in path_of or _is_learnt(sources[own])
    }


def _aliases(tensors: Mapping[str, torch.Tensor], read: set[str]) -> dict[str, str]:
    first = {memory_of(tensors[path]): path for path in read & tensors.keys()}
    plain = {p: t for p, t in tensors.items() if t.layout == torch.strided and t.numel()}
    return {p: first[key] for p, t in plain.items() if first.get(key := memory_of(t), p) != p}


def _is_learnt(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
