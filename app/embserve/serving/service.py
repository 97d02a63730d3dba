"""All that a running server holds, apart from HTTP."""

import threading
import time

import torch

from embserve import _native
from embserve.machine import usable_cpus
from embserve.model.engine import Options
from embserve.model.placement import choose_device
from embserve.serving.repository import Repository, Served, find_models
from embserve.settings import Settings
from embserve.telemetry import metrics

# More workers than this only contend for the GIL. Large batches use all threads through the pool.
_MOST_WORKERS = 4
# One prepares a batch while the GPU runs another's.
_LEAST_GPU_WORKERS = 2


class Service:
    def __init__(self, settings: Settings) -> None:
        """Loads every model."""
        self.settings = settings
        folders = find_models(settings.repository, settings.demo)
        device = choose_device(settings.device)
        threads = settings.threads or usable_cpus()
        torch.set_num_threads(threads)
        least_workers = _LEAST_GPU_WORKERS if device.type == "cuda" else 1
        options = Options(
            device=device,
            threads=threads,
            workers=min(max(threads, least_workers), _MOST_WORKERS),
            limits=settings.limits(),
            map_tables=settings.table_memory == "mmap",
            gpu_table_bytes=settings.gpu_table_bytes,
            quality_window_seconds=settings.quality_window_seconds,
        )
        self.repository = Repository(folders, options)
        self.unrouted = _native.ModelStats("", "", [])
        self.stores = _native.Stores(
            traces=settings.trace_count,
            trace_seconds=settings.trace_seconds,
            slow_seconds=settings.slow_seconds,
            prediction_bytes=int(settings.feedback_bytes),
            prediction_seconds=settings.feedback_seconds,
            access_log=settings.access_log,
        )
        self.metrics = metrics.registry(self._read)

    def start(self) -> None:
        """On the event loop's thread."""
        self._loop_clock = time.pthread_getcpuclockid(threading.get_ident())
        self._loop_seconds_at_start = time.clock_gettime(self._loop_clock)
        for served in self.repository.served.values():
            served.batcher.start()

    def stop(self) -> None:
        for served in self.repository.served.values():
            served.batcher.stop()

    def _read(self) -> metrics.ServerReading:
        repository = self.repository
        return metrics.ServerReading(
            models=[_read_model(served) for served in repository.served.values()],
            load_failures={name: int(name in repository.refused) for name in repository.names()},
            unrouted=self.unrouted,
            stores=self.stores,
            event_loop_seconds=time.clock_gettime(self._loop_clock) - self._loop_seconds_at_start,
        )


def _read_model(served: Served) -> metrics.ModelReading:
    engine = served.engine
    sizes = [table.bytes for table in engine.manifest.tables]
    return metrics.ModelReading(
        stats=engine.stats,
        quality=engine.quality,
        tables=list(zip(engine.table_devices, sizes, strict=True)),
        imported_at=engine.manifest.imported_at,
        queue_depth=served.batcher.depth,
        workers=engine.options.workers,
    )
