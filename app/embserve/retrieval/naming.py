"""Finds the inputs whose values name a table's rows, and so give its rows their keys."""

from contextlib import suppress

import torch

from embserve.compiler.dry_run import sample_inputs
from embserve.compiler.interpreter import Interpreter
from embserve.model.graph import Ref, Stage
from embserve.model.manifest import Feature, Input
from embserve.model.parts import Parts


def naming_inputs(parts: Parts, table: str) -> list[Input]:
    """Returns the inputs whose ids reach the table unchanged, even if moved or masked."""
    manifest = parts.manifest
    bags = {view.name: view.bag for view in manifest.views if view.of == "ids"}
    features = [feature for feature in manifest.features if feature.table == table]
    names = {bags.get(name, name) for own in features for name in _sources(parts, own)}
    return [spec for spec in manifest.inputs if spec.name in names]


def reserved_rows(parts: Parts, table: str) -> set[int]:
    """Returns the rows that stand for padding or for unknown values, and not for any one key."""
    rows: set[int | None] = set()
    for feature in (own for own in parts.manifest.features if own.table == table):
        rows |= {feature.padding_id, feature.default_id if feature.unknown == "default" else None}
    for spec in naming_inputs(parts, table):
        defaults = getattr(spec.raw, "defaults", ()) or [spec.default_id]
        rows.update(defaults if spec.unknown == "default" else ())
        rows.add(spec.length.padding_id if spec.length else None)
    return {row for row in rows if row is not None}


def _sources(parts: Parts, feature: Feature) -> set[str]:
    graph = parts.graph
    if not graph or feature.ids not in graph.ids.outputs:
        return {feature.ids}
    stage = Stage(graph.ids.nodes, {"": graph.ids.outputs[feature.ids]}).pruned()
    run, highest = Interpreter(stage, graph.constants), parts.manifest.table_of(feature).rows - 1

    def passes_on(name: str, id_: int) -> bool:
        values = sample_inputs(parts.manifest, 3, 6)
        values[Ref("input", name)].fill_(id_)
        with suppress(RuntimeError, IndexError):
            ids = run(values, [])[""]
            # The other inputs hold ones, and a mask or a padding gives zeros.
            return bool((ids == id_).any() and torch.isin(ids, torch.tensor([0, 1, id_])).all())
        return False

    # A remainder or a clamp would pass small ids on, but not one beyond the table.
    probes = min(2, highest), highest, 2 * highest + 7
    return {name for name in stage.inputs_behind()[""] if all(passes_on(name, n) for n in probes)}
