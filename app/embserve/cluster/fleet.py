"""Manages a front end's shards: tells them which tables to hold, and tracks which are up."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from weakref import WeakSet

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from pydantic import SecretStr

from embserve.cluster.messages import Report, Wanted
from embserve.cluster.plan import Plan, bytes_of, plan_shards
from embserve.cluster.replica import Actor, DownError, Replica
from embserve.cluster.tables import ShardedTables
from embserve.errors import EmbserveError, first_line
from embserve.model.manifest import Manifest
from embserve.runtime.memory import TooLargeError, size_text

_HEARTBEAT_SECONDS = 0.5


class Fleet(Collector):
    """Runs one heartbeat thread for each replica. All methods are thread-safe."""

    def __init__(
        self,
        actors: Sequence[Sequence[Actor]],
        secret: SecretStr,
        maps_tables: bool,
        min_bytes: int,
        timeout_seconds: float,
    ) -> None:
        """`secret` is the shards' API key. Tables under `min_bytes` stay on the front end."""
        self._secret, self._maps_tables = secret, maps_tables
        self._min_bytes, self._timeout_seconds = min_bytes, timeout_seconds
        self._changed = threading.Condition()
        self._closed = False
        # The set is weak, so that the shards drop a version once this process has freed it.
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

    def wait_until_up(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: all(each.report or each.down.for_good for each in self._replicas),
                seconds,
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

    def distribute(self, version: Path, manifest: Manifest, stage: str) -> ShardedTables | None:
        """Loads a stage's large tables on the shards. See `model.remote.Distribute`."""
        plan = plan_shards(manifest.stages[stage], len(self._shards), self._min_bytes)
        if not any(plan):
            return None
        with self._changed:
            self._require_room(plan)
        tables = ShardedTables(
            version,
            manifest,
            stage,
            plan,
            self._shards,
            self._changed,
            self._secret,
            self._timeout_seconds,
        )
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
        """Checks memory before any shard reads a table, because this refusal is retried often."""
        needed, free = Counter[str](), {}  # Counted by node, because a node's shards share memory.
        for shard, slices in enumerate(plan):
            reports = [each.report for each in self._shards[shard] if each.report]
            if slices and not reports:
                raise TooLargeError(f"shard {shard} is down, so there is no room for it")
            for report in () if self._maps_tables else reports:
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
        """Sends one heartbeat, and waits until the next one is due."""
        wanted = self._wanted(replica)
        news: Report | DownError
        try:
            news = actor.sync(wanted, self._timeout_seconds)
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
        """This loop is separate so that `_sync` holds no version alive while it waits."""
        for tables in self._versions:
            tables.reroute()

    def _wanted(self, replica: Replica) -> dict[str, Wanted]:
        with self._changed:
            return {k: v for tables in self._versions for k, v in tables.wanted(replica).items()}
