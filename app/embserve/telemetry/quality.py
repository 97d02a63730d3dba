"""Computes live model quality from predictions and labels, on a background thread."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from embserve import _native
from embserve.synchronized import Synchronized
from embserve.telemetry.tally import Floats, Tally

_WINDOW_SLICES = 10
_IDLE_SECONDS = 2
_OF_SCORES = "auc", "normalized_entropy", "calibration", "log_loss"


class _History:
    """Keeps a tally for each time slice of the sliding window, and one for all older slices."""

    def __init__(self, window_seconds: float) -> None:
        self._slice_seconds = window_seconds / _WINDOW_SLICES
        self._slices: dict[int, Tally] = defaultdict(Tally)
        self._earlier: list[Tally] = []  # Has at most one tally, created late because it is large.

    def add(self, columns: Floats, at: float) -> None:
        self._slices[self._advance(at)].add(*columns)

    def tally(self, window: bool, at: float) -> Tally:
        self._advance(at)
        return sum([*self._slices.values(), *([] if window else self._earlier)], Tally())

    def _advance(self, at: float) -> int:
        current = int(at / self._slice_seconds)
        for index in [index for index in self._slices if index < current - _WINDOW_SLICES]:
            self._earlier = [sum(self._earlier, self._slices.pop(index))]
        return current


_Job = tuple[Floats, float] | threading.Event


class _Backlog:
    """Counts the queued updates and their rows, so that the queue can limit both."""

    def __init__(self, most_updates: int, most_rows: int) -> None:
        self._most_updates, self._most_rows = most_updates, most_rows
        self.updates = self._rows = self.dropped = 0
        self.has_thread = False

    def admit(self, rows: int) -> bool:
        full = self.updates >= self._most_updates or self._rows + rows > self._most_rows
        if full and self.updates:
            self.dropped += 1
            return False
        self.updates += 1
        self._rows += rows
        return True

    def release(self, rows: int) -> None:
        self.updates -= 1
        self._rows -= rows


class QualityMetrics:
    """Computes AUC, normalized entropy, calibration and click rate on a background thread.

    All methods are thread-safe. `clock` returns seconds. Set it only to replay a past log.
    Without `has_scores`, the predictions mean nothing, and only the click rate is reported.
    """

    def __init__(
        self,
        window_seconds: float = 3600,
        *,
        max_queued_updates: int = 65_536,
        max_queued_rows: int = 1 << 21,
        clock: Callable[[], float] = time.monotonic,
        has_scores: bool = True,
    ) -> None:
        if not window_seconds > 0:
            raise ValueError("window_seconds must be positive")
        self.window_seconds = window_seconds
        self._clock, self._has_scores = clock, has_scores
        self._history = Synchronized(_History(window_seconds))
        self._backlog = Synchronized(_Backlog(max_queued_updates, max_queued_rows))
        self._jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()

    def update(
        self,
        predictions: ArrayLike | torch.Tensor,
        labels: ArrayLike | torch.Tensor,
        weights: ArrayLike | torch.Tensor | None = None,
    ) -> bool:
        """Queues a copy of probabilities and their labels, so the caller may reuse all three.

        Returns False if the queue was full: the update is then dropped, and counted in `dropped`.
        """
        columns = _clone(predictions, labels, weights)
        return self._backlog.with_lock(self._queue, columns, self._clock())

    def revise(
        self,
        predictions: ArrayLike,
        old: tuple[ArrayLike, ArrayLike],
        new: tuple[ArrayLike, ArrayLike],
        at: float,
    ) -> bool:
        """Replaces the labels and weights of an update that was made when the clock read `at`."""
        taken_back = _clone(predictions, *old) * [[1], [1], [-1]]
        columns = np.hstack([taken_back, _clone(predictions, *new)])
        return self._backlog.with_lock(self._queue, columns, at)

    def compute(self, *, window: bool = False) -> dict[str, Any]:
        """Waits for queued updates, and returns the metrics of all time or of the window."""
        metrics = self._tally(window).metrics()
        return metrics if self._has_scores else metrics | dict.fromkeys(_OF_SCORES)

    def counts(self, *, window: bool = False) -> dict[str, Any]:
        """Returns the sums behind `compute`, which can be added to other processes' sums."""
        return self._tally(window).counts()

    @property
    def dropped(self) -> int:
        return self._backlog.with_lock(lambda backlog: backlog.dropped)

    def _tally(self, window: bool) -> Tally:
        caught_up = threading.Event()
        self._backlog.with_lock(self._set_when_idle, caught_up)
        caught_up.wait()
        return self._history.with_lock(_History.tally, window, self._clock())

    def _queue(self, backlog: _Backlog, columns: Floats, at: float) -> bool:
        # The thread exits when idle, because a server keeps the metrics of old versions too.
        if not backlog.has_thread:
            threading.Thread(target=self._work, name="embserve-quality", daemon=True).start()
            backlog.has_thread = True
        if admitted := backlog.admit(columns.shape[1]):
            self._jobs.put((columns, at))
        return admitted

    def _set_when_idle(self, backlog: _Backlog, caught_up: threading.Event) -> None:
        if backlog.updates:
            self._jobs.put(caught_up)
        else:
            caught_up.set()

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._backlog.with_lock(self._retire_if_idle):
                    return
                continue
            if isinstance(job, threading.Event):
                job.set()
            else:
                self._history.with_lock(_History.add, *job)
                self._backlog.with_lock(_Backlog.release, job[0].shape[1])

    def _retire_if_idle(self, backlog: _Backlog) -> bool:
        backlog.has_thread = not self._jobs.empty()
        return not backlog.has_thread


def count_labels(quality: QualityMetrics, call: _native.Call) -> None:
    """Counts the labels that came with a request. Call it after taking the request's outputs.

    If the queue is full, the request stays unlabelled, so its labels can be resent as feedback.
    """
    if labelled := call.labelled_scores():
        scores, labels, weights = labelled
        if quality.update(scores, labels, weights or None):
            call.mark_labelled()


def _clone(*arguments: ArrayLike | torch.Tensor | None) -> Floats:
    """Copies predictions, labels and weights into the rows of one array, and checks the copy."""
    given = [np.ravel(_on_host(argument)) for argument in arguments if argument is not None]
    if len({len(values) for values in given}) > 1:
        sizes = " and ".join(str(len(values)) for values in given)
        raise ValueError(f"predictions, labels and weights must be equally many, not {sizes}")
    columns = np.ones((3, len(given[0])))
    np.stack(given, out=columns[: len(given)])
    lowest, highest = columns.min(axis=1, initial=0), columns.max(axis=1, initial=0)
    for index, (name, limit) in enumerate([("predictions", 1), ("labels", 1), ("weights", 1e39)]):
        if not (lowest[index] >= 0 and highest[index] <= limit):
            raise ValueError(f"{name} must lie between 0 and {limit}")
    return np.abs(columns, out=columns)  # A weight of -0.0 would take a row back.


def _on_host(values: ArrayLike | torch.Tensor) -> ArrayLike:
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
