"""Turns a model that was cut from the surrogate into one whose inputs are bags, named by key."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from embserve.convert.converted import Converted
from embserve.convert.export.cut import unlike
from embserve.convert.torchrec.example import Example
from embserve.convert.torchrec.needs import Form
from embserve.convert.torchrec.surrogate import BAG, BAG_WEIGHTS, IDS, LENGTHS, RAW, WEIGHTS
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import Graph, Ref, Stage
from embserve.model.manifest import Feature, Input, View

_VIEWS: dict[str, Any] = {IDS: "ids", WEIGHTS: "weights", LENGTHS: "lengths"}


def with_bag_inputs(model: Converted, example: Example, forms: Mapping[str, Form]) -> Converted:
    manifest, graph = model.manifest, model.graph
    assert graph
    keys = {key + end: key for key in forms for end in (*_VIEWS, BAG, BAG_WEIGHTS, RAW)}
    used = {given.name: given for given in manifest.inputs if not given.optional}
    if unmapped := [key for key in forms if key + RAW in used]:
        raise ModelError(
            f"the model reads the raw ids of {unmapped[0]!r} beside its managed-collision map, but "
            "the server keeps only their rows: pass those ids under a second key too, and read that"
        )
    read = {keys[name] for name in used if name in keys}
    inputs = [given for given in manifest.inputs if given.name not in keys] + [
        Input(
            key,
            "bag",
            weighted=example.bags[key].weights_or_none() is not None,
            optional=key not in read,
            ids_per_row=form.ids_per_row,
            as_long_as=form.as_long_as if {key, form.as_long_as} <= read else None,
        )
        for key, form in forms.items()
    ]
    views = [
        _view(used[key + end], key, of, form)
        for key, form in forms.items()
        for end, of in _VIEWS.items()
        if key + end in used
    ]

    ids, sources = _on_whole_bags(graph.ids, forms)
    behind = graph.ids.inputs_behind()
    features: list[Feature] = []
    for feature in manifest.features:
        names = behind.get(feature.ids, {feature.ids})
        own = {keys.get(name) for name in names}
        key = own.pop() if len(own) == 1 else None
        features.append(
            replace(
                feature,
                name=unlike(key or feature.name, [f.name for f in features]),
                ids=sources.get(feature.ids, feature.ids),
                weights=feature.weights and sources.get(feature.weights, feature.weights),
                bag=key if key and key + BAG in names else None,
            )
        )
    pairs = zip(manifest.features, features, strict=True)
    renamed = {Ref("feature", old.name): Ref("feature", new.name) for old, new in pairs}
    manifest = replace(manifest, inputs=tuple(inputs), views=tuple(views), features=tuple(features))
    dense = graph.dense.with_refs(lambda ref: renamed.get(ref, ref))
    return replace(model, manifest=manifest, graph=Graph(ids, dense, graph.constants))


def with_table_names(model: Converted, wanted: Mapping[str, str]) -> Converted:
    """Renames tables as `wanted` says, apart from those that would then share a name."""
    names = {table.name: wanted.get(table.name, table.name) for table in model.manifest.tables}
    counts = Counter(names.values())
    names = {old: new if counts[new] == 1 else old for old, new in names.items()}
    manifest = replace(
        model.manifest,
        tables=tuple(replace(table, name=names[table.name]) for table in model.manifest.tables),
        features=tuple(replace(f, table=names[f.table]) for f in model.manifest.features),
    )
    weights = {names[name]: matrix for name, matrix in model.weights.items()}
    return replace(model, manifest=manifest, weights=weights)


def _view(given: Input, key: str, of: Any, form: Form) -> View:
    length = given.shape[0] if given.shape else None
    if form.is_free and of != "lengths" and (isinstance(length, int) or given.longer_by):
        raise ModelError(
            f"the model needs the length of the longest bag of {key!r} as a plain number, so it "
            "would take only the example's: pad to a fixed length, as in `to_padded_dense(50)`, "
            "or cap the length with `min(longest, 50)`"
        )
    return View(given.name, key, of, length)


def _on_whole_bags(stage: Stage, keys: Iterable[str]) -> tuple[Stage, dict[str, str]]:
    """Lets the ids stage read the bags themselves, which are flat already.

    Also maps each source of a feature that is now just a bag's ids or weights to that bag's name.
    """
    same = {Ref("input", key + BAG): Ref("input", key) for key in keys}
    same |= {Ref("input", key + BAG_WEIGHTS): Ref("weights", key) for key in keys}
    sent = {ref.name: ref for ref in same}
    for node in stage.nodes:
        if node.family in allowed_ops.RESHAPES and node.args[0] in same:
            same[node.ref] = same[node.args[0]]
    direct = {name: same[ref] for name, ref in (sent | stage.outputs).items() if ref in same}
    computed = {name: ref for name, ref in stage.outputs.items() if name not in direct}
    stage = Stage(stage.nodes, computed).with_refs(lambda ref: same.get(ref, ref)).pruned()
    return stage, {n: ref.name + ".weights" * (ref.kind == "weights") for n, ref in direct.items()}
