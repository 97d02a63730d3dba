"""Decides which steps the server sustained, and how many replicas a given rate needs."""

import math
import re
from dataclasses import replace

from embserve.loadgen.results import Replicas, Step, Sustained, figure
from embserve.loadgen.scenario import Scenario
from embserve.loadgen.search import KEEPING_UP, keeps_up

_MOST_SLOWDOWN = 10
_USUAL_ERROR_RATE = 0.001
_LEAST_GAIN = 1.05
_UTILIZATION, _SPARES = 0.7, 1
# These statuses blame the request, whatever the load. A 408 or a 429 blames the load.
_BAD_REQUEST = re.compile(r"HTTP 4(?!08|29)")


def rule(scenario: Scenario) -> str:
    if scenario.sla_p99:
        latency = f"its p99 is within {scenario.sla_p99:g} ms"
    else:
        latency = f"its median is within {_MOST_SLOWDOWN} times the median at light load"
    goals = [f", its {name} is within {most:g} ms" for name, most in _thresholds(scenario).items()]
    excused = "" if scenario.sla_p99 else ", not counting invalid ones"
    closed = f" More connections must also add {_LEAST_GAIN - 1:.0%} to the throughput."
    return (
        f"A step is sustained if {latency}{''.join(goals)}, at least {KEEPING_UP:.0%} of its "
        f"answers arrive before it ends, and at most {_most_errors(scenario) * 100:g}% of its "
        f"requests fail{excused}.{closed * (len(scenario.concurrency) > 1)}"
    )


def judge(steps: list[Step], scenario: Scenario, lone_ms: float | None) -> list[Step]:
    """Marks the saturated steps. `lone_ms` is the median latency before any load, if known."""
    lightest = min(steps, key=lambda step: step.load.size)
    light_ms = lone_ms or lightest.latency_ms.get("p50", math.inf)
    judged = [_marked(step, _strain(step, scenario, light_ms)) for step in steps]
    if scenario.sla_p99 or not (best := best_of(judged, scenario)) or best.load.rate:
        return judged
    flat = f"the throughput was less than {_LEAST_GAIN - 1:.0%} above that at {best.load}"
    return [
        _marked(step, step.saturation or flat) if step.load.size > best.load.size else step
        for step in judged
    ]


def best_of(steps: list[Step], scenario: Scenario) -> Step | None:
    """Returns the judged step with the highest sustained rate."""
    held = [s for s in steps if s.answered and not s.saturated and is_judged(s, scenario)]
    # A closed loop has no rate if all of its answers arrived after it ended.
    held = [step for step in held if step.load.rate or step.throughput]
    if not held or held[0].load.rate:
        return max(held, key=lambda step: step.load.size, default=None)
    enough = max(step.throughput for step in held) / _LEAST_GAIN
    return min((s for s in held if s.throughput >= enough), key=lambda step: step.load.size)


def is_judged(step: Step, scenario: Scenario) -> bool:
    """A search's closed loop only finds a rate to start from."""
    return bool(step.requests and (step.load.rate or not scenario.sla_p99))


def missed_only_a_goal(step: Step, scenario: Scenario) -> bool:
    """Whether the judged step kept up, and was marked saturated for missing a latency goal."""
    return bool(step.answered and step.saturated) and step.saturation == _miss(step, scenario)


def sustained(steps: list[Step], best: Step) -> Sustained:
    # An open loop's throughput differs from its rate only by the chance of the arrival times.
    rate = best.load.rate * (1 - best.error_rate) if best.load.rate else best.throughput
    each = best.candidates_per_request
    return Sustained(
        rate=round(rate, 3),
        candidates_per_second=None if each is None else round(rate * each, 3),
        load=best.load,
        latency_ms=best.latency_ms,
        step=steps.index(best),
    )


def replicas(target_rate: float, rate: float) -> Replicas:
    count = math.ceil(round(target_rate / (_UTILIZATION * rate), 9)) + _SPARES
    return Replicas(count, target_rate, rate, _UTILIZATION, _SPARES)


def _marked(step: Step, reason: str | None) -> Step:
    return replace(step, saturated=bool(reason), saturation=reason)


def _thresholds(scenario: Scenario) -> dict[str, float]:
    """A search checks its best step against the thresholds only afterwards."""
    named = {"p50": scenario.max_p50, "p99": scenario.max_p99}
    return {name: most for name, most in named.items() if most and not scenario.sla_p99}


def _most_errors(scenario: Scenario) -> float:
    usual = 0 if scenario.sla_p99 else _USUAL_ERROR_RATE
    return usual if scenario.max_error_rate is None else scenario.max_error_rate


def _miss(step: Step, scenario: Scenario) -> str | None:
    goals = {"p99": scenario.sla_p99} if scenario.sla_p99 else _thresholds(scenario)
    for name, most in goals.items():
        if step.latency_ms[name] > most:
            return f"the {name} of {figure(step.latency_ms[name])} ms was over {most:g} ms"
    return None


def _strain(step: Step, scenario: Scenario, light_ms: float) -> str | None:
    """Returns why the server didn't sustain the step, or None."""
    if not is_judged(step, scenario):
        return None
    failed = sum(n for k, n in step.errors.items() if scenario.sla_p99 or not _BAD_REQUEST.match(k))
    if failed / step.requests > _most_errors(scenario):
        return f"{figure(failed / step.requests * 100)}% of the requests failed"
    if not step.answered:
        return None
    if step.load.rate and not keeps_up(step):
        return f"only {figure(step.throughput)} requests a second were answered"
    if miss := _miss(step, scenario):
        return miss
    if not scenario.sla_p99 and (median := step.latency_ms["p50"]) > _MOST_SLOWDOWN * light_ms:
        return (
            f"the median of {figure(median)} ms was {figure(median / light_ms)} times the "
            f"{figure(light_ms)} ms at light load"
        )
    return None
