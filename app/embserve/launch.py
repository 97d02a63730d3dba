"""Builds a server from its settings, and runs it.

This is the one place that wires the parts together. `Settings` goes no further: each part is given
only the values that it needs.
"""

import asyncio
import ipaddress
import logging
import math
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from secrets import token_urlsafe
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import torch
import uvloop
from pydantic import SecretStr

from embserve import _native
from embserve.cluster.fleet import Fleet
from embserve.cluster.shard import Shard
from embserve.errors import EmbserveError, ModelError, missing_extra
from embserve.experiments.log.omission import check_omitted
from embserve.front import lifecycle
from embserve.front.local import LocalFront
from embserve.front.pool import WorkerPool
from embserve.front.transports import Options, settle_heap
from embserve.http.access import Access
from embserve.http.api import Api
from embserve.http.routes.router import BodyLimits
from embserve.http.shard_app import ANY_SIZE, ShardApp
from embserve.http.transport.listening import Tls, address_of, listen, reserve
from embserve.http.transport.server import ConnectionLimits, HttpServer
from embserve.machine import total_memory, usable_cpus
from embserve.model.remote import Distribute
from embserve.runtime import memory
from embserve.runtime.build import Compute
from embserve.runtime.loader import Loader
from embserve.runtime.runners.placement import choose_device
from embserve.serving.holding import Policy
from embserve.serving.repository import Repository
from embserve.serving.scoreboard import Scoreboard
from embserve.serving.served import Served, Terms
from embserve.serving.service import Service
from embserve.serving.workers import Workers
from embserve.settings import Settings
from embserve.storage.survey import find_models
from embserve.telemetry.quality import QualityMetrics

if TYPE_CHECKING:  # The log needs an extra.
    from embserve.experiments.log.prediction_log import PredictionLog

_log = logging.getLogger("embserve.http")

# One worker prepares a batch while the GPU runs another's. Each has buffers and graphs of its own.
_LEAST_GPU_WORKERS, _MOST_GPU_WORKERS = 2, 4
# Each worker that calls torch gets this many threads of its own, so they must not follow the cores.
_MOST_TORCH_THREADS = 4
# Speaking HTTP is about this share of a small request's work.
_HTTP_SHARE = 0.4
_MOST_CORES_FOR_ONE_PROCESS = 4
_MOST_HTTP_WORKERS = 32
# A container may see many cores and have little memory. HTTP workers get a tenth of it at most.
_MEMORY_FOR_AN_HTTP_WORKER = 10 * (80 << 20)

# Takes the URL, the address of gRPC if that is served, and the service.
OnReady = Callable[[str, str | None, Service], None]


def serve(settings: Settings, on_ready: OnReady) -> None:
    """Serves until SIGTERM or SIGINT. It calls `on_ready` once the models have loaded."""
    tls, check_address = _tls(settings), partial(_require_key, settings)
    with (
        # Binds the ports first, so that no other process can take them while the models load.
        listen(settings.host, settings.port, check_address) as listener,
        _grpc_address(settings, check_address) as grpc_address,
        _fleet(settings) as fleet,
        build_service(settings, fleet.distribute if fleet else None) as service,
    ):
        if fleet:
            service.metrics.register(fleet)
        url = f"{'https' if tls else 'http'}://{address_of(listener)}"
        count = settings.http_workers or default_http_workers(usable_cpus(), total_memory())
        limits = _connection_limits(settings)
        options = Options(build_access(settings), limits, tls, grpc_address, settings.drain_seconds)

        def announce() -> None:
            about = {"url": url, "http_workers": count}
            _log.info("listening", extra=about | ({"grpc": grpc_address} if grpc_address else {}))
            on_ready(url, grpc_address, service)

        async def run() -> None:
            parts = service, build_api(settings, service), options, listener
            front = WorkerPool(*parts, count) if count > 1 else LocalFront(*parts)
            await lifecycle.run(service, front, settings.drain_seconds, announce)

        uvloop.run(run())
        _log.info("stopped")


def default_http_workers(cores: int, memory: int) -> int:
    if cores <= _MOST_CORES_FOR_ONE_PROCESS:
        return 1
    affordable = max(1, memory // _MEMORY_FOR_AN_HTTP_WORKER)
    return min(math.ceil(cores * _HTTP_SHARE), affordable, _MOST_HTTP_WORKERS)


def serve_shard(secret: SecretStr, shard: Shard, listener: socket.socket) -> None:
    """Runs in a shard's process, and serves lookups to the front end that knows `secret`."""
    usual = Settings.model_construct()
    limits = ConnectionLimits(ANY_SIZE, usual.idle_seconds, usual.transfer_seconds)

    async def run() -> None:
        HttpServer(ShardApp(shard, Access(api_key=secret)), listener, limits).start()
        await asyncio.Future()

    settle_heap()
    uvloop.run(run())


def build_access(settings: Settings) -> Access:
    return Access(settings.api_key, settings.admin_token, settings.serves_only_demo)


def build_api(settings: Settings, service: Service) -> Api:
    limits = BodyLimits(settings.max_body_bytes, settings.max_rows, settings.max_json_depth)
    return Api(service, build_access(settings), limits, settings.access_log)


@contextmanager
def build_service(settings: Settings, distribute: Distribute | None = None) -> Iterator[Service]:
    """Yields a service that isn't started yet. Stop the service before leaving the block."""
    _require_models(settings)
    stores = _native.Stores(
        traces=settings.trace_count,
        trace_seconds=settings.trace_seconds,
        slow_seconds=settings.slow_seconds,
        prediction_bytes=int(settings.feedback_bytes),
        prediction_seconds=settings.feedback_seconds,
        access_log=settings.access_log,
    )
    scoreboard, log = Scoreboard(settings.feedback_seconds), _prediction_log(settings)
    compute = _compute(settings)
    cores = max(compute.threads, compute.workers)
    workers = Workers(stores, log.queue if log else None, int(settings.max_inflight_bytes), cores)
    load = _version_loader(settings, compute, workers, log, distribute)
    policy = Policy(load, all_versions=settings.versions == "all", watches=settings.watch)
    with ExitStack() as scratch:
        built_in = {"demo": _demo_folder(settings, scratch)} if settings.demo else {}
        repository = Repository(
            settings.repository,
            built_in,
            policy,
            scoreboard,
            settings.watch_seconds,
            settings.require,
        )
        if log:
            models = built_in | (find_models(settings.repository) if settings.repository else {})
            check_omitted(settings.log_omit, models.values())
            log.start()
            scratch.callback(log.stop)
        yield Service(repository, workers, scoreboard, stores, log)


def _prediction_log(settings: Settings) -> "PredictionLog | None":
    if not settings.log_predictions:
        return None
    if not find_spec("pyarrow"):
        raise EmbserveError(missing_extra("--log-predictions", "experiments"))
    from embserve.experiments.log.prediction_log import PredictionLog

    return PredictionLog(
        settings.log_predictions,
        sample=settings.log_sample,
        omitted=settings.log_omit,
        flush_seconds=settings.log_flush_seconds,
        most_bytes=settings.log_max_bytes,
        queue_bytes=settings.log_queue_bytes,
    )


def _compute(settings: Settings) -> Compute:
    device, threads = choose_device(settings.device), settings.threads or usable_cpus()
    torch.set_num_threads(min(threads, _MOST_TORCH_THREADS))
    on_gpu = min(max(threads, _LEAST_GPU_WORKERS), _MOST_GPU_WORKERS)
    workers = on_gpu if device.type == "cuda" else threads
    return Compute(device, threads, workers, settings.dense_dtype)


def _version_loader(
    settings: Settings,
    compute: Compute,
    workers: Workers,
    log: "PredictionLog | None",
    distribute: Distribute | None,
) -> Callable[[str, Path], Served]:
    maps = settings.table_memory == "mmap"
    loader = Loader(compute, settings.limits(), maps, settings.gpu_table_bytes, distribute)
    terms = Terms(
        workers.commons,
        compute.workers,
        settings.max_open_requests,
        settings.max_queue_seconds,
        # On one CPU, handing a small batch to a worker would only add two thread switches. With
        # mapped tables, though, even a small batch could block the event loop on a disk read.
        runs_on_port=usable_cpus() == 1 and not maps,
        log=log,
    )

    def load(name: str, path: Path) -> Served:
        opened = loader.open(path, name)
        if maps:
            memory.preload(opened.engine.parts.tables.values())
        quality = QualityMetrics(
            settings.quality_window_seconds, has_scores=bool(opened.engine.manifest.score)
        )
        return Served(opened, quality, terms)

    return load


@contextmanager
def _fleet(settings: Settings) -> Iterator[Fleet | None]:
    """Yields running shards if the settings ask for any. Call it on the main thread."""
    if not settings.ray and not settings.shards and settings.replicas == 1:
        yield None
        return
    if not settings.ray or not settings.shards:
        raise EmbserveError("serving from shards takes both --ray ADDRESS and --shards N")
    if settings.device != "cpu":
        raise EmbserveError("with --ray, models run on the CPU alone: pass --device cpu")
    if not find_spec("ray"):
        raise EmbserveError("--ray needs Ray: pip install 'embserve[ray]'")
    from embserve.cluster import actors

    # The shards get a secret of their own, and never see the API key or the admin token.
    secret, maps = SecretStr(token_urlsafe(32)), settings.table_memory == "mmap"
    make_shard = partial(Shard, partial(serve_shard, secret), maps, settings.threads)
    with actors.started(
        settings.ray,
        make_shard,
        shards=settings.shards,
        replicas=settings.replicas,
        cpus=settings.shard_cpus,
        start_seconds=settings.shard_start_seconds,
        log_level=settings.log_level,
    ) as started:
        min_bytes, timeout = settings.shard_min_bytes, settings.shard_timeout_seconds
        with closing(Fleet(started, secret, maps, min_bytes, timeout)) as fleet:
            fleet.wait_until_up(settings.shard_start_seconds)
            yield fleet


def _demo_folder(settings: Settings, scratch: ExitStack) -> Path:
    installed = Path(str(files("embserve") / "demo_repository" / "demo"))
    if settings.admin_token:  # An admin's changes go to a copy, and not into the installed package.
        with suppress(FileNotFoundError):  # No folder is writable, as on a read-only filesystem.
            folder = scratch.enter_context(TemporaryDirectory(prefix="embserve-"))
            return shutil.copytree(installed, Path(folder, "demo"))
    return installed


@contextmanager
def _grpc_address(settings: Settings, check: Callable[[str], None]) -> Iterator[str | None]:
    """Keeps gRPC's port until the block ends, if the settings name one."""
    if settings.grpc_port is None:
        yield None
        return
    if not (find_spec("grpc") and find_spec("google") and find_spec("google.protobuf")):
        raise EmbserveError(missing_extra("--grpc-port", "grpc"))
    with reserve(settings.host, settings.grpc_port, check, "--grpc-port") as reserved:
        yield address_of(reserved)


def _connection_limits(settings: Settings) -> ConnectionLimits:
    return ConnectionLimits(
        int(settings.max_body_bytes),
        settings.idle_seconds,
        settings.transfer_seconds,
        settings.max_connection_seconds or math.inf,
    )


def _tls(settings: Settings) -> Tls | None:
    if settings.tls_cert and settings.tls_key:
        return Tls.read(settings.tls_cert, settings.tls_key)
    if settings.tls_cert or settings.tls_key:
        raise EmbserveError("--tls-cert and --tls-key go together: pass both")
    return None


def _require_models(settings: Settings) -> None:
    root, may_fill_later = settings.repository, settings.watch or settings.admin_token
    if root is None and not settings.demo:
        raise ModelError("name a folder of models to serve, or pass --demo")
    if root and not find_models(root) and not (settings.demo or may_fill_later):
        raise ModelError(f"{root} holds no model: `embserve import` writes NAME/VERSION/ folders")


def _require_key(settings: Settings, address: str) -> None:
    is_open = not (settings.api_key or settings.allow_anonymous or settings.serves_only_demo)
    if is_open and not ipaddress.ip_address(address).is_loopback:
        raise EmbserveError(
            f"anyone who reaches {address} could read the models' rows: set --api-key "
            "(EMBSERVE_API_KEY), or --allow-anonymous (EMBSERVE_ALLOW_ANONYMOUS) if they may"
        )
