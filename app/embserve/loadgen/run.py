"""Runs a whole load test: prepares the requests, runs the steps, and checks the thresholds."""

import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from threading import Event

from embserve.errors import EmbserveError, missing_extra
from embserve.loadgen import bodies, capacity, readings, wording
from embserve.loadgen.bodies import Body
from embserve.loadgen.bottleneck import find_bottleneck
from embserve.loadgen.measure import Watcher, measure
from embserve.loadgen.replay import Recording, is_prediction_log
from embserve.loadgen.results import Load, Results, Sent, Step, figure
from embserve.loadgen.scenario import Scenario
from embserve.loadgen.search import PROBE, RateSearch
from embserve.loadgen.target import Target
from embserve.loadgen.traffic import Traffic
from embserve.loadgen.vocabularies import Vocabularies
from embserve.loadgen.workload import HOW_TO_SEE_ENTRIES, Workload

_USUAL_LOAD = Load(concurrency=8)
_WRONG_PLACE_OR_KEY = (401, 403, 404, 405)
_NO_ITEMS = re.compile(rb'\{"items": ?\[\]')
# If the requests hold fewer rows than this in all, a CPU's cache can hold what they look up.
_ROWS_THAT_A_CACHE_HOLDS = 10_000


def input_data(
    target: Target, scenario: Scenario, vocabularies: Vocabularies
) -> tuple[str, list[str]]:
    """Returns the requests as perf_analyzer reads them, and the warnings about them."""
    if scenario.requests and is_prediction_log(scenario.requests):
        raise EmbserveError(
            "--input-data is for perf_analyzer, which can't call :predict: give a file of infer "
            "requests in place of the prediction log"
        )
    if scenario.requests:
        return bodies.as_input_data(Recording(scenario.requests, scenario).requests()), []
    workload = Workload(target.metadata(), scenario, vocabularies)
    if workload.route != "infer":
        raise EmbserveError(
            "--input-data is for perf_analyzer, which can't call :recommend: give --no-recommend "
            "or a file of infer requests"
        )
    return bodies.as_input_data(workload.requests()), workload.warnings()


class LoadTest:
    def __init__(self, target: Target, scenario: Scenario, vocabularies: Vocabularies) -> None:
        """Prepares the requests and tries each route, so that mistakes show before any load."""
        self._target, self._scenario = target, scenario
        self._asked = replace(target, timeout=min(target.timeout, 2))
        self._workload: Workload | None = None
        if scenario.requests:
            encoded, self._warnings = _replayed(scenario.requests, scenario, vocabularies)
        else:
            self._workload = made = Workload(target.metadata(), scenario, vocabularies)
            encoded = [bodies.encode(own, made.route, scenario.binary) for own in made.requests()]
            self._warnings = made.warnings()
        self._traffic = Traffic(target, encoded)
        for trials in self._traffic.trials:
            self._try(trials[len(trials) // 2])
        timed = map(target.latencies_ms, self._traffic.trials)
        self._lone_ms = max((median(own) for own in timed if own), default=None)
        self._version, self._host = readings.read_host(self._asked)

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
        # A step that was stopped is left out if it measured nothing, or if a search never saw it.
        if len(steps) > 1 and stop.is_set() and (search or not steps[-1].seconds):
            steps.pop()
        if (version := readings.read_host(self._asked)[0]) not in (None, self._version):
            self._warnings.append(f"The server changed to version {version} during the test.")
        results = self._results(steps, search, started_at, stop.is_set())
        return replace(results, warnings=results.warnings + wording.warnings(results))

    def _results(
        self, steps: list[Step], search: RateSearch | None, started_at: datetime, interrupted: bool
    ) -> Results:
        scenario, traffic, target_rate = self._scenario, self._traffic, self._scenario.target_rate
        steps = capacity.judge(steps, scenario, self._lone_ms)
        best = capacity.best_of(steps, scenario)
        held = capacity.sustained(steps, best) if best else None
        # The lightest saturated step shows what fills up first, before a backlog strains the rest.
        beyond = [s for s in steps if s.saturated and s.load.size > (best.load.size if best else 0)]
        limit = min(beyond, key=lambda step: step.load.size, default=best)
        found = None
        if limit:
            only_a_goal = capacity.missed_only_a_goal(limit, scenario)
            found = find_bottleneck(limit, self._host, scenario.max_connections, only_a_goal)
        drawn = self._workload.drawn(traffic.sent) if self._workload else {}
        sent = traffic.describe(str(scenario.requests) if scenario.requests else None, drawn)
        return Results(
            sustained=held,
            sustained_rule=capacity.rule(scenario),
            bottleneck=found,
            replicas=capacity.replicas(target_rate, held.rate) if target_rate and held else None,
            url=self._target.url,
            model=scenario.model,
            model_version=self._version,
            server=self._host,
            route="mixed" if len(traffic.routes) > 1 else next(iter(traffic.routes)),
            workload=sent,
            started_at=started_at.isoformat(timespec="seconds"),
            scenario=scenario.settings_for(traffic.routes),
            steps=steps,
            sla=search.outcome() if search else None,
            interrupted=interrupted,
            warnings=self._warnings + _repeats(sent) + (_doubts(search) if search else []),
            failures=_failures(scenario, steps, search),
        )

    def _try(self, body: Body) -> None:
        path = self._target.path_of(body.route)
        status, content = self._target.ask(path, body)
        if status == 400 and self._workload and (hidden := self._workload.named("hidden")):
            raise EmbserveError(
                f"the server hides the vocabulary of {hidden}, and refused made-up values: "
                f"{HOW_TO_SEE_ENTRIES} ({self._target.refusal(path, status, content)})"
            )
        # A replayed file may hold bad requests on purpose, and server errors are only counted.
        is_our_mistake = status in (400, 413, 415) and self._workload
        if is_our_mistake or status in _WRONG_PLACE_OR_KEY or 300 <= status < 400:
            raise self._target.refusal(path, status, content)
        if _NO_ITEMS.match(content):
            self._warnings.append(
                "A trial request got no items, so the test may measure little work: check the "
                "filter and the catalog."
            )

    def _step(self, load: Load, stop: Event, watch: Watcher) -> Step:
        # The totals include the warm-up, because a scrape under load would raise the tail latency.
        traffic = self._traffic
        before = readings.read_totals(self._asked)
        step = measure(
            self._target, traffic.requests, load, self._scenario, stop, watch, traffic.rows
        )
        gains = readings.Gains(before, readings.read_totals(self._asked) if before else {})
        each = step.candidates_per_request or gains.candidates()
        return replace(
            step,
            server_stages_ms=gains.stages_ms(traffic.routes),
            server_busy=gains.busy(step.whole_seconds, self._host),
            candidates_per_request=each and round(each, 3),
            candidates_per_second=each and round(each * step.throughput, 3),
        )


def _replayed(
    path: Path, scenario: Scenario, vocabularies: Vocabularies
) -> tuple[list[Body], list[str]]:
    """Returns the recorded requests, and the warnings about them."""
    if not is_prediction_log(path):
        return Recording(path, scenario).bodies(), []
    if not find_spec("pyarrow"):
        raise EmbserveError(missing_extra("Replaying a prediction log", "experiments"))
    from embserve.loadgen.logged import LoggedRequests

    logged = LoggedRequests(path, scenario)
    return logged.bodies(vocabularies.domains().key), logged.warnings()


def _repeats(sent: Sent) -> list[str]:
    is_small = sent.bodies * (sent.rows.mean if sent.rows else 1) < _ROWS_THAT_A_CACHE_HOLDS
    is_partial = sent.file or any(2 * own.distinct < own.of for own in sent.values.values())
    if not (is_small and is_partial and sent.sent > 2 * sent.bodies):
        return []
    advice = "replay more requests" if sent.file else "raise --distinct"
    return [f"The test repeated a few requests, so it may measure the cache: {advice}."]


def _doubts(search: RateSearch) -> list[str]:
    if search.outcome().limited:
        return ["The tester was the limit of the search: the server may hold a higher rate."]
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
