"""One loaded version, joined to the native code that takes its requests."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from embserve import _native
from embserve.runtime.loader import Opened
from embserve.serving.helper import Helper
from embserve.telemetry.quality import QualityMetrics

if TYPE_CHECKING:  # The log needs an extra.
    from embserve.experiments.log.prediction_log import PredictionLog

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Terms:
    """How each version may use the server's workers."""

    commons: _native.Commons
    workers: int  # How many of its batches may run at once.
    most_open: int
    longest_wait_seconds: float
    runs_on_port: bool  # Whether the thread that receives requests runs brief batches itself.
    log: "PredictionLog | None"


class Served:
    def __init__(self, opened: Opened, quality: QualityMetrics, terms: Terms) -> None:
        self.name, self.version, self.quality = opened.engine.name, opened.engine.version, quality
        self.engine, self.updater = opened.engine, opened.updater
        self.recommender, self.items = opened.recommender, opened.items
        self.stamp, self.identity, self.workers = opened.stamp, opened.identity, terms.workers
        if self.updater.progress.last:  # The loader's checks ran before the updates were applied.
            self.engine.check_health()
        self.native = _native.Version(
            *(terms.commons, self.engine.stats, self.engine.executor.new_queue()),
            *(terms.workers, terms.most_open, terms.longest_wait_seconds),
            *(self.recommender.most_jobs, terms.runs_on_port, self._log_forms(terms.log)),
        )

    @property
    def trouble(self) -> str:
        stalled = self.updater.progress.stalled or self.items.progress.stalled
        return self.engine.health.failure or stalled

    def catch_up(self) -> None:
        self.updater.catch_up()
        self.items.catch_up()

    def tend(self) -> None:
        """Applies new updates, and does whatever else is due. That may take seconds."""
        self.catch_up()
        self.items.tidy()
        # An unready model gets no traffic, so only this check can show that it has recovered.
        for engine in {self.engine, self.recommender.stages.query or self.engine}:
            if engine.health.failure or engine.health.suspect:
                engine.check_health()

    def start(self) -> None:
        """Call it before any request is routed here."""
        helper = Helper(self.engine, self.recommender, self.quality)
        self.updater.pause = self.recommender.pause = partial(_paused, self.native, helper)
        _hand_over(self.native, helper)

    def stop(self) -> None:
        """Waits for the version's requests to end. Call it once no more are routed here."""
        while self.native.open:
            time.sleep(_POLL_SECONDS)
        self.native.pause(False)  # A batch may still be running for callers that have left.
        self.native.free_means()

    def _log_forms(self, log: "PredictionLog | None") -> list[_native.LogForm]:
        """Returns the forms of inferences and of recommendations, if predictions are logged."""
        if not log:
            return []
        stages = self.recommender.stages
        ranker, query = (
            own.decoder.schema if own else None for own in (stages.ranker, stages.query)
        )
        inference = _native.LogForm(self.engine.decoder.schema, None, False, log.queue)
        recommendation = _native.LogForm(ranker, query, True, log.queue)
        # The log's next file then has this version's columns, whether or not it gets requests.
        log.columns.enter(inference)
        if self.recommender.corpus:
            log.columns.enter(recommendation)
        return [inference, recommendation]


@contextmanager
def _paused(version: _native.Version, helper: Helper, changes_ids: bool) -> Iterator[None]:
    version.pause(changes_ids)
    try:
        try:
            yield
        finally:
            _hand_over(version, helper)
    finally:
        version.resume()


def _hand_over(version: _native.Version, helper: Helper) -> None:
    """Tells native code of the engine's decoder and runner, which an update may have replaced."""
    decoder = helper.engine.decoder
    version.use(
        schema=decoder.schema,
        catalog=decoder.catalog,
        growth=decoder.growth,
        has_ids_stage=decoder.ids_stage is not None,
        ids_program=decoder.ids_stage.program if decoder.ids_stage else None,
        pipeline=helper.engine.executor.runner.native,
        helper=helper,
    )
