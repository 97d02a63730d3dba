"""One version's tables on the shards, as the front end sees them."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from secrets import token_hex

import numpy as np
from numpy.typing import NDArray
from pydantic import SecretStr

from embserve import _native
from embserve.cluster.messages import UPDATE_HEADER, Assignment, Held, Wanted
from embserve.cluster.plan import Plan, checksums_of
from embserve.cluster.replica import Replica
from embserve.cluster.row_search import Arrays, ask, request_for
from embserve.errors import ErrorKind, ModelError, RequestError
from embserve.model.manifest import Manifest
from embserve.model.remote import RowIndex, RowQuery
from embserve.runtime.memory import TooLargeError
from embserve.storage.version_folder import fingerprint

# Timeout for a shard that still sends heartbeats, but hangs while it reads rows or an update.
_DISK_PATIENCE_SECONDS = 30


class ShardedTables:
    """Implements `RemoteTables`. The fleet holds `changed` when it calls `wanted` or `reroute`."""

    def __init__(
        self,
        version: Path,
        manifest: Manifest,
        stage: str,
        plan: Plan,
        replicas: Sequence[Sequence[Replica]],
        changed: threading.Condition,
        secret: SecretStr,
        timeout_seconds: float,
    ) -> None:
        self._replicas, self._changed, self._secret = replicas, changed, secret
        # A random key identifies this load, because another import can reuse the version's number.
        self._load = token_hex(8)
        files = fingerprint(version)
        self._assignments = {
            shard: Assignment(
                version.absolute(),
                files,
                manifest,
                stage,
                slices,
                checksums_of(version / stage, slices),
            )
            for shard, slices in enumerate(plan)
            if slices
        }
        self._prepared = self._applied = 0
        self._timeout_seconds, self._turns = timeout_seconds, count()
        self._searching = ThreadPoolExecutor(4 * len(plan), thread_name_prefix="embserve-search")

        by_table = defaultdict(list)
        for shard, slices in enumerate(plan):
            for index, each in enumerate(slices):
                by_table[each.table.name].append((each.rows.start, shard, index))
        self.names = frozenset(by_table)
        by_feature = [by_table[feature.table] for feature in manifest.stages[stage].features]
        self.lookup = _native.ShardedLookup(by_feature, len(plan), timeout_seconds)
        self.problem = ""

    def wanted(self, replica: Replica) -> dict[str, Wanted]:
        if replica.shard not in self._assignments:
            return {}
        key = self._key(replica.shard)
        assignment = None if replica.held(key).loaded else self._assignments[replica.shard]
        return {key: Wanted(assignment, self._prepared, self._applied)}

    def reroute(self) -> None:
        """Routes lookups only to the replicas that can show exactly the applied update."""
        routes, problems = [], []
        for shard, replicas in enumerate(self._replicas):
            held = self._held(shard)
            pairs = zip(replicas, held, strict=True)
            endpoints = [r.endpoint for r, own in pairs if r.endpoint and self._serves(own)]
            routes.append((self._head(shard), endpoints))
            if shard in self._assignments and not endpoints:
                reasons = dict.fromkeys(own.problem or "it is loading" for own in held)
                problems.append(f"shard {shard} is unavailable ({'; '.join(reasons)})")
        self.lookup.route(routes)
        self.problem = "; ".join(problems)

    def search(
        self, table: str, index: RowIndex, queries: Sequence[RowQuery]
    ) -> list[tuple[NDArray[np.int64], NDArray[np.float32]]]:
        held = {
            shard: each.open_rows
            for shard, own in self._assignments.items()
            for each in own.slices
            if each.table.name == table
        }

        def search_on(shard: int) -> Arrays:
            return self._ask(shard, request_for(table, held[shard], index, queries), bool(queries))

        replies = list(zip(held.values(), self._searching.map(search_on, held), strict=True))
        merged = []
        for i, query in enumerate(queries):
            rows = np.concatenate([own[f"{i}.rows"] + np.int64(at.start) for at, own in replies])
            scores = np.concatenate([own[f"{i}.scores"] for _, own in replies])
            best = np.argsort(-scores, kind="stable")[: query.count]
            merged.append((rows[best], scores[best]))
        return merged

    def _ask(self, shard: int, request: tuple[Arrays, Arrays], needs_answer: bool) -> Arrays:
        """Asks the replicas in turn until one answers, or all of them if no answer is needed."""
        with self._changed:
            pairs = zip(self._replicas[shard], self._held(shard), strict=True)
            reports = [own.report for own, held in pairs if own.report and self._serves(held)]
            headers = self._headers()
        turn, problem = next(self._turns) % max(len(reports), 1), "no replica of it is up"
        for report in reports[turn:] + reports[:turn]:
            path, address = f"/v2/models/{self._key(shard)}/search", (report.host, report.port)
            try:
                reply = ask(address, path, headers, request, self._timeout_seconds)
                if needs_answer:
                    return reply
            except RequestError as error:
                problem = str(error)
        if not needs_answer:
            return {}
        raise RequestError(f"shard {shard} is unavailable ({problem})", ErrorKind.SHARD_UNAVAILABLE)

    def wait_until_loaded(self) -> None:
        with self._changed:
            self._wait(lambda held: held.loaded or bool(held.problem))
            for shard in self._assignments:
                replicas = zip(self._replicas[shard], self._held(shard), strict=True)
                up = [held for replica, held in replicas if replica.report]
                for held in up:
                    if held.problem:
                        raise ModelError(f"on shard {shard}, {held.problem}")
                if up and not any(held.loaded for held in up):
                    raise ModelError(
                        f"shard {shard} has read nothing for {_DISK_PATIENCE_SECONDS} s: check its "
                        "disk, and load the model again"
                    )
            if self.problem:
                raise TooLargeError(self.problem)  # The repository retries this kind of error.

    def start_at(self, update: int) -> None:
        with self._changed:
            self._prepared = self._applied = update
            self._await_reading(update, lambda held: held.loaded)
            self.reroute()

    def prepare(self, update: int) -> None:
        with self._changed:
            self._prepared = update
            self._await_reading(update, self._serves)
            for shard in self._assignments:
                serving = list(filter(self._serves, self._held(shard)))
                if serving and not any(update in held.updates for held in serving):
                    raise ModelError(f"shard {shard} found update {update} merged into a later one")

    def _await_reading(self, update: int, counts: Callable[[Held], bool]) -> None:
        """Raises unless each shard has a replica that has read as far as `update`.

        A shard that is down doesn't count, because it catches up before it serves again.
        """

        def has_read(held: Held) -> bool:
            return max(held.updates, default=0) >= update

        self._wait(lambda held: not counts(held) or has_read(held) or bool(held.problem))
        for shard in self._assignments:
            replicas = list(filter(counts, self._held(shard)))
            if replicas and not any(map(has_read, replicas)):
                reason = replicas[0].problem or "it takes too long"
                raise ModelError(f"shard {shard} can't read update {update}: {reason}")

    def switch(self, update: int) -> None:
        with self._changed:
            self._applied = update
            self.reroute()

    def settle(self) -> None:
        with self._changed:
            self._wait(lambda held: not self._serves(held) or held.updates[0] == self._applied)

    def _wait(self, done: Callable[[Held], bool]) -> None:
        """Triggers heartbeats, and waits until every replica is `done` or none makes progress."""

        def everyone() -> list[Held]:
            return [held for shard in self._assignments for held in self._held(shard)]

        self._changed.notify_all()
        while True:
            before = [held.reads for held in everyone()]
            is_done = self._changed.wait_for(
                lambda: all(map(done, everyone())), _DISK_PATIENCE_SECONDS
            )
            if is_done or [held.reads for held in everyone()] == before:
                return

    def _serves(self, held: Held) -> bool:
        return self._applied in held.updates

    def _held(self, shard: int) -> list[Held]:
        return [replica.held(self._key(shard)) for replica in self._replicas[shard]]

    def _key(self, shard: int) -> str:
        """The key includes the shard's number, in case another shard has taken over its port."""
        return f"{self._load}-{shard}"

    def _headers(self) -> dict[str, str]:
        secret = self._secret.get_secret_value()
        return {"authorization": f"Bearer {secret}", UPDATE_HEADER: str(self._applied)}

    def _head(self, shard: int) -> str:
        headers = "".join(f"{name}: {value}\r\n" for name, value in self._headers().items())
        return f"POST /v2/models/{self._key(shard)}/infer HTTP/1.1\r\nhost: shard\r\n{headers}"
