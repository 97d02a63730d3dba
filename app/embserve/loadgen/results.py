"""The results of a load test. `--json` writes these classes field by field."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

from embserve.loadgen.scenario import Route

FORMAT_VERSION = 1

# Where an input's values come from. A `hidden` vocabulary's values are made up.
Source = Literal[
    "vocabulary", "catalog", "ids", "hash", "modulus", "buckets", "examples", "hidden", "constant"
]


@dataclass(frozen=True)
class Load:
    """An open loop has a `rate`, and a closed one a `concurrency`."""

    rate: float | None = None
    concurrency: int | None = None

    @property
    def size(self) -> float:
        return self.rate or self.concurrency or 0

    def __str__(self) -> str:
        if self.rate:
            return f"{figure(self.rate)} requests/s"
        return f"{self.concurrency} connection{'s' * (self.concurrency != 1)}"


@dataclass(frozen=True)
class Interval:
    """A slice of a step. Answers count by arrival time, and latencies and errors by due time."""

    start: float
    throughput: float
    errors: int
    latency_ms: dict[str, float]


@dataclass(frozen=True)
class GeneratorHealth:
    limited: bool  # Whether the generator was the bottleneck, rather than the server.
    busy: float  # The fraction of the time that the generator ran or waited for a core.
    late_p99_ms: float  # The p99 of how late the generator was ready to send a request.
    connections: int


@dataclass(frozen=True)
class Step:
    load: Load
    seconds: float
    requests: int
    answered: int
    throughput: float
    error_rate: float
    errors: dict[str, int]
    error_messages: dict[str, str]  # The first message of each kind of error.
    latency_ms: dict[str, float]  # Empty if no request was answered or timed out.
    generator: GeneratorHealth
    warnings: list[str]
    timeline: list[Interval]
    whole_seconds: float = 0  # The time with the warm-up and the wait for the last replies.
    server_stages_ms: dict[str, float] = field(default_factory=dict)
    server_busy: dict[str, float] = field(default_factory=dict)
    candidates_per_request: float | None = None
    candidates_per_second: float | None = None
    saturated: bool = False
    saturation: str | None = None  # Why the step wasn't sustained.


@dataclass(frozen=True)
class Sla:
    p99_ms: float
    rate: float | None  # The highest rate that met the goal, or None if no rate did.
    limited: bool  # Whether the generator was the bottleneck at the lowest rate that missed.


@dataclass(frozen=True)
class Sustained:
    rate: float
    candidates_per_second: float | None
    load: Load
    latency_ms: dict[str, float]
    step: int  # Its index among the steps.


@dataclass(frozen=True)
class Bottleneck:
    part: str
    title: str
    load: Load
    evidence: str
    advice: str


@dataclass(frozen=True)
class Replicas:
    count: int  # It includes the spares.
    target_rate: float
    rate_per_replica: float
    utilization: float
    spares: int


@dataclass(frozen=True)
class Host:
    cpu: str
    isa: str
    cores: int
    memory_bytes: int
    gpu: str | None
    threads: int
    http_workers: int
    embserve: str


@dataclass(frozen=True)
class Drawn:
    source: Source
    distinct: int  # It counts only the values that were sent.
    of: int


@dataclass(frozen=True)
class Rows:
    min: int
    mean: float
    max: int


@dataclass(frozen=True)
class Sent:
    file: str | None
    bodies: int
    routes: dict[Route, int]
    sent: int
    rows: Rows | None
    values: dict[str, Drawn]


@dataclass(frozen=True)
class Results:
    sustained: Sustained | None
    sustained_rule: str
    bottleneck: Bottleneck | None
    replicas: Replicas | None
    url: str
    model: str
    model_version: str | None
    server: Host | None
    route: Route | Literal["mixed"]
    workload: Sent
    started_at: str
    scenario: dict[str, object]
    steps: list[Step]
    sla: Sla | None
    interrupted: bool
    warnings: list[str]
    failures: list[str]

    @property
    def featured(self) -> Step:
        """The step with the highest sustained rate, or else the lightest step."""
        if self.sustained:
            return self.steps[self.sustained.step]
        return min(self.steps, key=lambda step: (not step.load.rate, step.load.size))

    def as_json(self, headline: str) -> str:
        fields = asdict(self)
        leading = "sustained", "sustained_rule", "bottleneck", "replicas"
        whole = {"headline": headline} | {key: fields.pop(key) for key in leading}
        whole |= {"format_version": FORMAT_VERSION, "passed": not self.failures}
        # Programs rely on these keys being those of the last step, or of the rate that was found.
        step = asdict(self.featured if self.sla and self.sla.rate else self.steps[-1])
        step["warnings"] += fields.pop("warnings")
        return json.dumps(whole | step | fields, indent=2) + "\n"


def figure(value: float) -> str:
    """Formats a number to three significant digits, or as a whole number if it is 100 or more."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
