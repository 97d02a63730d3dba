"""Generates valid requests from a model's metadata."""

import math
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, ValidationError

from embserve.errors import EmbserveError, describe_invalid, suggest
from embserve.loadgen.bodies import NUMPY_TYPES, Request
from embserve.loadgen.ids import zipf
from embserve.loadgen.scenario import ALL_INPUTS, USUAL_BAG, Route, Scenario, Span, flag

Setting = TypeVar("Setting")

# At any usual width, the table rows of this many ids take far more than a CPU's cache.
_VALUES_IN_ALL = 1_000_000
_FEWEST_REQUESTS, _MOST_REQUESTS = 16, 4096
_MOST_VALUES_IN_A_REQUEST = 1 << 24
_DRAWN_AT_ONCE = 4096


class _Hints(BaseModel):
    id_count: int | None = Field(None, ge=1)
    examples: list[Any] = []
    vocabulary: bool = False  # Set if the input has a vocabulary whose entries the server hides.
    longer_by: int = Field(0, ge=0)
    ids_per_row: tuple[int, int] | None = None


class _Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    parameters: _Hints | None = None


class _Metadata(BaseModel):
    inputs: list[_Tensor] = Field(min_length=1)
    outputs: list[_Tensor] = []
    context: list[_Tensor] | None = None  # It is None if the model has no items to recommend.
    composed: bool | None = None


class _Values:
    """An endless supply of one input's values. They are drawn in bulk, which is much faster."""

    def __init__(self, tensor: _Tensor, scenario: Scenario, random: np.random.Generator) -> None:
        self._datatype, self._scenario, self._random = tensor.datatype, scenario, random
        hints = tensor.parameters or _Hints()
        chosen = _for_input(scenario.id_count, tensor.name)
        if hints.vocabulary and not (chosen or hints.examples):
            raise EmbserveError(
                f"input {tensor.name!r} takes the entries of a vocabulary, which the server shows "
                "only to its admin token: give --admin-token, --model-folder or --requests"
            )
        self._examples = np.array([] if chosen else hints.examples, dtype=object)
        self._count = chosen or len(self._examples) or hints.id_count
        self._is_float = self._datatype.startswith(("FP", "BF"))
        if "INT" in self._datatype and self._count:
            self._count = min(self._count, int(np.iinfo(NUMPY_TYPES[self._datatype]).max))
        self.is_constant = not (self._count or self._is_float or self._datatype == "BOOL")
        self._ready: list[Any] = []

    def take(self, size: int) -> list[Any]:
        if size > len(self._ready):
            self._ready = self._draw(max(size, _DRAWN_AT_ONCE)).tolist()
        start = len(self._ready) - size
        taken = self._ready[start:]
        del self._ready[start:]
        return taken

    def _draw(self, size: int) -> NDArray[Any]:
        if len(self._examples):
            return self._examples[self._ids(size)]
        if self._is_float:
            return self._random.random(size).round(6)
        if self._datatype == "BOOL":
            return self._random.random(size) < 0.5
        return self._ids(size).astype(str if self._datatype == "BYTES" else np.int64)

    def _ids(self, size: int) -> NDArray[np.int64]:
        if not self._count:
            return np.ones(size, np.int64)  # 1 is safer than 0, which often means padding.
        if self._scenario.ids == "zipf":
            return zipf(self._random, self._count, size, self._scenario.zipf_exponent)
        return self._random.integers(self._count, size=size)


class _Input:
    """One of the model's inputs, with its `.lengths` and `.weights` if it has them."""

    def __init__(
        self,
        tensor: _Tensor,
        tensors: Mapping[str, _Tensor],
        scenario: Scenario,
        random: np.random.Generator,
    ) -> None:
        self._random, self._shape = random, tensor.shape
        hints = tensor.parameters or _Hints()
        self._longer_by = hints.longer_by
        self._lengths = tensors.get(f"{tensor.name}.lengths")
        self._shared = any(_matches(tensor.name, pattern) for pattern in scenario.shared)
        self._length = _for_input(scenario.bag_length, tensor.name) or USUAL_BAG
        if hints.ids_per_row:
            fewest, most = hints.ids_per_row
            self._length = Span(*(min(max(end, fewest), most) for end in self._length))
        parts = filter(None, [tensor, tensors.get(f"{tensor.name}.weights")])
        self._parts = [(part, _Values(part, scenario, random)) for part in parts]
        self.name, self.is_constant = tensor.name, self._parts[0][1].is_constant

    def tensors(self, rows: int, free_sizes: Mapping[Span, int]) -> list[dict[str, Any]]:
        rows = 1 if self._shared else rows
        made = []
        if self._lengths and self._length.low < self._length.high:
            lengths = self._random.integers(*self._length, size=rows, endpoint=True).tolist()
            made.append(_described(self._lengths, [rows], lengths))
            shape = [sum(lengths)]
        else:
            shape = self._filled(rows, free_sizes.get(self._length, self._length.low))
        size = math.prod(shape)
        return [_described(part, shape, values.take(size)) for part, values in self._parts] + made

    def row(self, free_sizes: Mapping[Span, int]) -> dict[str, Any]:
        """Returns one row, as the entries of a `context`."""
        row = {}
        for made in self.tensors(1, free_sizes)[: len(self._parts)]:
            shape = [len(made["data"])] if self._lengths else made["shape"][1:]
            row[made["name"]] = np.array(made["data"], object).reshape(shape).tolist()
        return row

    def most_values(self, rows: int) -> int:
        return math.prod(self._filled(1 if self._shared else rows, self._length.high))

    def _filled(self, rows: int, length: int) -> list[int]:
        if self._lengths:
            return [rows, length]
        free = {0: rows, 1: length + self._longer_by}
        return [n if n >= 0 else free.get(axis, length) for axis, n in enumerate(self._shape)]


class Workload:
    def __init__(self, metadata: Any, scenario: Scenario) -> None:
        described = _checked(metadata, scenario)
        self._scenario, self._random = scenario, np.random.default_rng(scenario.seed)
        self.route: Route = scenario.route("recommend" if described.composed else "infer")
        sent = _context(described, scenario) if self.route == "recommend" else described.inputs
        tensors = {tensor.name: tensor for tensor in sent}
        companions = {f"{name}.{part}" for name in tensors for part in ("lengths", "weights")}
        self._fixed_context = (scenario.recommend_with or {}).get("context", {})
        self._inputs = [
            _Input(tensor, tensors, scenario, self._random)
            for name, tensor in tensors.items()
            if name not in companions and name not in self._fixed_context
        ]
        for setting in "bag_length", "id_count", "shared":
            _require_matches(setting, getattr(scenario, setting), [i.name for i in self._inputs])
        self._most_values = sum(i.most_values(scenario.batch.high) for i in self._inputs)
        if self._most_values > _MOST_VALUES_IN_A_REQUEST:
            flags = "--batch or --bag-length" if self.route == "infer" else "--bag-length"
            raise EmbserveError(f"a request would hold {self._most_values:,} values: lower {flags}")

    def warnings(self) -> list[str]:
        constant = ", ".join(repr(i.name) for i in self._inputs if i.is_constant)
        advice = "give --id-count INPUT=N or --requests, or the server reads only one row"
        return [f"No range is known for {constant}, so each value is 1: {advice}."] * bool(constant)

    def requests(self) -> Iterator[Request]:
        scenario = self._scenario
        enough = _VALUES_IN_ALL // max(1, self._most_values)
        for _ in range(scenario.distinct or min(max(enough, _FEWEST_REQUESTS), _MOST_REQUESTS)):
            rows = self._pick(scenario.batch)
            # Inputs with the same span get one length, because a sequence and its mask must match.
            free_sizes = {span: self._pick(span) for span in scenario.bag_length.values()}
            is_infer = self.route == "infer"
            yield self._to_infer(rows, free_sizes) if is_infer else self._to_recommend(free_sizes)

    def _to_infer(self, rows: int, free_sizes: Mapping[Span, int]) -> Request:
        body: Request = {"inputs": [t for i in self._inputs for t in i.tensors(rows, free_sizes)]}
        if outputs := self._scenario.output:
            body["outputs"] = [{"name": name} for name in outputs]
        if top_k := self._scenario.top_k:
            body["parameters"] = {"top_k": top_k}
        return body

    def _to_recommend(self, free_sizes: Mapping[Span, int]) -> Request:
        drawn = {name: value for i in self._inputs for name, value in i.row(free_sizes).items()}
        body = (self._scenario.recommend_with or {}) | {"context": drawn | self._fixed_context}
        if outputs := self._scenario.output:
            body["outputs"] = outputs
        if top_k := self._scenario.top_k:
            body["top_k"] = top_k
        return body

    def _pick(self, span: Span) -> int:
        return int(self._random.integers(*span, endpoint=True))


def _checked(metadata: Any, scenario: Scenario) -> _Metadata:
    try:
        described = _Metadata.model_validate(metadata)
    except ValidationError as error:
        problems = describe_invalid(error.errors()[:1])
        raise EmbserveError(
            f"the metadata doesn't describe the model's inputs ({problems}): give --requests FILE"
        ) from error
    for tensor in described.inputs + (described.context or []):
        if tensor.datatype not in (*NUMPY_TYPES, "BF16", "BYTES"):
            raise EmbserveError(f"no {tensor.datatype!r} can be made up: give --requests FILE")
    outputs = [tensor.name for tensor in described.outputs] + ["index"] * bool(scenario.top_k)
    for name in scenario.output:
        if name not in outputs:
            raise EmbserveError(f"--output: the model has no {name!r}; {suggest(name, outputs)}")
    return described


def _context(described: _Metadata, scenario: Scenario) -> list[_Tensor]:
    if described.context is None:
        raise EmbserveError(
            f"model {scenario.model!r} has no items to recommend: give it a catalog with "
            "`embserve catalog`, or call the infer route with --no-recommend"
        )
    return described.context


def _described(tensor: _Tensor, shape: list[int], data: list[Any]) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape, "data": data}


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _for_input(settings: Mapping[str, Setting], name: str) -> Setting | None:
    """Returns the setting of the last pattern that matches `name`, or else that for all inputs."""
    matching = [s for p, s in settings.items() if p != ALL_INPUTS and _matches(name, p)]
    return matching[-1] if matching else settings.get(ALL_INPUTS)


def _require_matches(setting: str, patterns: Iterable[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise EmbserveError(
                f"{flag(setting)}: the model has no input {pattern!r}; {suggest(pattern, names)}"
            )
