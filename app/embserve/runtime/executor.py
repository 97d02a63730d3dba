"""Runs batches on a runner, and confines a failure to the request that caused it."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from embserve import _native
from embserve.errors import BadIndexError, RequestError, failure_of, first_line
from embserve.limits import Limits
from embserve.runtime.health import Health
from embserve.runtime.runners.base import Runner
from embserve.telemetry.failures import FailureLog

_failures = FailureLog("embserve.model")


@dataclass(eq=False)
class Executor:
    """Runs the batches of one loaded version. Any thread may use it."""

    name: str
    version: str
    runner: Runner
    limits: Limits
    health: Health
    indexed_by_weights: Set[str]  # The nodes in which a bad index is the model's own fault.

    def new_queue(self) -> _native.Queue:
        limits = self.limits
        return _native.Queue(
            *(limits.max_batch_rows, limits.max_batch_ids),
            *(limits.max_queue_rows, limits.max_queue_ids),
            self.runner.repeats_shared_rows,
        )

    def run(self, batch: _native.Batch) -> list[int]:
        """Finishes the batch, even on an error. Returns the tickets of the requests that ended."""
        try:
            return self.runner.run(batch)
        except Exception as error:
            if batch.piece_count == 1:
                refusal = self._refusal_for(error)
                return batch.fail(str(refusal), refusal.kind)
        # Each request runs again alone, so that only the request at fault fails.
        return [ticket for i in range(batch.piece_count) for ticket in self.run(batch.piece(i))]

    def run_alone(self, call: _native.Call) -> None:
        """Runs one request on this thread, in pieces if it is larger than a batch."""
        if call.rows:
            queue = self.new_queue()
            queue.push(call, 0)
            while (batch := queue.take()) and not self.run(batch):
                pass

    def run_together(self, calls: Sequence[_native.Call]) -> None:
        """Runs requests on this thread, in as few batches as they fit in."""
        queue = self.new_queue()
        for call in calls:
            while not queue.push(call, 0):
                self._drain(queue)
        self._drain(queue)

    def _drain(self, queue: _native.Queue) -> None:
        while batch := queue.take():
            self.run(batch)

    def _refusal_for(self, error: Exception) -> RequestError:
        """Returns what the caller is told about a request that failed in a batch of its own."""
        if isinstance(error, RequestError):  # A shard failed, so the model is not at fault.
            return error
        self.health.suspect, problem = True, first_line(error)
        if (
            isinstance(error, BadIndexError)
            and error.node not in self.indexed_by_weights
            and not self.health.probe_failure
        ):
            return RequestError(f"an input is too long or too large for what it indexes: {problem}")
        refusal = failure_of(error, f"model {self.name!r} failed: {problem}")
        _failures.write("a batch failed", refusal, error, model=self.name, version=self.version)
        return refusal
