"""Converts a live TorchRec model, with the cases that check it."""

from collections.abc import Collection
from dataclasses import replace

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
from embserve.convert.torchrec.bag_operations import BagOperations
from embserve.convert.torchrec.example import Example
from embserve.convert.torchrec.reference import JaggedOriginal
from embserve.convert.torchrec.shells import Shells
from embserve.convert.torchrec.surrogate import Surrogate
from embserve.errors import ModelError


def convert_jagged(
    entry: Entry, inventory: Inventory, crew: Crew
) -> tuple[Cut, Converted, list[Case]]:
    """Runs on the leader, while the module is borrowed."""
    example, bags = Example(entry), BagOperations()
    shells = Shells(inventory, next(iter(example.bags.values())).device(), bags.mapped)
    with shells.in_place(entry.saved_module) as root:
        surrogate = Surrogate(entry, None if root is entry.saved_module else root, example, bags)
        cut, free = _cut(root, surrogate)
        if surrogate.plan():  # Only export shows that a length comes from another input's shape.
            cut, free = _cut(root, surrogate)
    model = with_bag_inputs(cut.converted(free), example, surrogate.forms)

    paths = paths_of(cut.program, inventory.tensors | shells.tables)
    _refuse_reading(shells.tables, model, cut, paths)
    tables = {n: paths.get(constant_behind(cut.program, t), "") for n, t in model.weights.items()}
    names = {n: inventory.table_names[p] for n, p in tables.items() if p in inventory.table_names}
    model = with_table_names(model, names)
    model = with_origins(model, cut.program, inventory, paths, entry.first_run)
    renamed = zip(model.weights, tables.values(), strict=True)
    model = _with_matrices(model, {n: crew.matrix(p) for n, p in renamed if p in shells.tables})

    read = {given.name for given in model.manifest.inputs if not given.optional}
    paths_of_maps = {key: path for key, path in bags.needs.maps.items() if key in read}
    model = _with_maps(model, paths_of_maps, crew)
    maps = {key: crew.maps[path] for key, path in paths_of_maps.items()}
    original = JaggedOriginal(cut, crew.run, model.masked_outputs, example, bags.needs, maps)
    return cut, model, original.cases(model.manifest)


def _cut(root: torch.nn.Module, surrogate: Surrogate) -> tuple[Cut, set[str]]:
    return cut_live(Entry(root, surrogate, (surrogate.inputs(),)), ())


def _refuse_reading(
    stand_ins: Collection[str], model: Converted, cut: Cut, paths: dict[str, str]
) -> None:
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
    files = {path: managed.file_of(i) for i, path in enumerate(dict.fromkeys(maps.values()))}
    by_file = {file: crew.maps[path] for path, file in files.items()}
    model = managed.with_maps(model, by_file, {key: files[path] for key, path in maps.items()})
    assert model.origins
    sources = replace(model.origins.sources, maps={file: path for path, file in files.items()})
    return replace(model, origins=replace(model.origins, sources=sources))
