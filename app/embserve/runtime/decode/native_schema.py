"""Translates a manifest into the native decoder's schema, which uses indices instead of names.

`csrc/bindings/schema.cpp` reads each `Spec` into the struct that `csrc/schema/schema.h` documents.
"""

import json
from collections import defaultdict
from types import SimpleNamespace as Spec

from embserve import _native
from embserve.errors import ModelError
from embserve.limits import Limits
from embserve.model.manifest import Feature, Input, RowShape
from embserve.model.parts import Parts
from embserve.model.preprocessing import Buckets, Hash, Modulus, Vocabulary
from embserve.runtime.decode.ids_stage import IdsStage

Source = tuple[str, int]


def _row_shape(shape: RowShape | None, symbols: dict[str, int]) -> list[int] | None:
    """Replaces each named size by a negative number of its own, and records that in `symbols`."""
    if shape is None:
        return None
    return [n if isinstance(n, int) else symbols.setdefault(n, -1 - len(symbols)) for n in shape]


def build_schema(
    parts: Parts, stage: IdsStage, limits: Limits, stats: _native.ModelStats, first_table: int
) -> _native.Schema:
    """The model's tables are those of `stats` from `first_table` on."""
    manifest, symbols = parts.manifest, dict[str, int]()
    behind = parts.graph.ids.inputs_behind() if parts.graph else {}
    bags, fed = {view.name: view.bag for view in manifest.views}, defaultdict(list)
    for feature in manifest.features:
        for name in behind.get(feature.ids, [feature.ids]):
            fed[bags.get(name, name)].append(feature)
    inputs = [_input(parts, spec, fed[spec.name], symbols) for spec in manifest.graph_inputs]
    outputs = [
        Spec(
            name=output.name,
            datatype=output.datatype,
            row_shape=_row_shape(output.shape, symbols),
            masked=bool(parts.graph and parts.graph.masks(output.name)),
        )
        for output in manifest.outputs
    ]
    score = manifest.score
    score_output = [out.name for out in outputs].index(score.output) if score else -1
    is_logit = score is not None and score.kind == "logit"
    features = _features(parts, stage)
    for spec in inputs + features:
        spec.table += first_table * (spec.table >= 0)
    return _native.Schema(inputs, features, outputs, score_output, is_logit, limits, stats)


def _input(parts: Parts, spec: Input, fed: list[Feature], symbols: dict[str, int]) -> Spec:
    """`fed` lists the features that get ids from this input, directly or via the ids stage."""
    manifest, names = parts.manifest, [given.name for given in parts.manifest.inputs]
    view = next((view for view in manifest.views if view.name == spec.name), None)
    direct = [] if view else manifest.features_of(spec.name)
    mapping, unknown, default_id = mapping_of(parts, spec), spec.unknown, spec.default_id
    read_elsewhere = len(fed) > len(direct) or spec in parts.dense_inputs
    count = manifest.id_count(spec.name) if direct and not mapping else None
    if count and any(view.bag == spec.name for view in manifest.views):
        mapping = _native.IdMapping.range(count)  # A skipped id must not count in the views.
    elif count and read_elsewhere and {feature.unknown for feature in direct} == {"default"}:
        # The ids stage and the dense stage must also see the default id in place of an unknown id.
        mapping = _native.IdMapping.range(count)
        unknown, default_id = "default", direct[0].default_id
    return Spec(
        name=spec.name,
        bag=spec.kind == "bag",
        datatype=spec.datatype,
        row_shape=_row_shape(spec.shape, symbols),
        weighted=spec.weighted,
        optional=spec.optional,
        holds_ids=not view and manifest.holds_ids(spec),
        feeds_dense=spec in parts.dense_inputs,
        mapping=mapping,
        unknown=unknown,
        default_id=default_id,
        table=manifest.tables.index(manifest.table_of((direct or fed)[0])) if fed else -1,
        longer_by=spec.longer_by,
        ids_per_row=spec.ids_per_row,
        as_long_as=names.index(spec.as_long_as) if spec.as_long_as else -1,
        view=view and (names.index(view.bag), view.of),
        length=spec.length,
        scaling=spec.scaling,
        default_json="" if spec.default is None else json.dumps(spec.default),
    )


def mapping_of(parts: Parts, spec: Input) -> _native.IdMapping | None:
    match spec.raw:
        case Vocabulary(file=file):
            return parts.vocabularies[file]
        case Hash(first_id=first_id, size=size, function=function, seed=seed):
            return _native.IdMapping.hash(first_id, size, function, seed)
        case Modulus(first_id=first_id, size=size, parse=parse):
            return _native.IdMapping.modulus(first_id, size, parse == "hex")
        case Buckets(first_id=first_id, boundaries=boundaries, right=right):
            return _native.IdMapping.buckets(first_id, boundaries, right)
    return None


def _features(parts: Parts, stage: IdsStage) -> list[Spec]:
    manifest = parts.manifest
    computed = {ref: ("computed", index) for index, ref in enumerate(stage.left.outputs.values())}
    sources: dict[str | None, Source] = {None: ("nothing", -1)}
    for name, ref in parts.graph.ids.outputs.items() if parts.graph else ():
        if ref in computed:
            sources[name] = computed[ref]
    for index, spec in enumerate(manifest.graph_inputs):
        sources.setdefault(f"{spec.name}.weights", ("input_weights", index))
        sources[spec.name] = "input", index

    tables = {table.name: (index, table) for index, table in enumerate(manifest.tables)}
    features = []
    for feature in manifest.features:
        origin, recipe = stage.features[feature.name]
        for read in None if origin in computed else origin.name, feature.weights, feature.bag:
            if read not in sources:
                raise ModelError(f"feature {feature.name!r} reads {read!r}, which the model lacks")
        index, table = tables[feature.table]
        features.append(
            Spec(
                name=feature.name,
                table=index,
                table_rows=table.rows,
                dim=table.dim,
                pooling=feature.pooling,
                ids=computed.get(origin) or sources[origin.name],
                weights=sources[feature.weights],
                bag_input=sources[feature.bag][1],
                unknown=feature.unknown,
                default_id=feature.default_id,
                padding_id=-1 if feature.padding_id is None else feature.padding_id,
                recipe=recipe,
            )
        )
    return features
