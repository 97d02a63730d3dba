"""All that a running server holds, apart from HTTP."""

import asyncio
import shutil
import threading
import time
from contextlib import ExitStack, suppress
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from embserve import _native
from embserve.errors import ModelError
from embserve.machine import usable_cpus
from embserve.model.remote import Distribute
from embserve.runtime.engine import Options
from embserve.runtime.runners.placement import choose_device
from embserve.serving.holding import Policy
from embserve.serving.repository import Repository
from embserve.serving.scoreboard import Scoreboard
from embserve.serving.served import Served
from embserve.settings import Settings
from embserve.storage.survey import find_models
from embserve.telemetry import metrics

# More workers than this only contend for the GIL. Large batches use all threads through the pool.
_MOST_WORKERS = 4
# One prepares a batch while the GPU runs another's.
_LEAST_GPU_WORKERS = 2

DRAINING = "the server is shutting down"


class Service:
    def __init__(self, settings: Settings, distribute: Distribute | None = None) -> None:
        self.settings = settings
        self.draining = False
        self.loading: asyncio.Task[None] | None = None  # The first load, until it has succeeded.
        root, may_fill_later = settings.repository, settings.watch or settings.admin_token
        if root is None and not settings.demo:
            raise ModelError("name a folder of models to serve, or pass --demo")
        if root and not find_models(root) and not (settings.demo or may_fill_later):
            message = f"{root} holds no model: `embserve import` writes NAME/VERSION/ folders"
            raise ModelError(message)
        device = choose_device(settings.device)
        threads = settings.threads or usable_cpus()
        torch.set_num_threads(threads)
        least_workers = _LEAST_GPU_WORKERS if device.type == "cuda" else 1
        options = Options(
            device=device,
            threads=threads,
            workers=min(max(threads, least_workers), _MOST_WORKERS),
            lone_cpu=usable_cpus() == 1,
            dense_dtype=settings.dense_dtype,
            limits=settings.limits(),
            map_tables=settings.table_memory == "mmap",
            gpu_table_bytes=settings.gpu_table_bytes,
            quality_window_seconds=settings.quality_window_seconds,
            distribute=distribute,
        )
        policy = Policy(options, settings.versions == "all", settings.watch)
        self._scratch = ExitStack()
        built_in = {"demo": self._demo_folder()} if settings.demo else {}
        self.unrouted = _native.ModelStats("", "", [])
        self.stores = _native.Stores(
            traces=settings.trace_count,
            trace_seconds=settings.trace_seconds,
            slow_seconds=settings.slow_seconds,
            prediction_bytes=int(settings.feedback_bytes),
            prediction_seconds=settings.feedback_seconds,
            access_log=settings.access_log,
        )
        self.scoreboard = Scoreboard(self.stores, settings.feedback_seconds)
        self.repository = Repository(root, built_in, policy, self.scoreboard)
        self.metrics = metrics.registry(self._read)

    def start(self) -> None:
        """Begins to load every model. Call it on the event loop."""
        self._loop_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._loop_seconds_at_start = time.clock_gettime(self._loop_clock)
        self.loading = asyncio.create_task(self._load())

    async def stop(self) -> None:
        with self._scratch:
            if self.loading:
                await asyncio.wait([self.loading])
            await self.repository.stop()

    def problems(self) -> list[str]:
        """Why the server isn't ready."""
        return [DRAINING] if self.draining else self.repository.problems()

    async def _load(self) -> None:
        await self.repository.start(self.settings.watch_seconds)
        self.loading = None

    def _demo_folder(self) -> Path:
        installed = Path(str(files("embserve") / "demo_repository" / "demo"))
        if self.settings.admin_token:  # Changes go to a copy, and not into the installed package.
            with suppress(FileNotFoundError):  # No folder can be written, so neither can that.
                scratch = self._scratch.enter_context(TemporaryDirectory(prefix="embserve-"))
                return shutil.copytree(installed, Path(scratch, "demo"))
        return installed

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
    sizes = [table.bytes for table in engine.manifest.tables]
    return metrics.ModelReading(
        stats=engine.stats,
        quality=engine.quality,
        tables=list(zip(engine.table_devices, sizes, strict=True)),
        imported_at=engine.manifest.imported_at,
        queue_depth=served.batcher.depth,
        workers=engine.options.workers,
        ready=not engine.failure,
        last_update=progress.last,
        updated_rows=progress.rows,
        updates_rejected=progress.rejected,
        updates_stalled=bool(progress.stalled),
    )
