"""A spec: what a checkpoint doesn't say about its own model."""

import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    StrictBool,
    ValidationError,
    model_validator,
)

from embserve.convert.checkpoints.matrices import Layout, Quantized
from embserve.convert.converted import Converted
from embserve.convert.spec.score import ScoreKind, settle_score
from embserve.errors import ModelError, describe_invalid, suggest
from embserve.model.manifest import Feature, Manifest, UnknownIds
from embserve.model.preprocessing import HashFunction
from embserve.tables.lookup import Pooling
from embserve.tables.rows import RowType

_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {suggest(key, cls.model_fields)}")
        return given


def _short_for(key: str) -> BeforeValidator:
    """Lets a section be written as the string that is its main key's value."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


class VocabularySpec(_Section):
    file: Path
    header: bool | None = None
    column: str | int | None = None
    # For the rows in the order of the lines, and for one value on each line, these take false.
    id_column: StrictBool | str | int | None = None
    separator: Literal[False] | Annotated[str, Field(min_length=1, max_length=1)] | None = None

    @model_validator(mode="after")
    def _refuse_true(self) -> Self:
        if self.id_column is True:
            raise ValueError("id_column takes a column's name or number, or false")
        return self


class HashSpec(_Section):
    function: Annotated[HashFunction, _AnyCase]
    seed: int = 0
    size: PositiveInt | None = None


class PaddingSpec(_Section):
    length: PositiveInt
    side: Annotated[Literal["left", "right"], _AnyCase]
    id: int


class FeatureSpec(_Section):
    name: str
    table: str | None = None
    pooling: Annotated[Pooling, _AnyCase] | None = None
    weighted: bool = False
    unknown: Annotated[UnknownIds, _AnyCase] = "error"
    default_id: int = 0

    vocabulary: Annotated[VocabularySpec | None, _short_for("file")] = None
    hash: Annotated[HashSpec | None, _short_for("function")] = None
    modulus: PositiveInt | None = None
    boundaries: list[float] | None = None
    right: bool = False
    first_id: NonNegativeInt = 0
    max_length: PositiveInt | None = None
    keep: Annotated[Literal["first", "last"] | None, _AnyCase] = None
    padding: PaddingSpec | None = None
    default: JsonValue = None

    @model_validator(mode="after")
    def _refuse_keys_with_no_effect(self) -> Self:
        mappings = {"vocabulary", "hash", "modulus", "boundaries"}
        needs = {"first_id": mappings, "right": {"boundaries"}, "keep": {"max_length", "padding"}}
        if len(given := sorted(mappings & self.model_fields_set)) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both give ids: keep one")
        for key, others in needs.items():
            if key in self.model_fields_set and not others & self.model_fields_set:
                raise ValueError(f"{key} needs one of: {', '.join(sorted(others))}")
        return self


class TableSpec(_Section):
    dim: PositiveInt | None = None
    dtype: Annotated[RowType, _AnyCase] | None = None
    layout: Annotated[Layout, _AnyCase] | None = None
    fields: bool = True


class InputSpec(_Section):
    # For each new input, its column, or its first and the one after its last.
    columns: dict[str, int | tuple[int, int]] = {}
    # Each is one value for all columns, or one for each.
    fill: FiniteFloat | list[FiniteFloat] | None = None
    min: float | list[float] | None = None
    max: float | list[float] | None = None
    log1p: bool | list[bool] | None = None
    mean: FiniteFloat | list[FiniteFloat] | None = None
    std: FiniteFloat | list[FiniteFloat] | None = None
    default: JsonValue = None


class Spec(_Section):
    architecture: Annotated[str, _AnyCase] | None = None
    description: str = ""
    features: list[FeatureSpec] = []
    tables: dict[str, TableSpec] = {}
    inputs: dict[str, InputSpec] = {}
    outputs: list[str] = []
    score: str | None = None
    score_kind: Annotated[ScoreKind, _AnyCase] | None = None
    ignore: list[str] = []
    _folder: Path = Path()

    @property
    def folder(self) -> Path:
        """What the paths in it are relative to."""
        return self._folder


def read_spec(path: Path) -> Spec:
    try:
        spec = Spec.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise ModelError(f"{path}: {describe_invalid(error.errors())}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not a TOML file in UTF-8: {error}") from error
    spec._folder = path.parent
    return spec


def apply_spec(model: Converted, spec: Spec, dtype: RowType | None) -> Converted:
    """Sets what applies to any kind of model: row types, policies, the score, the description."""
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

    def with_policy(feature: Feature) -> Feature:
        own = policies.get(feature.name) or policies.get(feature.ids)
        if not own:
            return feature
        differs = own.table not in (None, feature.table) or own.pooling not in (
            None,
            feature.pooling,
        )
        if differs and own.name == feature.name:
            raise ModelError(
                f"the spec disagrees with the graph, where feature {feature.name!r} has the table "
                f"{feature.table!r} and the pooling {feature.pooling!r}"
            )
        if own.unknown == "skip" and own.padding:  # Its input drops them, and then pads.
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
