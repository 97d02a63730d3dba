"""Converts a live TorchRec model, with the cases that check it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from embserve.convert import managed
from embserve.convert.checkpoints.matrices import Matrix, own_row_type
from embserve.convert.converted import Converted
from embserve.convert.crew import Crew
from embserve.convert.expected_outputs import Case
from embserve.convert.export.cut import Cut
from embserve.convert.export.entry import Entry
from embserve.convert.export.live import cut_live
from embserve.convert.export.origins import constant_behind, paths_of, with_origins
from embserve.convert.inventory import Inventory
from embserve.convert.torchrec.bag_inputs import with_bag_inputs, with_table_names
from embserve.convert.torchrec.example import Example
from embserve.convert.torchrec.flat_values import FlatValues
from embserve.convert.torchrec.reference import JaggedOriginal
from embserve.convert.torchrec.shells import Shells
from embserve.convert.torchrec.surrogate import Surrogate
from embserve.errors import ModelError


def convert_jagged(
    entry: Entry, inventory: Inventory, crew: Crew
) -> tuple[Cut, Converted, list[Case]]:
    """Runs on the leader, while the module is borrowed."""
    example, flat = Example(entry), FlatValues()
    shells = Shells(inventory, next(iter(example.bags.values())).device(), flat.manage)
    with shells.in_place(entry.saved_module) as root:
        surrogate = Surrogate(entry, _function_of(entry, root), example, flat)
        cut, free = _cut(root, surrogate)
        if surrogate.plan():  # Only export shows that a length comes from another input's shape.
            cut, free = _cut(root, surrogate)
    model = with_bag_inputs(cut.converted(free), example, surrogate.forms)

    paths = paths_of(cut.program, inventory.tensors | shells.tables)
    tables = {n: paths.get(constant_behind(cut.program, t), "") for n, t in model.weights.items()}
    names = {n: inventory.table_names[p] for n, p in tables.items() if p in inventory.table_names}
    model = with_table_names(model, names)
    tables = dict(zip(model.weights, tables.values(), strict=True))
    model = with_origins(model, cut.program, inventory, paths, entry.first_run.learnt)
    _refuse_reading(shells.tables, model, cut, paths)
    model = _with_matrices(
        model, {n: crew.matrix(p) for n, p in tables.items() if p in shells.tables}
    )

    read = {given.name for given in model.manifest.inputs if not given.optional}
    maps = {key: path for key, path in flat.needs.maps.items() if key in read}
    model = _with_maps(model, maps, crew)
    keys = {key: crew.maps[path] for key, path in flat.needs.maps.items()}
    original = JaggedOriginal(cut, crew.run, model.masked_outputs, example, flat.needs, keys)
    return cut, model, original.cases(model.manifest)


def _function_of(entry: Entry, root: torch.nn.Module) -> Any:
    return None if root is entry.saved_module else root


def _cut(root: torch.nn.Module, surrogate: Surrogate) -> tuple[Cut, set[str]]:
    return cut_live(Entry(root, surrogate, (surrogate.inputs(),)), ())


def _refuse_reading(stand_ins: Any, model: Converted, cut: Cut, paths: dict[str, str]) -> None:
    assert model.graph
    computed = [name for sources in cut.program.sources.values() for name in sources]
    for path in map(paths.get, [*model.graph.constants, *computed]):
        if path in stand_ins:
            raise ModelError(
                f"the model reads {path!r} outside its collection's `forward`, but only the "
                "collection's kernels hold that table: look the rows up, or leave it a plain table"
            )


def _with_matrices(model: Converted, matrices: dict[str, Matrix]) -> Converted:
    tables = tuple(
        replace(table, dtype=own_row_type(matrices[table.name]))
        if table.name in matrices
        else table
        for table in model.manifest.tables
    )
    manifest = replace(model.manifest, tables=tables)
    return replace(model, manifest=manifest, weights=model.weights | matrices)


def _with_maps(model: Converted, maps: dict[str, str], crew: Crew) -> Converted:
    """`maps` has the path of each key's managed-collision module."""
    for key, path in maps.items():
        if len(tables := {feature.table for feature in model.manifest.features_of(key)}) > 1:
            raise ModelError(
                f"{key!r} is mapped by {path!r}, but it indexes the tables {_listed(sorted(tables))}: "
                "give each table its own key"
            )
    files = {path: managed.file_of(i) for i, path in enumerate(dict.fromkeys(maps.values()))}
    by_file = {file: crew.maps[path] for path, file in files.items()}
    model = managed.with_maps(model, by_file, {key: files[path] for key, path in maps.items()})
    assert model.origins
    sources = replace(model.origins.sources, maps={file: path for path, file in files.items()})
    return replace(model, origins=replace(model.origins, sources=sources))


def _listed(names: Sequence[str]) -> str:
    return " and ".join(map(repr, names))
