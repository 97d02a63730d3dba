"""The requests of a test, which are sent in a cycle, and the count of what was really sent."""

from collections import Counter
from collections.abc import Iterator
from itertools import cycle

from embserve.loadgen.bodies import Body
from embserve.loadgen.results import Drawn, Rows, Sent
from embserve.loadgen.scenario import Route
from embserve.loadgen.target import Target

TIMED_TRIALS = 5


class Traffic:
    def __init__(self, target: Target, bodies: list[Body]) -> None:
        self.count, self.sent = len(bodies), 0
        self.routes: dict[Route, int] = dict(Counter(body.route for body in bodies))
        # These bodies are sent before the load. Each route has a list, in order of size.
        self.trials = [_spread([b for b in bodies if b.route == route]) for route in self.routes]
        self._rows = [body.rows for body in bodies]
        requests = [target.as_bytes(body) for body in bodies]
        self.requests = self._counted(requests)
        pairs = zip(requests, self._rows, strict=True)
        self.rows = None if None in self._rows else {own: rows or 0 for own, rows in pairs}

    def describe(self, file: str | None, drawn: dict[str, Drawn]) -> Sent:
        known = [rows for rows in self._rows if rows is not None]
        rows = Rows(min(known), round(sum(known) / len(known), 3), max(known)) if known else None
        return Sent(file, self.count, self.routes, self.sent, rows, drawn)

    def _counted(self, requests: list[bytes]) -> Iterator[bytes]:
        for request in cycle(requests):
            self.sent += 1
            yield request


def _spread(bodies: list[Body]) -> list[Body]:
    """Picks bodies at even steps from small to large. The middle one has the median size."""
    by_size = sorted(bodies, key=lambda body: len(body.content))
    return [
        by_size[(len(bodies) - 1) * n // (TIMED_TRIALS + 1)] for n in range(1, TIMED_TRIALS + 1)
    ]
