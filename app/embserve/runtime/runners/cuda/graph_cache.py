"""Decides which shapes of batch get a CUDA graph, and which graphs are kept."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

# A capture costs about as much as two runs without a graph. Waiting for a shape to come back
# therefore bounds the waste if shapes seldom repeat.
RUNS_BEFORE_CAPTURE = 3
MOST_GRAPHS = 128
_MOST_COUNTED = 4096


class GraphCache(Generic[T]):
    """Keeps the most recently used graphs of one lane, by the shape of their batch."""

    def __init__(self) -> None:
        self._graphs: OrderedDict[Hashable, T | None] = OrderedDict()
        self._runs: Counter[Hashable] = Counter()

    def get(self, shape: Hashable) -> T | None:
        if shape not in self._graphs:
            return None
        self._graphs.move_to_end(shape)
        return self._graphs[shape]

    def count_run(self, shape: Hashable) -> bool:
        """Counts a batch that ran without a graph, and returns whether to capture one now."""
        if shape in self._graphs:
            return False
        if len(self._runs) >= _MOST_COUNTED:
            self._runs.clear()
        self._runs[shape] += 1
        return self._runs[shape] >= RUNS_BEFORE_CAPTURE

    def put(self, shape: Hashable, graph: T | None) -> None:
        """None records that the shape can't be captured, so that it isn't tried for every batch."""
        del self._runs[shape]
        self._graphs[shape] = graph
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)

    def clear(self) -> None:
        self._graphs.clear()
