"""Runs a whole load test: prepares the requests, runs the steps, and checks the thresholds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import cycle
from threading import Event

from embserve.errors import EmbserveError
from embserve.loadgen import bodies, stages
from embserve.loadgen.bodies import Body, Recording, Request
from embserve.loadgen.measure import Watcher, measure
from embserve.loadgen.results import Load, Results, Step, figure
from embserve.loadgen.scenario import ROUTE_NAMES, Scenario
from embserve.loadgen.search import PROBE, RateSearch
from embserve.loadgen.target import Target
from embserve.loadgen.workload import Workload

_USUAL_LOAD = Load(concurrency=8)
_WRONG_PLACE_OR_KEY = (401, 403, 404, 405)
_NO_ITEMS = re.compile(rb'\{"items": ?\[\]')


def infer_requests(target: Target, scenario: Scenario) -> Iterator[Request]:
    source = _source(target, scenario)
    if source.route != "infer":
        raise EmbserveError(
            "--input-data is for perf_analyzer, which can't call :recommend: give --no-recommend "
            "or a file of infer requests"
        )
    return source.requests()


def _source(target: Target, scenario: Scenario) -> Recording | Workload:
    if not scenario.requests:
        return Workload(target.metadata(), scenario)
    recording = Recording(scenario.requests)
    if scenario.route(recording.route) != recording.route:
        raise EmbserveError(
            f"{scenario.requests} holds requests for {ROUTE_NAMES[recording.route]}: leave out "
            + ("--recommend" if scenario.recommend else "--no-recommend")
        )
    return recording


class LoadTest:
    def __init__(self, target: Target, scenario: Scenario) -> None:
        """Prepares the requests and tries one, so that a mistake is found before any load."""
        source = _source(target, scenario)
        self._target, self._scenario = replace(target, route=source.route), scenario
        self._warnings: list[str] = []
        if isinstance(source, Recording):
            encoded = source.bodies(scenario.binary)
        else:
            encoded = [bodies.encode(request, scenario.binary) for request in source.requests()]
            self._warnings += source.warnings()
        self._try(encoded[0])
        self._requests = cycle([self._target.as_bytes(body) for body in encoded])

    def run(self, stop: Event, watch: Watcher) -> Results:
        """Runs the steps. If `stop` gets set, returns what has been measured so far."""
        scenario, started_at = self._scenario, datetime.now(UTC)
        loads = [Load(rate=rate) for rate in scenario.rate]
        loads += [Load(concurrency=count) for count in scenario.concurrency]
        search = None
        if scenario.sla_p99:
            first = loads[0] if loads else PROBE
            search = RateSearch(scenario.sla_p99, scenario.max_error_rate or 0, first)
        steps = []
        for load in iter(lambda: search.next, None) if search else loads or [_USUAL_LOAD]:
            steps.append(self._step(load, stop, watch))
            if stop.is_set():
                break
            if search:
                search.record(steps[-1])
        if len(steps) > 1 and not steps[-1].seconds:  # The last step was stopped during warm-up.
            steps.pop()
        return Results(
            url=self._target.url,
            model=scenario.model,
            route=self._target.route,
            started_at=started_at.isoformat(timespec="seconds"),
            scenario=scenario.settings_for(self._target.route),
            steps=steps,
            headline=(search and search.best) or steps[-1],
            sla=search.outcome() if search else None,
            interrupted=stop.is_set(),
            warnings=self._warnings + (_doubts(search) if search else []),
            failures=_failures(scenario, steps, search),
        )

    def _try(self, body: Body) -> None:
        path = self._target.route_path
        status, content = self._target.ask(path, body)
        # A replayed file may hold bad requests on purpose, and server errors are only counted.
        is_our_mistake = status in (400, 413, 415) and not self._scenario.requests
        if is_our_mistake or status in _WRONG_PLACE_OR_KEY or 300 <= status < 400:
            raise self._target.refusal(path, status, content)
        if _NO_ITEMS.match(content):
            self._warnings.append(
                "The first request got no items, so the test may measure little work: check the "
                "filter and the catalog."
            )

    def _step(self, load: Load, stop: Event, watch: Watcher) -> Step:
        # The totals include the warm-up, because a scrape under load would raise the tail latency.
        asked = replace(self._target, timeout=min(self._target.timeout, 2))
        before = stages.read_totals(asked)
        step = measure(self._target, self._requests, load, self._scenario, stop, watch)
        after = stages.read_totals(asked) if before else {}
        return replace(step, server_stages_ms=stages.mean_milliseconds(before, after))


def _doubts(search: RateSearch) -> list[str]:
    if search.outcome().limited:
        return ["The generator was the limit of the search: the server may hold a higher rate."]
    if search.best and not search.lowest_missed:
        return ["Every rate that was tried held: start the search from a higher --rate."]
    return []


def _failures(scenario: Scenario, steps: list[Step], search: RateSearch | None) -> list[str]:
    if search and not search.best:
        return [f"no rate that was tried held a p99 of {scenario.sla_p99:g} ms"]
    judged = [search.best] if search and search.best else steps
    return [f"at {step.load}, {miss}" for step in judged for miss in _misses(scenario, step)]


def _misses(scenario: Scenario, step: Step) -> Iterator[str]:
    if not step.answered:
        yield "no request was answered"
        return
    for name, most in ("p50", scenario.max_p50), ("p99", scenario.max_p99):
        if most and step.latency_ms[name] > most:
            yield f"the {name} of {figure(step.latency_ms[name])} ms is over --max-{name} {most:g}"
    if (most := scenario.max_error_rate) is not None and step.error_rate > most:
        yield f"the error rate of {step.error_rate:.3g} is over --max-error-rate {most:g}"
    if (least := scenario.min_throughput) and step.throughput < least:
        yield f"{figure(step.throughput)} answers a second are under --min-throughput {least:g}"
