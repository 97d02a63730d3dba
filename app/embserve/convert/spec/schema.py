"""Defines and reads the spec, a TOML file that says what a checkpoint doesn't (docs/spec.md)."""

import os
import tomllib
from collections.abc import Mapping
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

from embserve.convert.checkpoints.matrices import Layout
from embserve.convert.spec.score import ScoreKind
from embserve.errors import ModelError, describe_invalid, suggest
from embserve.model.manifest import UnknownIds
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
    """Accepts a plain string as shorthand for the section `{key: string}`."""
    return BeforeValidator(lambda given: {key: given} if isinstance(given, str | Path) else given)


class VocabularySpec(_Section):
    file: Path | None = None
    # In place of a file: a mapping from values to rows, or the values in the order of their rows.
    entries: Any = None
    header: bool | None = None
    column: str | int | None = None
    # `id_column = false` numbers the rows in line order. `separator = false` keeps lines whole.
    id_column: StrictBool | str | int | None = None
    separator: Literal[False] | Annotated[str, Field(min_length=1, max_length=1)] | None = None

    @model_validator(mode="after")
    def _refuse_true(self) -> Self:
        if self.id_column is True:
            raise ValueError("id_column takes a column's name or number, or false")
        if (self.file is None) == (self.entries is None):
            raise ValueError("a vocabulary needs either a `file` or its `entries`")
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
    parse: Annotated[Literal["decimal", "hex"], _AnyCase] = "decimal"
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
        needs = {
            "first_id": mappings,
            "parse": {"modulus"},
            "right": {"boundaries"},
            "keep": {"max_length", "padding"},
        }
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
    input_hash_size: PositiveInt | None = None


class InputSpec(_Section):
    # Maps each new input to one column, or to a range of columns as (start, stop).
    columns: dict[str, int | tuple[int, int]] = {}
    # Each scaling key takes one value for all columns, or a list with a value for each column.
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
        """The spec file's folder, which relative paths in the spec start from."""
        return self._folder


def as_spec(given: str | os.PathLike[str] | Mapping[str, Any] | None) -> Spec:
    """Reads a spec's file, or takes a dict with the same keys."""
    if isinstance(given, str | os.PathLike | None):
        return read_spec(Path(given)) if given else Spec()
    if not isinstance(given, Mapping):
        raise ModelError(f"`spec` must be a file's path or a dict, not a {type(given).__name__}")
    try:
        return Spec.model_validate(dict(given))
    except ValidationError as error:
        raise ModelError(f"the spec: {describe_invalid(error.errors())}") from error


def with_vocabularies(spec: Spec, vocabularies: Mapping[str, Any]) -> Spec:
    """Gives each named feature a vocabulary with these entries, and keeps its other settings."""
    if not isinstance(vocabularies, Mapping):
        raise ModelError('`vocabularies` must name its inputs, as in `{"item": mapping}`')
    sections = [feature.model_dump(exclude_unset=True) for feature in spec.features]
    for name, entries in vocabularies.items():
        if not (own := next((section for section in sections if section["name"] == name), None)):
            sections.append(own := {"name": name})
        if own.get("vocabulary"):
            raise ModelError(f"both the spec and `vocabularies` give {name!r} one: keep one")
        own["vocabulary"] = {
            "file" if isinstance(entries, str | os.PathLike) else "entries": entries
        }
    return spec.model_copy(update={"features": as_spec({"features": sections}).features})


def read_spec(path: Path) -> Spec:
    try:
        spec = Spec.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        raise ModelError(f"{path}: {describe_invalid(error.errors())}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not a TOML file in UTF-8: {error}") from error
    spec._folder = path.parent
    return spec
