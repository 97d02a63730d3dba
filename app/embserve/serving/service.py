"""All that a running server holds, apart from its transports. `launch.py` builds it."""

import asyncio
import threading
import time

from embserve import _native
from embserve.serving.admission import Admission
from embserve.serving.repository import Repository
from embserve.serving.scoreboard import Scoreboard
from embserve.serving.served import Served
from embserve.telemetry import metrics

DRAINING = "the server is shutting down"


class Service:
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
        self.metrics = metrics.registry(self._read)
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

    async def _load(self) -> None:
        await self.repository.start()
        self.loading = None

    def _read(self) -> metrics.ServerReading:
        repository = self.repository
        models = [_read_model(served) for served in repository.all_served()]
        quality = {(s.name, s.version): s.quality for s in self.scoreboard.with_feedback()}
        return metrics.ServerReading(
            models=models,
            quality=quality | {(m.stats.model, m.stats.version): m.quality for m in models},
            loading=self.loading is not None,
            ready=not self.problems(),
            load_failures={name: held.load_failures for name, held in repository.models.items()},
            unrouted=self.unrouted,
            stores=self.stores,
            event_loop_seconds=time.clock_gettime(self._loop_clock) - self._loop_seconds_at_start,
        )


def _read_model(served: Served) -> metrics.ModelReading:
    engine, progress = served.engine, served.updater.progress
    places = {name: str(table.data.device) for name, table in engine.tables.items()}
    places |= dict.fromkeys(engine.remote.names if engine.remote else (), "shards")
    return metrics.ModelReading(
        stats=engine.stats,
        quality=served.quality,
        tables=[(places[table.name], table.bytes) for table in engine.manifest.tables],
        imported_at=engine.manifest.imported_at,
        queue_depth=served.batcher.depth,
        workers=served.batcher.workers,
        ready=not engine.health.failure,
        last_update=progress.last,
        updated_rows=progress.rows,
        updates_rejected=progress.rejected,
        updates_stalled=bool(progress.stalled),
    )
