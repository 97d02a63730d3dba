"""Searches for the highest rate that meets a p99 latency goal. The caller runs the steps."""

import math

from embserve.loadgen.results import Load, Sla, Step

# The default first step: a closed loop that keeps the server busy, to estimate its capacity.
PROBE = Load(concurrency=32)

_MOST_STEPS = 12
_PRECISION = 1.05
_FIRST_PART_OF_CAPACITY = 0.8
KEEPING_UP = 0.95
_FEWEST_REQUESTS = 10


class RateSearch:
    def __init__(self, p99_ms: float, most_errors: float = 0, first: Load = PROBE) -> None:
        self.best: Step | None = None  # The step with the highest rate that met the goal.
        self.lowest_missed: Step | None = None
        self.next: Load | None = first
        self._p99_ms, self._most_errors = p99_ms, most_errors
        self._steps = 0

    def record(self, step: Step) -> None:
        """Takes the result of running `next`, and sets `next` to the following load or to None."""
        self._steps += 1
        if step.load.rate is None:
            rate = step.throughput * _FIRST_PART_OF_CAPACITY
            self.next = Load(rate=_rounded(rate)) if rate else None
            return
        if self._holds(step):
            self.best = step
        else:
            self.lowest_missed = step
        held, missed = _rate(self.best), _rate(self.lowest_missed)
        rate = math.sqrt(held * missed) if held and missed else held * 1.5 or missed / 2
        is_over = (
            self._steps >= _MOST_STEPS
            or 0 < missed <= held * _PRECISION
            or (not held and rate * step.seconds < _FEWEST_REQUESTS)
        )
        self.next = None if is_over else Load(rate=_rounded(rate))

    def outcome(self) -> Sla:
        limited = bool(self.lowest_missed and self.lowest_missed.generator.limited)
        return Sla(self._p99_ms, _rate(self.best) or None, limited)

    def _holds(self, step: Step) -> bool:
        return bool(
            step.answered
            and step.latency_ms["p99"] <= self._p99_ms
            and step.error_rate <= self._most_errors
            and keeps_up(step)
        )


def keeps_up(step: Step) -> bool:
    """Whether no backlog built up. A short step can meet a loose p99 while a backlog grows."""
    on_their_way = _rate(step) * step.latency_ms["min"] / 1e3
    return step.throughput * step.seconds + on_their_way + 1 >= KEEPING_UP * step.answered


def _rate(step: Step | None) -> float:
    return (step and step.load.rate) or 0


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
