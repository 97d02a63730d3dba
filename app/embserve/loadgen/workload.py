"""Generates valid requests from a model's metadata."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from embserve.errors import EmbserveError
from embserve.loadgen.bodies import Request
from embserve.loadgen.inputs import (
    Hints,
    Input,
    Tensor,
    checked,
    context_of,
    for_input,
    require_matches,
)
from embserve.loadgen.results import Drawn, Source
from embserve.loadgen.scenario import Route, Scenario, Span
from embserve.loadgen.values import Pool, Values, raw_pool
from embserve.loadgen.vocabularies import Domain, Domains, Listing, Vocabularies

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


class Workload:
    def __init__(
        self, metadata: Any, scenario: Scenario, vocabularies: Vocabularies | None = None
    ) -> None:
        described, self._vocabularies = checked(metadata, scenario), vocabularies
        self._scenario, self._random = scenario, np.random.default_rng(scenario.seed)
        self.route: Route = scenario.route("recommend" if described.composed else "infer")
        sent = context_of(described, scenario) if self.route == "recommend" else described.inputs
        tensors = {tensor.name: tensor for tensor in sent}
        companions = {f"{name}.{part}" for name in tensors for part in ("lengths", "weights")}
        self._fixed_context = (scenario.recommend_with or {}).get("context", {})
        self._inputs = [
            Input(tensor, tensors, scenario, self._random)
            for name, tensor in tensors.items()
            if name not in companions and name not in self._fixed_context
        ]
        for setting in "bag_length", "id_count", "shared":
            require_matches(setting, getattr(scenario, setting), [i.name for i in self._inputs])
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

    def _size_of(self, own: Input) -> int:
        domain, hints = self._domains.get(own.name), own.parts[0].parameters or Hints()
        chosen = for_input(self._scenario.id_count, own.name)
        return chosen or (domain.count if domain else hints.id_count or 0)

    def _values(self, tensor: Tensor, draws: int) -> Values:
        pool = self._pool(tensor, max(1, draws))
        return Values(tensor.name, tensor.datatype, pool, draws, self._scenario, self._random)

    def _pool(self, tensor: Tensor, draws: int) -> Pool | None:
        """Returns None for plain floats and booleans."""
        name, hints = tensor.name, tensor.parameters or Hints()
        is_plain = tensor.datatype.startswith(("FP", "BF", "BOOL"))
        if (chosen := for_input(self._scenario.id_count, name)) and not is_plain:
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
