"""What `manifest.json` holds. docs/model-format.md describes each field.

These are plain dataclasses, which pydantic checks when they are read from disk, so that a model
held in memory runs where only torch and NumPy are installed.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch

from embserve import _native
from embserve.model.preprocessing import (
    Buckets,
    Hash,
    Length,
    Modulus,
    RawIds,
    Scaling,
    Strict,
    Vocabulary,
)
from embserve.tables.lookup import Pooling
from embserve.tables.rows import RowType

NEWEST_FORMAT = 3
# A version carries the newest format only if it uses one of these fields, so that older servers can
# still read every other version.
FIELDS_OF_FORMAT_3 = "scored_table", "composition"
# The folders of a composed version's other stages. Their tables' names begin with these too.
QUERY, TOWER = "query/", "items/"

Datatype = Literal["FP32", "FP64", "INT32", "INT64", "BOOL"]
TORCH_TYPES: dict[Datatype, torch.dtype] = {
    "FP32": torch.float32,
    "FP64": torch.float64,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}
# A shape without the batch dimension. A string names a free size, which each request chooses.
RowShape = tuple[int | str, ...]
UnknownIds = Literal["error", "skip", "default"]


@dataclass(frozen=True)
class Input(Strict):
    name: str
    kind: Literal["tensor", "bag"] = "tensor"
    datatype: Datatype = "INT64"
    shape: RowShape | None = None
    weighted: bool = False
    optional: bool = False
    raw: RawIds | None = None
    unknown: UnknownIds = "error"  # The policy for a raw value that maps to no id.
    default_id: int = 0
    length: Length | None = None
    scaling: tuple[Scaling, ...] = ()  # One entry for all columns, or one for each column.
    default: Any = None  # The value for one row, in the form that a request would send.
    longer_by: int = 0  # How much its first size exceeds the free size that `shape` names.
    ids_per_row: tuple[int, int] | None = None  # The fewest and the most that a bag's row may hold.
    as_long_as: str | None = None  # Another bag, which must have as many ids as this in each row.

    def __post_init__(self) -> None:
        about, sizes = f"input {self.name!r}", self.shape or ()
        if (self.raw or self.length) and not self.datatype.startswith("INT"):
            raise ValueError(f"{about} is {self.datatype}, so it can't take raw ids or a length")
        if self.length and (len(sizes) > 1 or self.shape == ()):
            raise ValueError(f"{about} is not a list of ids in each row, so it can't have a length")
        if self.length and sizes and isinstance(sizes[0], int) and sizes[0] != self.length.most:
            raise ValueError(f"{about} is always {sizes[0]} long, so that must be its length")
        if self.length and self.length.padding_id is not None and self.kind == "bag":
            raise ValueError(f"{about} is a bag, which needs no padding: give it a max_length")
        if self.scaling and not self.datatype.startswith("FP"):
            raise ValueError(f"{about} is {self.datatype}, and only floats can be scaled")
        if len(self.scaling) > 1 and sizes[-1:] != (len(self.scaling),):
            raise ValueError(
                f"{about} has the shape {list(sizes)}, not {len(self.scaling)} columns"
            )
        if self.longer_by and not (0 < self.longer_by < 2**31 and sizes and type(sizes[0]) is str):
            raise ValueError(f"{about} can't be longer by {self.longer_by} than a free size")
        if not 0 <= self.default_id < 2**62:
            raise ValueError(f"{about} can't have the default_id {self.default_id}")
        fewest, most = self.ids_per_row or (0, 0)
        if self.ids_per_row and not (self.kind == "bag" and 0 <= fewest <= most < 2**31):
            raise ValueError(f"{about} can't have {fewest} to {most} ids in a row")

    @property
    def sent_as(self) -> str:
        """The datatype that requests usually use."""
        match self.raw:
            case Hash() | Vocabulary(whole_numbers=False) | Modulus(parse="hex"):
                return "BYTES"
            case Buckets():
                return "FP32"
        return "INT64" if self.raw else self.datatype


@dataclass(frozen=True)
class View(Strict):
    """A tensor that the server makes from a bag, for graphs and unpooled features to read."""

    name: str
    bag: str
    of: Literal["ids", "weights", "lengths"]
    # Each row of ids or weights is cut to this length, or padded to it with zeros. A string names a
    # free size, which is the length of the request's longest row, and at least 1.
    length: int | str | None = None

    def __post_init__(self) -> None:
        if (self.of == "lengths") != (self.length is None):
            raise ValueError(f"view {self.name!r} needs a length, unless it is a view of lengths")

    @property
    def as_input(self) -> Input:
        shape = () if self.length is None else (self.length,)
        return Input(self.name, "tensor", "FP32" if self.of == "weights" else "INT64", shape)


@dataclass(frozen=True)
class Feature(Strict):
    name: str
    table: str
    pooling: Pooling
    # These name an input, a view or an output of the ids stage. A bag's weights are `NAME.weights`.
    ids: str
    weights: str | None = None
    bag: str | None = None
    unknown: UnknownIds = "error"
    default_id: int = 0
    padding_id: int | None = None


@dataclass(frozen=True)
class TableInfo(Strict):
    name: str
    rows: int
    dim: int
    dtype: RowType
    file: str = "tables.safetensors"
    fields: bool = True  # Whether offsets that the model adds to ids divide the table into fields.
    copied_in_graph: bool = False  # If so, a row update would miss the graph's copy of the table.

    @property
    def row_bytes(self) -> int:
        return _native.row_bytes(self.dtype, self.dim)

    @property
    def bytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Output(Strict):
    name: str
    datatype: Datatype = "FP32"
    shape: RowShape | None = None

    @property
    def is_single(self) -> bool:
        """Whether it has one value for each row."""
        return self.shape is not None and set(self.shape) <= {1}


@dataclass(frozen=True)
class Score(Strict):
    output: str
    kind: Literal["probability", "logit"] = "probability"


@dataclass(frozen=True)
class StoredFile(Strict):
    name: str
    bytes: int
    crc32: int

    def __post_init__(self) -> None:
        if "/" in self.name:
            raise ValueError(f"the file {self.name!r} must be in this folder")


@dataclass(frozen=True, kw_only=True)
class Composition(Strict):
    """How a version recommends. Its own model is the ranker, or else the query model."""

    query: "Manifest | None" = None  # Set if the version's own model is the ranker.
    tower: "Manifest | None" = None
    table: str | None = None  # Without a tower, the items' vectors are in one of these two.
    column: str | None = None
    query_output: str | None = None  # None for the vector with which the model scores its table.
    width: int
    rank_by: str | None = None
    metric: Literal["dot", "cosine"] = "dot"
    index: Literal["auto", "exact", "partitioned"] = "auto"
    retrieve: int = 500
    joined: tuple[str, ...] = ()  # The ranker's inputs that columns filled when it was composed.

    def __post_init__(self) -> None:
        if [self.tower, self.table, self.column].count(None) != 2:
            raise ValueError("the items' vectors must come from one tower, table or column")
        if not (0 < self.width <= 2**16 and 0 < self.retrieve < 2**31):
            raise ValueError(f"{self.retrieve} items of width {self.width} can't be retrieved")
        if any(stage and stage.composition for stage in (self.query, self.tower)):
            raise ValueError("a stage can't be a composition itself")


@dataclass(frozen=True, kw_only=True)
class Manifest(Strict):
    format_version: int = 2
    id: str = ""  # A random id, assigned when the version is written. Format 1 has none.
    description: str = ""
    imported_at: float = 0.0
    inputs: tuple[Input, ...]
    views: tuple[View, ...] = ()
    features: tuple[Feature, ...]
    tables: tuple[TableInfo, ...]
    outputs: tuple[Output, ...]
    score: Score | None = None
    breaks: str = ""  # Why the import found that this version breaks an older version's callers.
    files: tuple[StoredFile, ...] = ()  # The version's other files. Format 1 lists none.
    scored_table: str | None = None  # The table whose every row the graph's last product scores.
    composition: Composition | None = None

    def __post_init__(self) -> None:
        _require_distinct("inputs", [spec.name for spec in self.graph_inputs])
        for kind in ("features", "tables", "outputs"):
            _require_distinct(kind, [part.name for part in getattr(self, kind)])
        bags = {spec.name for spec in self.inputs if spec.kind == "bag" and not spec.optional}
        for spec in self.inputs:
            if spec.as_long_as and not {spec.name, spec.as_long_as} <= bags:
                raise ValueError(f"{spec.name!r} and {spec.as_long_as!r} must be required bags")
        for view in self.views:
            if view.bag not in bags:
                raise ValueError(f"view {view.name!r} names {view.bag!r}, which is no required bag")
        for table in self.tables:
            if not (0 < table.rows < 2**48 and 0 < table.dim <= 2**20):
                raise ValueError(f"table {table.name!r} can't be {table.rows} x {table.dim}")
            if "/" in table.file or not table.file.endswith(".safetensors"):
                raise ValueError(
                    f"table {table.name!r} must be in a .safetensors file of this folder"
                )
        for part in self.graph_inputs + self.outputs:
            if any(isinstance(size, int) and not 0 <= size < 2**31 for size in part.shape or ()):
                raise ValueError(f"{part.name!r} can't have the shape {part.shape}")
        rows = {table.name: table.rows for table in self.tables}
        for feature in self.features:
            _check_feature(feature, rows.get(feature.table))
        if self.score and self.score.output not in [output.name for output in self.outputs]:
            raise ValueError(f"the score {self.score.output!r} is not one of the outputs")
        _require_distinct("tables", [table.name for table in self.all_tables])
        if self.scored_table not in (None, *rows):
            raise ValueError(f"the scored table {self.scored_table!r} is not one of the tables")

    @property
    def stages(self) -> dict[str, "Manifest"]:
        """Maps "" to this manifest, and QUERY and TOWER to those of the other stages."""
        own = self.composition
        others = {QUERY: own.query, TOWER: own.tower} if own else {}
        return {"": self} | {prefix: stage for prefix, stage in others.items() if stage}

    @property
    def query_stage(self) -> str | None:
        """The stage that makes a query vector, or None if the version only ranks."""
        if self.composition and self.composition.query:
            return QUERY
        return "" if self.composition or self.scored_table else None

    @property
    def searched_table(self) -> str | None:
        """The table of the query stage whose rows are the items' vectors, if there is one."""
        return self.composition.table if self.composition else self.scored_table

    @cached_property
    def all_tables(self) -> tuple[TableInfo, ...]:
        """The tables of every stage, under the names that updates and metrics give them."""
        stages = self.stages.items()
        return tuple(replace(t, name=prefix + t.name) for prefix, own in stages for t in own.tables)

    def stage_of(self, name: str) -> tuple[str, str]:
        """Splits the name of a table or of a vocabulary's file into its stage and its own name."""
        prefix = next((own for own in self.stages if own and name.startswith(own)), "")
        return prefix, name.removeprefix(prefix)

    @cached_property
    def graph_inputs(self) -> tuple[Input, ...]:
        """The inputs that a request sends, followed by the views."""
        return *self.inputs, *(view.as_input for view in self.views)

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """Maps each vocabulary's file name to its description."""
        return {i.raw.file: i.raw for i in self.inputs if isinstance(i.raw, Vocabulary)}

    def features_of(self, name: str) -> list[Feature]:
        """Returns the features that look up an input's ids as they are, or a view of those ids."""
        names = {name, *(view.name for view in self.views if (view.bag, view.of) == (name, "ids"))}
        return [feature for feature in self.features if feature.ids in names]

    def id_count(self, name: str) -> int | None:
        """Returns how many ids are valid for an input, or None if no table says."""
        return min((self.table_of(f).rows for f in self.features_of(name)), default=None)

    def table_of(self, feature: Feature) -> TableInfo:
        return next(table for table in self.tables if table.name == feature.table)

    def holds_ids(self, candidate: Input) -> bool:
        """Whether the input may be sent as bags: with lengths, or as part of `sparse.values`."""
        if candidate.kind == "bag" or candidate.length is not None:
            return True
        is_looked_up = any(feature.ids == candidate.name for feature in self.features)
        return is_looked_up and len(candidate.shape or ()) <= 1


def _require_distinct(kind: str, names: Iterable[str]) -> None:
    counts = Counter(names)
    if not counts:
        raise ValueError(f"a model needs {kind}")
    for name, count in counts.items():
        if count > 1 or not name or not name.isprintable():
            raise ValueError(f"{kind} need distinct, printable names, which {name!r} is not")


def _check_feature(feature: Feature, table_rows: int | None) -> None:
    about = f"feature {feature.name!r}"
    if table_rows is None:
        raise ValueError(f"{about} names the table {feature.table!r}, which the model lacks")
    if not 0 <= feature.default_id < table_rows:
        raise ValueError(f"{about} needs a default_id between 0 and {table_rows - 1}")
    if feature.pooling == "none" and (feature.unknown == "skip" or feature.padding_id is not None):
        raise ValueError(f"{about} is not pooled, so none of its ids can be skipped")
