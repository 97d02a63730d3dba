"""Records one step's counts and latencies, in memory that doesn't grow with rate or duration."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from hdrh.histogram import HdrHistogram

from embserve.loadgen.results import GeneratorHealth, Interval, Load, Step

PERCENTILES = (50, 75, 90, 95, 99, 99.9, 99.99)
_MOST_INTERVALS, _SHORTEST_INTERVAL = 60, 0.25
_LONGEST_MICROSECONDS = 3_600_000_000


class Latencies:
    """An HDR histogram, exact to three significant digits."""

    def __init__(self) -> None:
        self._histogram = HdrHistogram(1, _LONGEST_MICROSECONDS, 3)
        self._seconds = 0.0

    def record(self, seconds: float, count: int = 1) -> None:
        self._histogram.record_value(min(int(seconds * 1e6), _LONGEST_MICROSECONDS), count)
        self._seconds += seconds * count

    def add(self, other: "Latencies") -> None:
        if other._histogram.total_count:
            self._histogram.add(other._histogram)
            self._seconds += other._seconds

    def milliseconds(self, percentiles: Iterable[float]) -> dict[str, float]:
        histogram = self._histogram
        if not histogram.total_count:
            return {}
        found = histogram.get_percentile_to_value_dict(list(percentiles))
        microseconds = {
            "min": histogram.get_min_value(),
            "mean": round(self._seconds / histogram.total_count * 1e6),
            **{f"p{percentile:g}": value for percentile, value in found.items()},
            "max": histogram.get_max_value(),
        }
        return {name: value / 1e3 for name, value in microseconds.items()}


class Recorder:
    """Ignores the latencies and errors of warm-up requests, which are those due before `start`."""

    def __init__(self, duration: float, rows: Mapping[bytes, int] | None = None) -> None:
        """`rows` gives the number of rows in each request, if all of them are known."""
        count = min(_MOST_INTERVALS, math.ceil(duration / _SHORTEST_INTERVAL))
        self.start = self.end = math.inf
        self.answered = 0
        self._rows, self._answered_rows = rows or {}, 0
        self.errors: Counter[str] = Counter()
        self._messages: dict[str, str] = {}
        self._width = duration / count
        # There is one spare interval, because a time just before the end can round up to the end.
        self._latencies = [Latencies() for _ in range(count + 1)]
        self._arrived, self._failed = [0] * (count + 1), [0] * (count + 1)

    def answer(self, due: float, now: float, request: bytes = b"") -> None:
        if self.start <= now < self.end:
            self._arrived[int((now - self.start) / self._width)] += 1
        if due >= self.start:
            self.answered += 1
            if self._rows:
                self._answered_rows += self._rows[request]
            self._latencies[int((due - self.start) / self._width)].record(now - due)

    def error(
        self, due: float, kind: str, message: str, waited: float | None = None, count: int = 1
    ) -> None:
        """Counts failed requests. `waited` is recorded as the latency of an abandoned request.

        A refused request has no latency, or a server would look faster the more it refused.
        """
        if due >= self.start:
            interval = int((due - self.start) / self._width)
            self.errors[kind] += count
            self._messages.setdefault(kind, message)
            self._failed[interval] += count
            if waited is not None:
                self._latencies[interval].record(waited, count)

    def step(self, load: Load, generator: GeneratorHealth) -> Step:
        seconds, overall = max(0, self.end - self.start), Latencies()
        for latencies in self._latencies:
            overall.add(latencies)
        requests = self.answered + self.errors.total()
        return Step(
            load=load,
            seconds=round(seconds, 3),
            requests=requests,
            answered=self.answered,
            throughput=round(sum(self._arrived) / seconds, 3) if seconds else 0,
            error_rate=self.errors.total() / requests if requests else 0,
            errors=dict(self.errors.most_common()),
            error_messages=self._messages,
            latency_ms=overall.milliseconds(PERCENTILES),
            generator=generator,
            warnings=[],
            timeline=[self._interval(n, seconds) for n in range(round(seconds / self._width))],
            candidates_per_request=self._answered_rows / self.answered
            if self._answered_rows
            else None,
        )

    def _interval(self, index: int, seconds: float) -> Interval:
        start = index * self._width
        return Interval(
            start=round(start, 3),
            throughput=round(self._arrived[index] / min(self._width, seconds - start), 3),
            errors=self._failed[index],
            latency_ms=self._latencies[index].milliseconds((50, 99)),
        )
