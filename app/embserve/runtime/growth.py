"""Decides whether a model can take a new key, and which of its tables then need another row."""

import torch

from embserve.compiler.dry_run import feature_shapes, sample_inputs
from embserve.compiler.interpreter import Interpreter
from embserve.errors import RequestError
from embserve.model.graph import Ref
from embserve.model.parts import Parts
from embserve.model.preprocessing import Vocabulary
from embserve.retrieval.naming import naming_inputs

# No table and no weight has this many rows, so it stands for every id that a new key could get.
_FAR_ID = 2**31 - 2


def growing_tables(parts: Parts, table: str, raw: Vocabulary, key: str) -> list[str]:
    """Returns the tables that read this vocabulary's ids, or raises if some reader can't grow."""

    def refusal(why: str) -> RequestError:
        return RequestError(f"the key {key[:100]!r} is new, but table {table!r} can't grow: {why}")

    if raw.is_managed:
        raise refusal("its keys are those of a managed-collision map, which a Publisher pushes")
    names = []
    for info in parts.manifest.tables:
        raws = {own.raw for own in naming_inputs(parts, info.name) if own.raw}
        if raw in raws and (len(raws) > 1 or info.copied_in_graph):
            problem = (
                "is copied in the graph" if info.copied_in_graph else "has other vocabularies too"
            )
            raise refusal(f"table {info.name!r} {problem}; import a new version")
        names += [info.name] * (raw in raws)
    if reader := _reader_of_fixed_size(parts, raw, names):
        raise refusal(f"its ids also index {reader}, whose size is fixed; import a new version")
    return names


def _reader_of_fixed_size(parts: Parts, raw: Vocabulary, growing: list[str]) -> str | None:
    """Runs the graph on a new id, and names the first part of the model that can't take it."""
    manifest, graph = parts.manifest, parts.graph
    if not graph:
        return None
    names = {spec.name for spec in manifest.inputs if spec.raw == raw}
    names |= {view.name for view in manifest.views if view.of == "ids" and view.bag in names}
    values = sample_inputs(manifest, 2, 6)
    for name in names & {spec.name for spec in manifest.graph_inputs}:
        values[Ref("input", name)].fill_(_FAR_ID)
    try:
        computed = Interpreter(graph.ids, graph.constants)(values, [])
        for feature in manifest.features:
            ids, rows = computed.get(feature.ids), manifest.table_of(feature).rows
            is_strict = feature.table not in growing and feature.unknown == "error"
            if is_strict and ids is not None and (ids >= rows).any():
                return f"table {feature.table!r}"
        shapes = feature_shapes(manifest, values, computed)
        features = {ref: torch.ones(shape) for ref, shape in shapes.items()}
        Interpreter(graph.dense, graph.constants)(values | features, [])
    except IndexError:
        return "a weight of the network"
    return None
