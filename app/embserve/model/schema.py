"""Translates a manifest into what the native request checker needs: indices in place of names."""

from typing import NamedTuple

from embserve import _native
from embserve.errors import ModelError
from embserve.limits import Limits
from embserve.model.manifest import RowShape
from embserve.model.parts import Parts

Source = tuple[str, int]


class InputSpec(NamedTuple):
    name: str
    bag: bool
    datatype: str
    row_shape: list[int] | None
    weighted: bool
    optional: bool
    holds_ids: bool
    feeds_dense: bool


class FeatureSpec(NamedTuple):
    name: str
    table: int
    table_rows: int
    dim: int
    pooling: str
    ids: Source
    weights: Source
    bag_input: int
    unknown: str
    default_id: int
    padding_id: int


class OutputSpec(NamedTuple):
    name: str
    datatype: str
    row_shape: list[int] | None


def build_schema(parts: Parts, limits: Limits, stats: _native.ModelStats) -> _native.Schema:
    manifest = parts.manifest
    symbols: dict[str, int] = {}

    def sizes(shape: RowShape | None) -> list[int] | None:
        if shape is None:
            return None
        return [
            n if isinstance(n, int) else symbols.setdefault(n, -1 - len(symbols)) for n in shape
        ]

    sources: dict[str | None, Source] = {None: ("nothing", -1)}
    for index, name in enumerate(parts.graph.ids.outputs if parts.graph else ()):
        sources[name] = "computed", index
    for index, spec in enumerate(manifest.inputs):
        sources.setdefault(f"{spec.name}.weights", ("input_weights", index))
        sources[spec.name] = "input", index

    dense_inputs = parts.dense_inputs
    inputs = [
        InputSpec(
            name=spec.name,
            bag=spec.kind == "bag",
            datatype=spec.datatype,
            row_shape=sizes(spec.shape),
            weighted=spec.weighted,
            optional=spec.optional,
            holds_ids=manifest.holds_ids(spec),
            feeds_dense=spec in dense_inputs,
        )
        for spec in manifest.inputs
    ]
    tables = {table.name: (index, table) for index, table in enumerate(manifest.tables)}
    features = []
    for feature in manifest.features:
        for source in feature.ids, feature.weights, feature.bag:
            if source not in sources:
                raise ModelError(
                    f"feature {feature.name!r} reads {source!r}, which the model lacks"
                )
        index, table = tables[feature.table]
        features.append(
            FeatureSpec(
                name=feature.name,
                table=index,
                table_rows=table.rows,
                dim=table.dim,
                pooling=feature.pooling,
                ids=sources[feature.ids],
                weights=sources[feature.weights],
                bag_input=sources[feature.bag][1],
                unknown=feature.unknown,
                default_id=feature.default_id,
                padding_id=-1 if feature.padding_id is None else feature.padding_id,
            )
        )
    outputs = [OutputSpec(out.name, out.datatype, sizes(out.shape)) for out in manifest.outputs]
    score = manifest.score
    score_output = [out.name for out in outputs].index(score.output) if score else -1
    is_logit = score is not None and score.kind == "logit"
    return _native.Schema(inputs, features, outputs, score_output, is_logit, limits, stats)
