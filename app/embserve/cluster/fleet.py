"""A front end's shards: it tells them what to hold, and knows which of them answer."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from secrets import token_urlsafe
from weakref import WeakSet

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import SecretStr

from embserve.cluster.messages import Report, Wanted
from embserve.cluster.plan import Plan, bytes_of, plan_shards
from embserve.cluster.replica import Actor, DownError, Replica
from embserve.cluster.shard import ServeShard
from embserve.cluster.tables import ShardedTables
from embserve.errors import EmbserveError, first_line
from embserve.model.manifest import Manifest
from embserve.runtime.memory import TooLargeError, size_text
from embserve.settings import Settings

_HEARTBEAT_SECONDS = 0.5


@contextmanager
def fleet_of(settings: Settings, serve: ServeShard) -> Iterator["Fleet | None"]:
    """Running shards, if the settings ask for any. On the main thread."""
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

    own = settings_for_shards(settings)
    with actors.started(settings, own, serve) as started:
        fleet = Fleet(started, own)
        try:
            fleet.wait_until_up()
            yield fleet
        finally:
            fleet.close()


def settings_for_shards(settings: Settings) -> Settings:
    """With a new secret for their API key, and none of the front end's."""
    passed_on = {"threads", "table_memory", "log_level"}
    passed_on |= {name for name in Settings.model_fields if name.startswith("shard_")}
    values = {name: getattr(settings, name) for name in passed_on}
    return Settings.model_construct(api_key=SecretStr(token_urlsafe(32)), **values)


class Fleet(Collector):
    """A thread for each replica keeps it in step. Any thread may call anything."""

    def __init__(self, actors: Sequence[Sequence[Actor]], settings: Settings) -> None:
        """`settings` are the shards' own."""
        self._settings = settings
        self._changed = threading.Condition()
        self._closed = False
        # Weak, so that a version leaves the shards just when it leaves this process.
        self._versions = WeakSet[ShardedTables]()
        self._shards = [[Replica(s, r) for r in range(len(own))] for s, own in enumerate(actors)]
        self._replicas = [replica for own in self._shards for replica in own]
        self._keepers = [
            threading.Thread(
                target=self._keep, args=(r, actors[r.shard][r.number]), name="embserve-shard"
            )
            for r in self._replicas
        ]
        for keeper in self._keepers:
            keeper.start()

    def wait_until_up(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: all(each.report or each.down.for_good for each in self._replicas),
                self._settings.shard_start_seconds,
            )
            for replica in self._replicas:
                if not replica.report:
                    raise EmbserveError(
                        f"shard {replica.shard} didn't start ({replica.down}): every node needs "
                        "the same embserve; slow ones need a higher --shard-start-seconds"
                    )

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for keeper in self._keepers:
            keeper.join()

    def distribute(self, version: Path, manifest: Manifest) -> ShardedTables | None:
        """See `model.remote.Distribute`."""
        plan = plan_shards(manifest, len(self._shards), self._settings.shard_min_bytes)
        if not any(plan):
            return None
        with self._changed:
            self._require_room(plan)
        tables = ShardedTables(version, manifest, plan, self._shards, self._changed, self._settings)
        with self._changed:
            self._versions.add(tables)
        tables.wait_until_loaded()
        return tables

    def collect(self) -> Iterator[Metric]:
        labels = ["shard", "replica"]
        up = GaugeMetricFamily("embserve_shard_up", "1 if the replica answers", labels=labels)
        contexts = GaugeMetricFamily(
            "embserve_shard_contexts_open", "Calls under way at its last heartbeat", labels=labels
        )
        for replica in self._replicas:
            own, report = [str(replica.shard), str(replica.number)], replica.report
            up.add_metric(own, bool(report))
            if report:
                contexts.add_metric(own, report.open_contexts)
        yield from (up, contexts)

    def _require_room(self, plan: Plan) -> None:
        """Before any shard reads a byte, since such a refusal is tried again and again."""
        needed, free = Counter[str](), {}  # By node, since shards on one node share its memory.
        for shard, slices in enumerate(plan):
            reports = [each.report for each in self._shards[shard] if each.report]
            if slices and not reports:
                raise TooLargeError(f"shard {shard} is down, so there is no room for it")
            for report in reports if self._settings.table_memory == "copy" else ():
                needed[report.host] += bytes_of(slices)
                free[report.host] = report.free_bytes
        for host, count in needed.items():
            if count > free[host]:
                raise TooLargeError(
                    f"it is too large: the shards on {host} need {size_text(count)}, and have "
                    f"{size_text(free[host])} of memory free; add nodes, or use --table-memory mmap"
                )

    def _keep(self, replica: Replica, actor: Actor) -> None:
        while not self._closed:
            self._sync(replica, actor)

    def _sync(self, replica: Replica, actor: Actor) -> None:
        """Returns when the next one is due."""
        wanted = self._wanted(replica)
        news: Report | DownError
        try:
            news = actor.sync(wanted, self._settings.shard_timeout_seconds)
        except DownError as error:
            news = error
        except Exception as error:
            news = DownError(first_line(error))
        with self._changed:
            replica.note(news)
            self._reroute()
            self._changed.notify_all()
            if not (replica.report and replica.report.busy):
                self._changed.wait_for(
                    lambda: self._closed or self._wanted(replica) != wanted,
                    _HEARTBEAT_SECONDS,
                )

    def _reroute(self) -> None:
        for tables in self._versions:
            tables.reroute()

    def _wanted(self, replica: Replica) -> dict[str, Wanted]:
        with self._changed:
            return {k: v for tables in self._versions for k, v in tables.wanted(replica).items()}
