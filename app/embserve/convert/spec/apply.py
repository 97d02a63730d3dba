"""Checks a spec against the model, and applies the keys that every kind of model takes."""

import re
from dataclasses import replace

from embserve.convert.checkpoints.matrices import Quantized
from embserve.convert.converted import Converted
from embserve.convert.spec.schema import FeatureSpec, Spec, TableSpec
from embserve.convert.spec.score import settle_score
from embserve.errors import ModelError, suggest
from embserve.model.manifest import Feature, Manifest
from embserve.tables.rows import RowType


def apply_spec(model: Converted, spec: Spec, dtype: RowType | None) -> Converted:
    """Sets the row types, the policies for unknown ids, the score and the description."""
    manifest = model.manifest
    _check_names(manifest, spec)
    _check_lookups(model, spec)
    tables = []
    for table in manifest.tables:
        own = spec.tables.get(table.name, TableSpec())
        if own.dim not in (None, table.dim):
            raise ModelError(
                f"table {table.name!r} is {table.dim} wide, but the spec says {own.dim}"
            )
        kept = isinstance(model.weights[table.name], Quantized)
        stored = table.dtype if kept else own.dtype or dtype or table.dtype
        tables.append(replace(table, dtype=stored, fields=own.fields))
    policies = {feature.name: feature for feature in spec.features}

    def with_policy(feature: Feature) -> Feature:
        own = policies.get(feature.name) or policies.get(feature.ids)
        if not own:
            return feature
        # The input drops unknown ids before it pads, so the lookup has nothing to skip.
        if own.unknown == "skip" and own.padding:
            return feature
        return replace(feature, unknown=own.unknown, default_id=own.default_id)

    manifest = replace(
        manifest,
        description=spec.description,
        tables=tuple(tables),
        features=tuple(map(with_policy, manifest.features)),
        score=settle_score(model, spec.score, spec.score_kind),
    )
    return replace(model, manifest=manifest)


def _check_names(manifest: Manifest, spec: Spec) -> None:
    named = {
        "table": (list(spec.tables), [table.name for table in manifest.tables]),
        "input": (
            [name for name, own in spec.inputs.items() if not own.columns],
            [given.name for given in manifest.inputs],
        ),
        "feature": (
            [f.name for f in spec.features],
            [part.name for part in manifest.features + manifest.inputs],
        ),
        "output": ([spec.score] if spec.score else [], [out.name for out in manifest.outputs]),
    }
    for kind, (names, known) in named.items():
        for name in names:
            if name not in known:
                raise ModelError(f"the model has no {kind} {name!r}; {suggest(name, known)}")


def _check_lookups(model: Converted, spec: Spec) -> None:
    """Refuses a `table`, `pooling` or `weighted` that contradicts the model's graph."""
    inputs = {given.name: given for given in model.manifest.inputs}
    behind = model.graph.ids.inputs_behind() if model.graph else {}

    def sources(name: str) -> set[str]:
        return behind.get(name, {name})

    def takes_weights(feature: Feature) -> bool:
        """Weights that the graph computes from the ids, such as a mask, are not a request's."""
        if not feature.weights:
            return False
        if feature.bag:
            return inputs[feature.bag].weighted
        return any(
            name not in sources(feature.ids) or inputs[name].datatype.startswith("FP")
            for name in sources(feature.weights)
        )

    for own in spec.features:
        # A section names a feature, or an input, which may feed any number of features.
        named = [f for f in model.manifest.features if f.name == own.name]
        fed = [f for f in model.manifest.features if own.name in sources(f.ids)]
        _check_table_and_pooling(own, named or fed)
        weighted = any(map(takes_weights, named + fed))
        if "weighted" in own.model_fields_set and own.weighted != weighted:
            raise ModelError(
                f"the spec says weighted = {str(own.weighted).lower()} for {own.name!r}, but the "
                f"graph takes {'' if weighted else 'no '}weights for its ids: remove `weighted`, "
                f"or export the model {'without' if weighted else 'with'} an input for the "
                "lookup's `per_sample_weights`"
            )


def _check_table_and_pooling(own: FeatureSpec, features: list[Feature]) -> None:
    if own.table is None and own.pooling is None:
        return
    # The spec may name a table by its module's path or by its whole state dict key.
    short = own.table and re.sub(r"^(.*\.)?embedding_bags\.|\.weight$", "", own.table)
    if any(
        (own.table in (None, f.table, f"{f.table}.weight") or short == f.table)
        and own.pooling in (None, f.pooling)
        for f in features
    ):
        return
    found = ", and ".join(
        f"feature {f.name!r} has the table {f.table!r} and the pooling {f.pooling!r}"
        for f in features
    )
    raise ModelError(
        f"the spec disagrees with the graph, where {found or f'input {own.name!r} feeds no lookup'}"
        f": correct or remove the `table` and `pooling` of {own.name!r}"
    )
