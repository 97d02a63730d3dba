"""A load test's settings. Each is a flag of `embserve loadtest`, and a key in a scenario file."""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import to_jsonable_python

from embserve.errors import EmbserveError, first_line, suggest

Route = Literal["infer", "predict", "recommend"]
ROUTE_NAMES: dict[Route, str] = {
    "infer": "the infer route",
    "predict": "the :predict route",
    "recommend": "the :recommend route",
}

ALL_INPUTS = "*"
# These settings shape generated requests, so they can't be combined with `--requests`.
_SHAPING = (
    "batch",
    "bag_length",
    "ids",
    "zipf_exponent",
    "id_count",
    "shared",
    "top_k",
    "output",
    "distinct",
    "recommend_with",
)
_INFER_ONLY = ("batch", "shared", "binary")
_LOADS = ("rate", "concurrency", "sla_p99")


class Span(NamedTuple):
    """Whole numbers from `low` to `high`, both included."""

    low: int
    high: int


USUAL_BAG = Span(4, 4)


def _span(value: Any) -> Span:
    found = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", str(value).strip())
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ValueError(f"{value!r} must be a whole number, or a range such as 1-20")
    return Span(int(found[1]), int(found[2] or found[1]))


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list | tuple) else [value]
    return [part for item in items for part in (item.split(",") if type(item) is str else [item])]


def _by_input(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    pairs = (str(item).rpartition("=") for item in _listed(value))
    return {pattern or ALL_INPUTS: setting for pattern, _, setting in pairs}


def _body_keys(value: Any) -> Any:
    try:
        keys = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {first_line(error)}") from error
    if not isinstance(keys, dict) or not isinstance(keys.get("context", {}), dict):
        raise ValueError('it must be an object, such as {"context": {"user": 7}, "retrieve": 100}')
    return to_jsonable_python(keys)  # This turns TOML's dates into text.


_Span = Annotated[Span, BeforeValidator(_span)]
_Several = BeforeValidator(_listed)
_PerInput = BeforeValidator(_by_input)


class Scenario(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True, use_attribute_docstrings=True)

    model: str = Field(min_length=1)
    """The model to call."""
    model_version: str | None = Field(None, coerce_numbers_to_str=True)
    """The model's version. By default, the server chooses."""

    requests: Path | None = None
    """Replay a prediction log, or request bodies as JSON lines or one JSON array."""
    recommend: bool | None = None
    """Call :recommend instead of the infer route. This is the default for a composed model."""
    recommend_with: Annotated[dict[str, Any] | None, BeforeValidator(_body_keys)] = None
    """More keys for each :recommend body, such as filter or retrieve. It implies --recommend."""
    batch: _Span = Span(1, 1)
    """Rows in a request: a number, or a range such as 1-64."""
    bag_length: Annotated[dict[str, _Span], _PerInput] = {ALL_INPUTS: USUAL_BAG}
    """Ids in a bag: a number or a range. Put INPUT= before it to set it for some inputs only."""
    ids: Literal["uniform", "zipf"] = "uniform"
    """How ids are distributed."""
    zipf_exponent: float = Field(1.05, gt=0, le=10)
    """With --ids zipf, a higher exponent makes the popular ids dominate more."""
    id_count: Annotated[dict[str, Annotated[int, Field(ge=1, lt=2**63)]], _PerInput] = {}
    """INPUT=N draws that input's ids from 0 to N-1. By default, the model's metadata gives N."""
    shared: Annotated[list[str], _Several] = []
    """For ranking: inputs that have one row, which all the candidates share."""
    top_k: int | None = Field(None, ge=1)
    """Ask for only this many of the best rows, or for this many recommended items."""
    output: Annotated[list[str], _Several] = []
    """The outputs to ask for. By default, the infer route returns all and :recommend none."""
    binary: bool = False
    """Send and receive tensors in binary, not as JSON."""
    distinct: int | None = Field(None, ge=1, le=1_000_000)
    """How many requests to generate and cycle through. By default it follows the load."""
    seed: int = Field(0, ge=0)
    """The random seed for the requests and their arrival times."""

    rate: Annotated[list[Annotated[float, Field(gt=0, le=1e9)]], _Several] = []
    """Open loop: requests a second, at Poisson arrival times. Several rates run in turn."""
    concurrency: Annotated[list[Annotated[int, Field(ge=1)]], _Several] = []
    """Closed loop: connections, each with one request at a time. Several values run in turn."""
    sla_p99: float | None = Field(None, gt=0)
    """Search for the highest rate whose p99 is within this many milliseconds."""
    duration: float = Field(10, ge=0.01, le=7 * 86400)
    """Seconds to measure each step for."""
    warmup: float = Field(1, ge=0, le=86400)
    """Seconds of unmeasured load before each step."""
    timeout: float = Field(10, gt=0, le=1800)
    """Seconds after which a request counts as failed."""
    max_connections: int = Field(512, ge=1)
    """The most connections in an open loop. Time spent waiting for one counts as latency."""
    target_rate: float | None = Field(None, gt=0, le=1e12)
    """Count the replicas that this many requests a second need, with 30% headroom and a spare."""

    max_p50: float | None = Field(None, gt=0)
    """Fail if the median latency is over this many milliseconds."""
    max_p99: float | None = Field(None, gt=0)
    """Fail if the p99 is over this many milliseconds."""
    max_error_rate: float | None = Field(None, ge=0, le=1)
    """Fail if more than this fraction of the requests fail."""
    min_throughput: float | None = Field(None, gt=0)
    """Fail if fewer requests than this are answered in a second."""

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.batch.low < 1:
            raise ValueError("--batch must be at least 1")
        if self.rate and self.concurrency:
            raise ValueError("give --rate for an open loop or --concurrency for a closed one")
        if self.sla_p99 and len(self.rate + self.concurrency) > 1:
            raise ValueError("--sla-p99 starts its search from one --rate or one --concurrency")
        for name in _SHAPING if self.requests else ():
            if name in self.model_fields_set:
                raise ValueError(f"{flag(name)} shapes made-up requests, not those of --requests")
        if self.recommend is False and self.recommend_with is not None:
            raise ValueError("--recommend-with can't be combined with --no-recommend")
        return self

    def route(self, usual: Route) -> Route:
        """Returns the route that the settings ask for, or else `usual`, if the settings suit it."""
        is_asked = self.recommend or self.recommend_with is not None
        if self.recommend is False or not (is_asked or usual == "recommend"):
            return "infer"
        for name in _INFER_ONLY:
            if name in self.model_fields_set and getattr(self, name):
                advice = "" if is_asked else ", or give --no-recommend"
                raise EmbserveError(
                    f"{flag(name)} applies only to the infer route, and this test calls "
                    f":recommend: leave it out{advice}"
                )
        return "recommend"

    def settings_for(self, routes: Collection[Route]) -> dict[str, Any]:
        """Returns the settings as JSON values, with None for those that don't apply to the test."""
        unused = _SHAPING * bool(self.requests) + _INFER_ONLY * ("infer" not in routes)
        return self.model_dump(mode="json") | dict.fromkeys(unused)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build(file: Path | None, flags: Mapping[str, Any]) -> Scenario:
    """Returns the scenario in `file`, if a file is given, with `flags` overriding its values."""
    values = _read(file) if file else {}
    if any(name in flags for name in _LOADS):
        values = {name: value for name, value in values.items() if name not in _LOADS}
    try:
        return Scenario.model_validate({**values, **flags})
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            name = str(problem["loc"][0]) if problem["loc"] else ""
            place = f"{file}: {name}" if name in values and name not in flags else flag(name)
            problems.append(f"{place}: {message}" if name else message)
        raise EmbserveError("; ".join(problems)) from error


def _read(file: Path) -> dict[str, Any]:
    try:
        written = tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise EmbserveError(f"{file} is not TOML: {error}") from error
    values = {key.replace("-", "_"): value for key, value in written.items()}
    for key in values:
        if key not in Scenario.model_fields:
            raise EmbserveError(
                f"{file}: unknown key {key!r}; {suggest(key, Scenario.model_fields)}"
            )
    if isinstance(values.get("requests"), str):
        values["requests"] = file.parent / values["requests"]
    return values
