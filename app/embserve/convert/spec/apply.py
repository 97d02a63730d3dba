"""Checks a spec against the model, and applies the keys that every kind of model takes."""

from dataclasses import replace

from embserve.convert.checkpoints.matrices import Quantized
from embserve.convert.converted import Converted
from embserve.convert.spec.schema import Spec, TableSpec
from embserve.convert.spec.score import settle_score
from embserve.errors import ModelError, suggest
from embserve.model.manifest import Feature, Manifest
from embserve.tables.rows import RowType


def apply_spec(model: Converted, spec: Spec, dtype: RowType | None) -> Converted:
    """Sets the row types, the policies for unknown ids, the score and the description."""
    manifest = model.manifest
    _check_names(manifest, spec)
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
    views = {view.name for view in manifest.views}
    # Such an input applies its policy itself, before any lookup.
    prepared = {view.bag for view in manifest.views} | {i.name for i in manifest.inputs if i.raw}

    def with_policy(feature: Feature) -> Feature:
        own = policies.get(feature.name) or policies.get(feature.ids)
        if not own:
            return feature
        # The dense stage pools a view's rows itself, as it does for position weights.
        pools_alike = own.pooling in (None, feature.pooling) or feature.ids in views
        agrees = own.table in (None, feature.table) and pools_alike
        if own.name == feature.name and not agrees:
            raise ModelError(
                f"the spec disagrees with the graph, where feature {feature.name!r} has the table "
                f"{feature.table!r} and the pooling {feature.pooling!r}"
            )
        # The input drops unknown ids before it pads, so the lookup has nothing to skip.
        if own.name in prepared or (own.unknown == "skip" and own.padding):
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
