"""Builds a server from its settings, and runs it.

This is the one place that wires the parts together. `Settings` goes no further: each part is given
only the values that it needs.
"""

import ipaddress
import logging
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

import torch
from pydantic import SecretStr

from embserve import _native
from embserve.cluster.fleet import Fleet
from embserve.cluster.shard import Shard
from embserve.errors import EmbserveError, ModelError
from embserve.http.access import Access
from embserve.http.app import App
from embserve.http.routes.router import BodyLimits
from embserve.http.shard_app import ShardApp
from embserve.http.transport import server
from embserve.machine import usable_cpus
from embserve.model.remote import Distribute
from embserve.runtime import memory
from embserve.runtime.build import Compute
from embserve.runtime.loader import Loader
from embserve.runtime.runners.placement import choose_device
from embserve.serving.admission import Admission
from embserve.serving.budget import ByteBudget
from embserve.serving.holding import Policy
from embserve.serving.repository import Repository
from embserve.serving.scoreboard import Scoreboard
from embserve.serving.served import Served
from embserve.serving.service import Service
from embserve.settings import Settings
from embserve.storage.survey import find_models
from embserve.telemetry.quality import QualityMetrics

_log = logging.getLogger("embserve.http")

# More workers would only contend for the GIL. Large batches still use the native thread pool.
_MOST_WORKERS = 4
# One worker prepares a batch while the GPU runs another worker's.
_LEAST_GPU_WORKERS = 2


def serve(settings: Settings, on_ready: Callable[[str, Service], None]) -> None:
    """Serves until SIGTERM or SIGINT. `on_ready` gets the URL once the models have loaded."""
    tls = _tls(settings)
    with (
        # Binds the port first, so that no other process can take it while the models load.
        server.listen(settings.host, settings.port, partial(_require_key, settings)) as listener,
        _fleet(settings) as fleet,
        build_service(settings, fleet.distribute if fleet else None) as service,
    ):
        if fleet:
            service.metrics.register(fleet)
        host, port = listener.getsockname()[:2]
        url = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"

        def announce() -> None:
            _log.info("listening", extra={"url": url})
            on_ready(url, service)

        server.run(build_app(settings, service), listener, _timeouts(settings), tls, announce)
        _log.info("stopped")


def serve_shard(secret: SecretStr, shard: Shard, listener: socket.socket) -> None:
    """Runs in a shard's process, and serves lookups to the front end that knows `secret`."""
    app = ShardApp(shard, Access(api_key=secret))
    server.run(app, listener, _timeouts(Settings.model_construct()))


def build_app(settings: Settings, service: Service) -> App:
    access = Access(settings.api_key, settings.admin_token, settings.serves_only_demo)
    limits = BodyLimits(settings.max_body_bytes, settings.max_rows, settings.max_json_depth)
    return App(service, access, limits, settings.access_log)


@contextmanager
def build_service(settings: Settings, distribute: Distribute | None = None) -> Iterator[Service]:
    """Yields a service that isn't started yet. Stop the service before leaving the block."""
    _require_models(settings)
    load = _version_loader(settings, distribute)
    policy = Policy(load, all_versions=settings.versions == "all", watches=settings.watch)
    stores = _native.Stores(
        traces=settings.trace_count,
        trace_seconds=settings.trace_seconds,
        slow_seconds=settings.slow_seconds,
        prediction_bytes=int(settings.feedback_bytes),
        prediction_seconds=settings.feedback_seconds,
        access_log=settings.access_log,
    )
    scoreboard = Scoreboard(stores, settings.feedback_seconds)
    budget = ByteBudget(settings.max_inflight_bytes)
    admission = Admission(budget, settings.max_open_requests, settings.max_queue_seconds)
    with ExitStack() as scratch:
        built_in = {"demo": _demo_folder(settings, scratch)} if settings.demo else {}
        repository = Repository(
            settings.repository, built_in, policy, scoreboard, settings.watch_seconds
        )
        yield Service(repository, admission, scoreboard, stores)


def _version_loader(
    settings: Settings, distribute: Distribute | None
) -> Callable[[str, Path], Served]:
    device, threads = choose_device(settings.device), settings.threads or usable_cpus()
    torch.set_num_threads(threads)
    least_workers = _LEAST_GPU_WORKERS if device.type == "cuda" else 1
    workers = min(max(threads, least_workers), _MOST_WORKERS)
    maps = settings.table_memory == "mmap"
    compute = Compute(device, threads, workers, settings.dense_dtype)
    loader = Loader(compute, settings.limits(), maps, settings.gpu_table_bytes, distribute)
    # On one CPU, handing a small batch to a worker would only add two thread switches. With mapped
    # tables, though, even a small batch could block the event loop on a disk read.
    runs_on_loop = usable_cpus() == 1 and not maps

    def load(name: str, path: Path) -> Served:
        opened = loader.open(path, name)
        if maps:
            memory.preload(opened.engine.parts.tables.values())
        quality = QualityMetrics(settings.quality_window_seconds)
        return Served(opened, quality, workers, runs_on_loop)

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


def _timeouts(settings: Settings) -> server.Timeouts:
    return server.Timeouts(settings.idle_seconds, settings.transfer_seconds, settings.drain_seconds)


def _tls(settings: Settings) -> server.Tls | None:
    if settings.tls_cert and settings.tls_key:
        return server.Tls(settings.tls_cert, settings.tls_key)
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
