"""One loaded version, with the threads that run its batches and apply its updates."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

from embserve.runtime.loader import Opened
from embserve.serving.batcher import Batcher, JobBatcher
from embserve.serving.gate import Gate
from embserve.telemetry.quality import QualityMetrics

_POLL_SECONDS = 0.025
_TROUBLED_POLL_SECONDS = 1.0
# These threads are few, because each may hold a decompressed body that the budget hasn't counted.
_CODEC_THREADS = 2


class Served:
    def __init__(
        self, opened: Opened, quality: QualityMetrics, workers: int, runs_on_loop: bool
    ) -> None:
        self.name, self.version, self.quality = opened.engine.name, opened.engine.version, quality
        self.engine, self.updater = opened.engine, opened.updater
        self.recommender, self.items = opened.recommender, opened.items
        self.stamp, self.identity = opened.stamp, opened.identity
        if self.updater.progress.last:  # The loader's checks ran before the updates were applied.
            self.engine.check_health()
        self.batcher = Batcher(self.engine, workers, runs_on_loop)
        self.job_batcher = JobBatcher(self.engine, self.recommender, workers)
        # Each version has its own pool, so that one model's large bodies don't delay another's.
        self.codec = ThreadPoolExecutor(_CODEC_THREADS, thread_name_prefix="embserve-codec")
        # Counts the admitted requests that haven't ended. Only the event loop may use it.
        self.open = 0
        self._stopping = threading.Event()
        self.gate = Gate(self._stopping)
        self._follower = threading.Thread(target=self._follow, name="embserve-updates", daemon=True)

    @property
    def trouble(self) -> str:
        stalled = self.updater.progress.stalled or self.items.progress.stalled
        return self.engine.health.failure or stalled

    def catch_up(self) -> None:
        self.updater.catch_up()
        self.items.catch_up()

    def start(self) -> None:
        """Starts the threads. Call it on the event loop."""
        self.gate.start()
        pause = partial(_paused, self.gate, self.batcher, self.job_batcher)
        self.updater.pause = self.recommender.pause = pause
        self.batcher.start()
        self._follower.start()

    def stop(self) -> None:
        """Stops the threads, after the queued requests have run."""
        self._stopping.set()
        self._follower.join()
        self.batcher.stop()
        self.job_batcher.stop()
        self.codec.shutdown()

    def _follow(self) -> None:
        while not self._stopping.wait(_TROUBLED_POLL_SECONDS if self.trouble else _POLL_SECONDS):
            self.catch_up()
            self.items.tidy()
            # An unready model gets no traffic, so only this check can show that it has recovered.
            for engine in {self.engine, self.recommender.stages.query or self.engine}:
                if engine.health.failure or engine.health.suspect:
                    engine.check_health()


@contextmanager
def _paused(gate: Gate, batcher: Batcher, jobs: Batcher, changes_ids: bool) -> Iterator[None]:
    with gate.shut() if changes_ids else nullcontext(), batcher.paused(), jobs.paused():
        yield
