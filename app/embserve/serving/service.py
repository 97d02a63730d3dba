"""The state of a running server, apart from its transports. `launch.py` builds it."""

import asyncio
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

from embserve import _native
from embserve.machine import wake_without_interrupting
from embserve.serving.caller import caller_left
from embserve.serving.feedback import FeedbackDesk
from embserve.serving.repository import Repository
from embserve.serving.scoreboard import Scoreboard
from embserve.serving.served import Served
from embserve.serving.workers import Workers
from embserve.telemetry.metrics import Scrape

if TYPE_CHECKING:  # The log needs an extra.
    from embserve.experiments.log.prediction_log import PredictionLog

DRAINING = "the server is shutting down"


@dataclass
class FrontCounts:
    """What is known of the processes that speak HTTP and gRPC. Only the event loop changes it."""

    processes: set[int] = field(default_factory=set)
    restarts: int = 0
    busy_seconds: float = 0


class Service(Collector):
    def __init__(
        self,
        repository: Repository,
        workers: Workers,
        scoreboard: Scoreboard,
        stores: _native.Stores,
        log: "PredictionLog | None",
    ) -> None:
        self.repository, self.workers = repository, workers
        self.scoreboard, self.stores, self.log = scoreboard, stores, log
        self.feedback = FeedbackDesk(stores, scoreboard, log.journal if log else None)
        self.front = FrontCounts()
        self.metrics = CollectorRegistry()
        self.metrics.register(self)
        ProcessCollector(registry=self.metrics)
        self.draining = False
        self.loading: asyncio.Task[None] | None = None  # The first load, until it has succeeded.

    def start(self) -> asyncio.Task[None]:
        """Begins to load every model, and returns that load. Call it on the event loop."""
        self.workers.start()
        self.loading = asyncio.create_task(self._load())
        return self.loading

    async def stop(self) -> None:
        """Call it after every link has been abandoned."""
        if self.loading:
            await asyncio.wait([self.loading])
        await self.repository.stop()
        self.workers.stop()

    @contextmanager
    def new_link(self) -> Iterator[tuple[_native.LinkFiles, _native.Port]]:
        """Yields a link's files and the engine's end. The files close when the block ends."""
        files = _native.LinkFiles.create()
        try:
            yield files, _native.Port(self.workers.commons, self.repository.routes, files)
        finally:
            for descriptor in files.descriptors:
                os.close(descriptor)

    def serve_link(self, port: _native.Port) -> None:
        """Takes a link's requests on this thread, until the port is stopped."""
        wake_without_interrupting()
        try:
            port.serve()
        finally:
            self.abandon_link(port)

    def abandon_link(self, port: _native.Port) -> None:
        """Ends a link's open requests, as if their callers had left."""
        port.abandon((error := caller_left()).status, error.kind)

    def problems(self) -> list[str]:
        """Returns the reasons why the server isn't ready."""
        return [DRAINING] if self.draining else self.repository.problems()

    def collect(self) -> Iterable[Metric]:
        """Returns the server's metrics. Each scrape calls it, off the event loop."""
        scrape = Scrape()
        # Quality comes first because it may wait, and the loops below keep versions in memory.
        # It includes retired versions, which may still be getting feedback.
        qualities = {(s.name, s.version): s.quality for s in self.scoreboard.with_feedback()}
        qualities |= {(s.name, s.version): s.quality for s in self.repository.all_served()}
        for (name, version), quality in qualities.items():
            scrape.add_quality(quality, model=name, version=version)
        scrape.add("loading", int(self.loading is not None))
        scrape.add("ready", int(not self.problems()))
        scrape.add("request_contexts_open", self.stores.open_contexts())
        scrape.add("feedback_waiting_bytes", self.stores.prediction_bytes())
        scrape.add("inflight_bytes", self.workers.commons.held_bytes)
        scrape.add("event_loop_busy_seconds", self.front.busy_seconds)
        scrape.add("http_workers", len(self.front.processes))
        scrape.add("http_worker_restarts", self.front.restarts)
        scrape.add("log_dropped_records", _native.dropped_log_records())
        scrape.add("feedback_refused", self.feedback.refused)
        if self.log:
            for reason, count in self.log.dropped().items():
                scrape.add("prediction_log_dropped", count, reason=reason)
            for folder, count in self.log.folder.rows().items():
                scrape.add("prediction_log_rows", count, folder=folder)
        for status, count in self.repository.routes.unrouted.totals().requests_by_status.items():
            scrape.add("requests", count, model="", version="", status=str(status))
        for name, holding in self.repository.models.items():
            scrape.add("model_load_failures", holding.load_failures, model=name)
            if not (holding.default or holding.unloaded):
                scrape.add("model_ready", 0, model=name, version="")
            for number, share in holding.split.shares.items() if holding.split else ():
                arm = {"model": name, "version": str(number)}
                scrape.add("split_percent", share, **arm)
                scrape.add("split_arm_failed", int(number in holding.stand_ins), **arm)
        for served in self.repository.all_served():
            _add_version(scrape, served)
        return scrape.families.values()

    async def _load(self) -> None:
        await self.repository.start()
        self.loading = None


def _add_version(scrape: Scrape, served: Served) -> None:
    engine, progress = served.engine, served.updater.progress
    own = {"model": served.name, "version": served.version}
    scrape.add_stats(engine.stats)
    scrape.add("queue_depth", served.native.depth, **own)
    scrape.add("workers", served.workers, **own)
    scrape.add("model_age_seconds", time.time() - engine.manifest.imported_at, **own)
    scrape.add("model_ready", int(not engine.health.failure), **own)
    scrape.add("last_update", progress.last, **own)
    if progress.last:
        scrape.add("last_update_age_seconds", time.time() - progress.written_at / 1e9, **own)
    scrape.add("updated_rows", progress.rows, **own)
    items = served.items.progress
    scrape.add("updates_rejected", progress.rejected + items.rejected, **own)
    scrape.add("updates_stalled", int(bool(progress.stalled or items.stalled)), **own)
    for stage, parts in served.updater.parts().items():
        for table in parts.manifest.tables:
            device = parts.tables[table.name].data.device
            place = "shards" if device.type == "meta" else str(device)
            scrape.add("table_bytes", table.bytes, **own, table=stage + table.name, device=place)
    if corpus := served.recommender.corpus:
        scrape.add("catalog_items", corpus.count, **own)
        scrape.add("last_item_update", items.last, **own)
        for name, count in engine.stats.item_counts().items():
            scrape.add(name, count, **own)
        if corpus.retrieval and corpus.retrieval.recall:
            scrape.add("index_recall", corpus.retrieval.recall.found, **own)
