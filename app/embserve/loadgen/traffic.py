"""The requests of a test, which are sent in a cycle, and the count of what was really sent."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, cycle

from embserve.loadgen.bodies import Body
from embserve.loadgen.results import Drawn, Rows, Sent
from embserve.loadgen.scenario import Route
from embserve.loadgen.target import Target


class Traffic:
    def __init__(self, target: Target, bodies: list[Body]) -> None:
        self.count, self.sent = len(bodies), 0
        self.routes: dict[Route, int] = dict(Counter(body.route for body in bodies))
        # Each route's body of the median size, to try before the load.
        self.trials = [_median([b for b in bodies if b.route == route]) for route in self.routes]
        self._rows = [body.rows for body in bodies]
        self._rows_before = [0, *accumulate(rows or 0 for rows in self._rows)]
        self.requests = self._counted([target.as_bytes(body) for body in bodies])

    def mean_rows(self, first: int) -> float | None:
        """Averages the requests sent since `sent` was `first`, if every body states its rows."""
        if None in self._rows or self.sent == first:
            return None
        return (self._rows_in_first(self.sent) - self._rows_in_first(first)) / (self.sent - first)

    def describe(self, file: str | None, drawn: dict[str, Drawn]) -> Sent:
        known = [rows for rows in self._rows if rows is not None]
        rows = Rows(min(known), round(sum(known) / len(known), 3), max(known)) if known else None
        return Sent(file, self.count, self.routes, self.sent, rows, drawn)

    def _rows_in_first(self, requests: int) -> int:
        cycles, rest = divmod(requests, self.count)
        return cycles * self._rows_before[-1] + self._rows_before[rest]

    def _counted(self, requests: list[bytes]) -> Iterator[bytes]:
        for request in cycle(requests):
            self.sent += 1
            yield request


def _median(bodies: list[Body]) -> Body:
    return sorted(bodies, key=lambda body: len(body.content))[(len(bodies) - 1) // 2]
