"""Runs one step of a load test, and warns if the load generator was the bottleneck."""

import gc
import resource
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from threading import Event
from time import monotonic

import uvloop

from embserve.errors import EmbserveError
from embserve.loadgen.generator import ClosedLoop, Generator, OpenLoop
from embserve.loadgen.recorder import Recorder
from embserve.loadgen.results import GeneratorHealth, Load, Step, figure
from embserve.loadgen.scenario import Scenario
from embserve.loadgen.target import Target

Watcher = Callable[[Load, Recorder], None]

_SPARE_FILES = 64
_SATURATED = 0.85
# In a closed loop, the largest fraction of a request's time that the generator may take.
_MOST_OVERHEAD = 0.15
# In an open loop, sending late earns a warning only if the delay exceeds both of these limits.
_NOTICEABLE_MS, _NOTICEABLE_PART_OF_P99 = 1.0, 0.25
_ADVICE = "Give it a core of its own, or run several."


def measure(
    target: Target,
    requests: Iterator[bytes],
    load: Load,
    scenario: Scenario,
    stop: Event | None = None,
    watch: Watcher = lambda *_: None,
    rows: Mapping[bytes, int] | None = None,
) -> Step:
    """Runs one step at `load`. `requests` must yield complete HTTP requests without end."""
    recorder = Recorder(scenario.duration, rows)
    connections = _allow_connections(load.concurrency or scenario.max_connections)

    async def generate() -> Generator:
        common = target, requests, recorder, connections
        generator = (
            OpenLoop(*common, load.rate, scenario.seed) if load.rate else ClosedLoop(*common)
        )
        await generator.run(
            scenario.warmup, scenario.duration, stop or Event(), lambda: watch(load, recorder)
        )
        return generator

    gc.freeze()  # A full collection would pause the generator for tens of milliseconds.
    try:
        began = monotonic()
        generator = uvloop.run(generate())
        whole = round(monotonic() - began, 3)
    finally:
        gc.unfreeze()
    late = generator.lateness.milliseconds([99]).get("p99", 0)
    health = GeneratorHealth(False, round(generator.busy, 3), late, generator.peak_connections)
    step = recorder.step(load, health)
    if reason := _why_limited(step):
        step.warnings.append(f"The tester was the limit: {reason}. {_ADVICE}")
    if generator.held_back > step.requests / 100:
        step.warnings.append(
            f"The tester reached its limit of {connections} connections, and "
            f"{generator.held_back:,} requests waited for one. Either the server was overloaded, "
            "or --max-connections is too low."
        )
    return replace(step, whole_seconds=whole, generator=replace(health, limited=bool(reason)))


def _why_limited(step: Step) -> str | None:
    health = step.generator
    if not step.requests:
        return None
    if health.busy > _SATURATED:
        return f"it was busy {health.busy:.0%} of the time, so the server may be able to do more"
    if step.load.concurrency and health.busy / step.load.concurrency > _MOST_OVERHEAD:
        share = health.busy / step.load.concurrency
        return f"about {share:.0%} of each request's time was its own, and not the server's"
    noticeable = max(_NOTICEABLE_MS, _NOTICEABLE_PART_OF_P99 * step.latency_ms.get("p99", 0))
    if health.late_p99_ms > noticeable:
        return f"it sent 1% of the requests {figure(health.late_p99_ms)} ms late or more"
    return None


def _allow_connections(count: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if count + _SPARE_FILES > hard:
        raise EmbserveError(
            f"{count:,} connections need more than this process's {hard:,} open files: lower "
            "--concurrency or --max-connections, or raise `ulimit -n`"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count + _SPARE_FILES), hard))
    return count
