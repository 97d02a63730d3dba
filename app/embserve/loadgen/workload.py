"""Generates valid requests from a model's metadata."""

import math
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from embserve.errors import EmbserveError, describe_invalid, suggest
from embserve.loadgen.bodies import NUMPY_TYPES, Request
from embserve.loadgen.results import Drawn, Source
from embserve.loadgen.scenario import ALL_INPUTS, USUAL_BAG, Route, Scenario, Span, flag
from embserve.loadgen.values import Pool, Values, raw_pool
from embserve.loadgen.vocabularies import Domain, Domains, Listing, Vocabularies

Setting = TypeVar("Setting")

# At any usual width, the table rows of this many ids take far more than a CPU's cache.
_VALUES_IN_ALL = 2_000_000
_FEWEST_REQUESTS, _USUAL_REQUESTS, _MOST_REQUESTS = 16, 4096, 200_000
_MOST_VALUES_IN_A_REQUEST = 1 << 24
# About the most requests that one tester sends in a second.
_HIGHEST_RATE = 20_000
# In `--recommend-with`, a number in place of one of these lists asks for that many random keys.
_LISTS_OF_KEYS = "exclude", "include", "similar_to"
_MOST_KEYS = 100_000
HOW_TO_SEE_ENTRIES = (
    "give --admin-token with the server's admin token, --model-folder or --requests"
)
_WARNINGS: dict[Source, str] = {
    "hidden": "The server hides the vocabulary of {}, so the tester made up unknown values. They "
    f"read at most a default row, so this test measures the cache: {HOW_TO_SEE_ENTRIES}.",
    "examples": "The server gives only a few examples for {}, so this test measures the cache: "
    "give --id-count INPUT=N or --requests.",
    "constant": "No range is known for {}, so each value is 1: give --id-count INPUT=N or "
    "--requests, or the server reads only one row.",
}


class _Hints(BaseModel):
    id_count: int | None = Field(None, ge=1)
    examples: list[Any] = []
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
        self.name = tensor.name
        self.parts = [tensor, *filter(None, [tensors.get(f"{tensor.name}.weights")])]
        self.values: list[Values] = []  # The workload draws these, one for each of the parts.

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
        parts = zip(self.parts, self.values, strict=True)
        return [_described(part, shape, values.take(size)) for part, values in parts] + made

    def row(self, free_sizes: Mapping[Span, int]) -> dict[str, Any]:
        """Returns one row, as the entries of a `context`."""
        row = {}
        for made in self.tensors(1, free_sizes)[: len(self.parts)]:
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
    def __init__(
        self, metadata: Any, scenario: Scenario, vocabularies: Vocabularies | None = None
    ) -> None:
        described, self._vocabularies = _checked(metadata, scenario), vocabularies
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
        self._key_counts = _key_counts(scenario)
        self._listing: Listing = "context" if self.route == "recommend" else "inputs"
        domains = vocabularies.domains() if vocabularies else Domains()
        self._domains: dict[str, Domain] = getattr(domains, self._listing)
        self._count = self._request_count(domains.items or 0)
        for own in self._inputs:
            draws = self._count * own.most_values(scenario.batch.high)
            own.values = [self._values(part, draws) for part in own.parts]
        self._keys = [self._drawn_keys(name, count) for name, count in self._key_counts.items()]
        every = [values for own in self._inputs for values in own.values] + self._keys
        self._pooled = [values for values in every if values.pool]
        # How many of each input's values the first n requests hold.
        self._taken = np.zeros((self._count + 1, len(self._pooled)), np.int64)

    def named(self, source: Source) -> str:
        """Lists the inputs whose values come from this source."""
        return ", ".join(repr(v.name) for v in self._pooled if v.pool and v.pool.source == source)

    def warnings(self) -> list[str]:
        return [text.format(names) for own, text in _WARNINGS.items() if (names := self.named(own))]

    def drawn(self, sent: int) -> dict[str, Drawn]:
        """Describes each input's values in the first `sent` requests."""
        counts = zip(self._pooled, self._taken[min(sent, self._count)], strict=True)
        return {values.name: values.drawn(taken) for values, taken in counts}

    def requests(self) -> Iterator[Request]:
        """Call it only once."""
        scenario = self._scenario
        for number in range(1, self._count + 1):
            rows = self._pick(scenario.batch)
            # Inputs with the same span get one length, because a sequence and its mask must match.
            free_sizes = {span: self._pick(span) for span in scenario.bag_length.values()}
            is_infer = self.route == "infer"
            body = self._to_infer(rows, free_sizes) if is_infer else self._to_recommend(free_sizes)
            self._taken[number] = [values.taken for values in self._pooled]
            yield body

    def _request_count(self, items: int) -> int:
        """Aims for a fresh request each time, unless fewer requests already cover every table."""
        scenario = self._scenario
        # For each input: its most values in a request, and how many values it accepts.
        sizes = [(i.most_values(scenario.batch.high), self._size_of(i)) for i in self._inputs]
        sizes += [(count, items) for count in self._key_counts.values()]
        if (most := sum(count for count, _ in sizes)) > _MOST_VALUES_IN_A_REQUEST:
            flags = "--batch or --bag-length" if self.route == "infer" else "--bag-length"
            raise EmbserveError(f"a request would hold {most:,} values: lower {flags}")
        covering = max((4 * size // count for count, size in sizes if count), default=0)
        rate = sum(scenario.rate) if scenario.rate and not scenario.sla_p99 else _HIGHEST_RATE
        planned = int(1.05 * rate * (scenario.warmup + scenario.duration))
        wanted = max(_USUAL_REQUESTS, min(covering, planned, _MOST_REQUESTS))
        affordable = max(_FEWEST_REQUESTS, _VALUES_IN_ALL // max(1, most))
        return scenario.distinct or min(wanted, affordable)

    def _size_of(self, own: _Input) -> int:
        domain, hints = self._domains.get(own.name), own.parts[0].parameters or _Hints()
        chosen = _for_input(self._scenario.id_count, own.name)
        return chosen or (domain.count if domain else hints.id_count or 0)

    def _values(self, tensor: _Tensor, draws: int) -> Values:
        pool = self._pool(tensor, max(1, draws))
        return Values(tensor.name, tensor.datatype, pool, draws, self._scenario, self._random)

    def _pool(self, tensor: _Tensor, draws: int) -> Pool | None:
        """Returns None for plain floats and booleans."""
        name, hints = tensor.name, tensor.parameters or _Hints()
        is_plain = tensor.datatype.startswith(("FP", "BF", "BOOL"))
        if (chosen := _for_input(self._scenario.id_count, name)) and not is_plain:
            return Pool("ids", chosen)
        if self._vocabularies and (domain := self._domains.get(name)):
            found = raw_pool(self._vocabularies, self._listing, name, domain, draws, self._seed())
            if found:
                return found
        if hints.examples:
            return Pool.listing("examples", hints.examples)
        if is_plain:
            return None
        # 1 is a safer constant than 0, which often means padding.
        return Pool("ids", hints.id_count) if hints.id_count else Pool.listing("constant", [1])

    def _drawn_keys(self, name: str, count: int) -> Values:
        draws = self._count * count
        if not (sample := self._vocabularies and self._vocabularies.keys(draws, self._seed())):
            raise EmbserveError(
                f"--recommend-with: the server shows no keys to draw {name!r} from: give "
                "--admin-token, or a list of keys"
            )
        pool = Pool.sampled("catalog", sample)
        return Values(name, "BYTES", pool, draws, self._scenario, self._random)

    def _seed(self) -> int:
        return int(self._random.integers(2**32))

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
        body |= {keys.name: keys.take(self._key_counts[keys.name]) for keys in self._keys}
        if outputs := self._scenario.output:
            body["outputs"] = outputs
        if top_k := self._scenario.top_k:
            body["top_k"] = top_k
        return body

    def _pick(self, span: Span) -> int:
        return (
            span.low if span.low == span.high else int(self._random.integers(*span, endpoint=True))
        )


def _key_counts(scenario: Scenario) -> dict[str, int]:
    given = scenario.recommend_with or {}
    counts = {name: given[name] for name in _LISTS_OF_KEYS if type(given.get(name)) is int}
    for name, count in counts.items():
        if not 1 <= count <= _MOST_KEYS:
            raise EmbserveError(
                f"--recommend-with: {name!r} must be a list of keys, or a number of random keys "
                f"from 1 to {_MOST_KEYS:,}"
            )
    return counts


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
