"""The results of a load test. `--json` writes these classes field by field."""

import json
from dataclasses import asdict, dataclass, field

from embserve.loadgen.scenario import Route

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Load:
    """An open loop has a `rate`, and a closed one a `concurrency`."""

    rate: float | None = None
    concurrency: int | None = None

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
    server_stages_ms: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sla:
    p99_ms: float
    rate: float | None  # The highest rate that met the goal, or None if no rate did.
    limited: bool  # Whether the generator was the bottleneck at the lowest rate that missed.


@dataclass(frozen=True)
class Results:
    url: str
    model: str
    route: Route
    started_at: str
    scenario: dict[str, object]
    steps: list[Step]
    headline: Step  # The step at the rate that the search found, or else the last step.
    sla: Sla | None
    interrupted: bool
    warnings: list[str]
    failures: list[str]

    def as_json(self) -> str:
        fields = asdict(self)
        headline = fields.pop("headline")
        headline["warnings"] += fields.pop("warnings")
        whole = {"format_version": FORMAT_VERSION, "passed": not self.failures} | headline | fields
        return json.dumps(whole, indent=2) + "\n"


def figure(value: float) -> str:
    """Formats a number to three significant digits, or as a whole number if it is 100 or more."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
