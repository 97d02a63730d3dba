"""A running server's prediction log: its queue, and the two threads that write it."""

import logging
import threading
import time
from collections.abc import Collection
from pathlib import Path

from embserve import _native
from embserve.experiments.log.columns import Columns
from embserve.experiments.log.folder import LogFolder
from embserve.experiments.log.format import PREDICTIONS
from embserve.experiments.log.journal import Journal
from embserve.experiments.log.writer import PredictionWriter

_log = logging.getLogger("embserve.experiments")
# The rest of --log-flush-seconds is left for writing the file.
_SHARE_FOR_WAITING = 0.8
_SECONDS_TO_STOP = 10


class PredictionLog:
    """Any thread may use it. Feedback has its own thread, and never waits for predictions."""

    def __init__(
        self,
        path: Path,
        *,
        sample: float,
        omitted: Collection[str],
        flush_seconds: float,
        most_bytes: int | None,
        queue_bytes: int,
    ) -> None:
        self.folder, self.columns = LogFolder(path, most_bytes), Columns(path / PREDICTIONS)
        self.queue = _native.LogQueue(queue_bytes, sample, list(omitted))
        seconds = flush_seconds * _SHARE_FOR_WAITING
        self.journal = Journal(self.folder, seconds)
        self._writer = PredictionWriter(
            self.folder, self.queue, self.columns, self.journal, seconds
        )
        self._threads = [
            threading.Thread(target=job.run, name=f"embserve-{name}", daemon=True)
            for name, job in (("predictions", self._writer), ("feedback", self.journal))
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Writes all that is waiting. Call it after the last reply."""
        deadline = time.monotonic() + _SECONDS_TO_STOP
        # The writer ends first, because it passes the requests' own labels to the journal.
        for thread, close in zip(
            self._threads, (self.queue.close, self.journal.close), strict=True
        ):
            close()
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in self._threads):
            _log.error("the disk is too slow, so the last predictions are dropped")

    def dropped(self) -> dict[str, int]:
        """Returns the number of requests that were sampled but lost, by the reason."""
        return {"queue": self.queue.dropped, "disk": self._writer.dropped}
