"""The state of a running server, apart from its transports. `launch.py` builds it."""

import asyncio
import threading
import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector

from embserve import _native
from embserve.serving.admission import Admission
from embserve.serving.repository import Repository
from embserve.serving.scoreboard import Scoreboard
from embserve.serving.served import Served
from embserve.telemetry.metrics import Scrape

DRAINING = "the server is shutting down"


class Service(Collector):
    def __init__(
        self,
        repository: Repository,
        admission: Admission,
        scoreboard: Scoreboard,
        stores: _native.Stores,
    ) -> None:
        self.repository, self.admission = repository, admission
        self.scoreboard, self.stores = scoreboard, stores
        self.unrouted = _native.ModelStats("", "", [])  # Counts requests that reach no model.
        self.metrics = CollectorRegistry()
        self.metrics.register(self)
        ProcessCollector(registry=self.metrics)
        self.draining = False
        self.loading: asyncio.Task[None] | None = None  # The first load, until it has succeeded.

    def start(self) -> None:
        """Begins to load every model. Call it on the event loop."""
        self._loop_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._loop_seconds_at_start = time.clock_gettime(self._loop_clock)
        self.loading = asyncio.create_task(self._load())

    async def stop(self) -> None:
        if self.loading:
            await asyncio.wait([self.loading])
        await self.repository.stop()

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
        loop_seconds = time.clock_gettime(self._loop_clock) - self._loop_seconds_at_start
        scrape.add("event_loop_busy_seconds", loop_seconds)
        scrape.add("log_dropped_records", _native.dropped_log_records())
        for status, count in self.unrouted.totals().requests_by_status.items():
            scrape.add("requests", count, model="", version="", status=str(status))
        for name, holding in self.repository.models.items():
            scrape.add("model_load_failures", holding.load_failures, model=name)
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
    scrape.add("queue_depth", served.batcher.depth + served.job_batcher.depth, **own)
    scrape.add("workers", served.batcher.thread_count + served.job_batcher.thread_count, **own)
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
