"""Adds the spec's preprocessing to a model's inputs: id mapping, lengths, scaling and defaults."""

from dataclasses import replace
from math import isfinite
from pathlib import Path
from typing import Any

import torch

from embserve.compiler.id_recipes import cast_inputs
from embserve.compiler.interpreter import Interpreter
from embserve.convert.converted import Converted
from embserve.convert.spec.schema import FeatureSpec, InputSpec, Spec
from embserve.convert.spec.vocabulary_source import Entries, Source, read_entries, take_entries
from embserve.errors import ModelError, RequestError
from embserve.model.graph import ROWS, Ref, Stage
from embserve.model.manifest import Input, Manifest
from embserve.model.preprocessing import Buckets, Hash, Length, Modulus, RawIds, Scaling, Vocabulary
from embserve.model.sample_requests import example_row
from embserve.runtime.in_process import Model


def with_raw_inputs(model: Converted, spec: Spec) -> Converted:
    """Raises ModelError for a bad spec, or ValueError if the manifest rejects a setting."""
    features = {feature.name: feature for feature in spec.features}
    reader = _IdReader(model.manifest, spec.folder)
    inputs = []
    for given in model.manifest.inputs:
        if own := features.pop(given.name, None):
            given = reader.apply(given, own)
            _refuse_gaps(given, model)
        if section := spec.inputs.get(given.name):
            given = _with_scaling(given, section)
            _refuse_scaled_ids(given, model)
        inputs.append(given)
    for own in features.values():
        if own.model_fields_set - {"name", "table", "pooling", "weighted", "unknown", "default_id"}:
            raise ModelError(
                f"raw values, lengths and defaults belong to an input, which {own.name!r} is not: "
                f"name one of {', '.join(given.name for given in inputs)}"
            )
    manifest = replace(model.manifest, inputs=tuple(inputs))
    return replace(model, manifest=manifest, vocabularies=reader.vocabularies)


def check_defaults(stored: Model, manifest: Manifest) -> None:
    """Tries each input's default, so that a bad default fails the import and not a request."""
    request = {name: [value] for name, value in example_row(manifest).items()}

    def refusal(without: str) -> RequestError | None:
        try:
            stored.infer(
                {n: v for n, v in request.items() if n.removesuffix(".weights") != without}
            )
        except RequestError as error:
            return error
        return None

    for given in manifest.inputs:
        if given.default is not None and (error := refusal(given.name)) and not refusal(""):
            raise ModelError(f"the default of {given.name!r} can't be used: {error}")


class _IdReader:
    def __init__(self, manifest: Manifest, folder: Path) -> None:
        self._manifest = manifest
        self._folder = folder
        self._read: list[Entries] = []

    @property
    def vocabularies(self) -> dict[str, dict[str, int]]:
        return {_file_name(index): entries.ids for index, entries in enumerate(self._read)}

    def apply(self, given: Input, own: FeatureSpec) -> Input:
        tables = tuple(feature.table for feature in self._manifest.features_of(own.name))
        rows = self._manifest.id_count(own.name)
        if given.raw:
            return self._managed(given, own)
        try:
            raw = self._raw(own, rows, tables)
            given = replace(given, raw=raw, length=_length(own), default=own.default)
        except ValueError as error:
            raise ModelError(f"feature {own.name!r}: {error}") from error
        last = None if raw is None or isinstance(raw, Vocabulary) else raw.first_id + raw.size - 1
        for what, id_ in ("ids reach", last), ("padding is", own.padding and own.padding.id):
            if rows and isinstance(id_, int) and not 0 <= id_ < rows:
                raise ModelError(
                    f"feature {own.name!r}: its {what} {id_}, but its table has ids 0 to {rows - 1}"
                )
        if raw or (tables and any(view.bag == own.name for view in self._manifest.views)):
            return replace(given, unknown=own.unknown, default_id=own.default_id)
        if own.unknown != "error" and not tables:
            names = ", ".join(feature.name for feature in self._manifest.features)
            raise ModelError(
                f"input {own.name!r} has no table of its own: give its policy to one of {names}"
            )
        return given

    def _managed(self, given: Input, own: FeatureSpec) -> Input:
        """Applies a section to an input whose vocabulary is a managed-collision module's map."""
        if keys := own.model_fields_set & {
            "vocabulary",
            "hash",
            "modulus",
            "boundaries",
            "default_id",
        }:
            raise ModelError(
                f"feature {own.name!r} gets its rows from the model's managed-collision map: "
                f"remove its `{min(keys)}`, and send the ids that the model was trained on"
            )
        unknown = own.unknown if "unknown" in own.model_fields_set else given.unknown
        return replace(given, unknown=unknown, length=_length(own), default=own.default)

    def _raw(self, own: FeatureSpec, rows: int | None, tables: tuple[str, ...]) -> RawIds | None:
        first_id = own.first_id
        if own.vocabulary:
            return self._vocabulary(own, rows, tables)
        if own.modulus:
            return Modulus(parse=own.parse, size=own.modulus, first_id=first_id)
        if own.boundaries is not None:
            return Buckets(boundaries=tuple(own.boundaries), right=own.right, first_id=first_id)
        if own.hash:
            if not (size := own.hash.size or (rows and rows - first_id)):
                raise ValueError("no table says how many ids its hash may give: set its `size`")
            return Hash(
                function=own.hash.function, seed=own.hash.seed, size=size, first_id=first_id
            )
        return None

    def _vocabulary(
        self, own: FeatureSpec, rows: int | None, tables: tuple[str, ...]
    ) -> Vocabulary:
        assert own.vocabulary
        path = self._folder / (own.vocabulary.file or Path(own.name)).expanduser()
        default_id = own.default_id if own.unknown == "default" else None
        paddings = [f.padding_id for f in self._manifest.features_of(own.name)]
        reserved = {default_id, own.padding.id if own.padding else None, *paddings}
        if "first_id" in own.model_fields_set:
            reserved = set()
        source = Source(
            path,
            names=(own.name, *tables, path.stem),
            first_id=own.first_id,
            rows=rows,
            default_id=default_id,
            reserved=tuple(row for row in reserved if row is not None),
            **own.vocabulary.model_dump(exclude={"file", "entries"}),
        )
        given = own.vocabulary.entries
        entries = read_entries(source) if given is None else take_entries(given, source)
        if entries not in self._read:
            self._read.append(entries)
        return Vocabulary(
            file=_file_name(self._read.index(entries)),
            entries=len(entries.ids),
            whole_numbers=entries.whole_numbers,
            examples=entries.examples,
        )


def _file_name(index: int) -> str:
    return f"vocabulary_{index}.safetensors"


def _length(own: FeatureSpec) -> Length | None:
    if not (padding := own.padding):
        return Length(most=own.max_length, keep=own.keep or "first") if own.max_length else None
    if own.max_length not in (None, padding.length):
        raise ValueError("its max_length and its padding's length differ: keep one")
    keep = own.keep or ("last" if padding.side == "left" else "first")
    return Length(most=padding.length, keep=keep, padding_id=padding.id, padding_side=padding.side)


def _with_scaling(given: Input, section: InputSpec) -> Input:
    steps: dict[str, Any] = section.model_dump(exclude_none=True, exclude={"columns", "default"})
    counts = {len(value) for value in steps.values() if isinstance(value, list)} or {1}
    if len(counts) > 1 or 0 in counts:
        raise ModelError(f"input {given.name!r}: each list needs one value for each column")
    try:
        scaling = tuple(
            _scaling({k: v[column] if isinstance(v, list) else v for k, v in steps.items()})
            for column in range(counts.pop() if steps else 0)
        )
    except ValueError as error:
        raise ModelError(f"input {given.name!r}: {error}") from error
    default = given.default if section.default is None else section.default
    if default is None and "fill" in steps and all(isinstance(n, int) for n in given.shape or ()):
        default = _fills(given, scaling)
    return replace(given, scaling=scaling, default=default)


def _scaling(steps: dict[str, Any]) -> Scaling:
    """Drops infinite bounds, which a spec's list uses to leave one column unclipped."""
    return Scaling(**{key: value for key, value in steps.items() if isfinite(value)})


def _fills(given: Input, scaling: tuple[Scaling, ...]) -> Any:
    """Returns the default for a missing input: a row with each column's `fill` value."""
    fills = torch.tensor([column.fill for column in scaling], dtype=torch.float64)
    shape = [int(size) for size in given.shape or ()]
    if shape and len(fills) in (1, shape[-1]):
        return fills.expand(shape).tolist()
    return fills[0].item()


def _refuse_gaps(given: Input, model: Converted) -> None:
    """Refuses `unknown = "skip"` on an unpadded tensor that is read outside its lookup."""
    graph, padded = model.graph, given.length and given.length.padding_id is not None
    if graph and given.unknown == "skip" and given.kind != "bag" and not padded:
        own = Ref("input", given.name)
        if own in graph.ids.reads("input") + graph.dense.reads("input"):
            raise ModelError(
                f"the model reads {given.name!r} outside its lookup, where no value can be "
                'skipped: give it a padding, or unknown = "default"'
            )


def _refuse_scaled_ids(given: Input, model: Converted) -> None:
    graph, own = model.graph, Ref("input", given.name)
    if not graph or not given.scaling:
        return
    casts = {ref.name: ref for origin, ref in cast_inputs(graph.ids) if origin == own}
    shape = [size if isinstance(size, int) else 2 for size in given.shape or ()]
    columns = torch.arange(shape[-1] if shape else 1).squeeze().expand(2, *shape)
    stage = Stage(graph.ids.nodes, casts).pruned()
    picked = Interpreter(stage, graph.constants, columns.device)({own: columns, ROWS: 2}, [])
    for column in sorted({c for tensor in picked.values() for c in tensor.flatten().tolist()}):
        scaling = given.scaling[column % len(given.scaling)]
        if replace(scaling, fill=None) != Scaling():
            raise ModelError(
                f"column {column} of input {given.name!r} holds ids, which must not be scaled: "
                "give lists, with min -inf, max inf, log1p false, mean 0 and std 1 for that column"
            )
