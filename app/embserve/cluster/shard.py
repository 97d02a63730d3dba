"""A shard, which loads the table rows that its front end assigns and serves lookups in them."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial

from embserve import _native
from embserve.cluster.messages import Held, Report, Wanted
from embserve.cluster.part import Part
from embserve.cluster.plan import bytes_of
from embserve.errors import ErrorKind, RequestError, first_line
from embserve.machine import available_memory, total_memory, usable_cpus
from embserve.runtime.memory import require_room

_log = logging.getLogger("embserve.cluster")
# How long `sync` waits for its jobs: enough for most updates, but a load won't stall heartbeats.
_REPORT_DELAY_SECONDS = 0.05
_SECONDS_BETWEEN_LOADS = 2
# Ray kills a worker once its node's memory is this full. The margin is for lookups and updates.
_RAY_THRESHOLD = "RAY_memory_usage_threshold", 0.95
_MARGIN = 0.01

# Serves a shard's HTTP requests on a listening socket, until the process ends.
ServeShard = Callable[["Shard", socket.socket], None]


class _Follower:
    """Loads one part and applies its row updates, in one background job at a time."""

    def __init__(self, maps_tables: bool, threads: int) -> None:
        self.part: Part | None = None
        self.job: Future[None] | None = None
        self._maps_tables, self._threads = maps_tables, threads
        self._problem = ""
        self._next_load = 0.0
        self._reads = 0

    @property
    def busy(self) -> bool:
        return self.job is not None and not self.job.done()

    @property
    def held(self) -> Held:
        if not (part := self.part):
            return Held(problem=self._problem, reads=self._reads)
        return Held(True, part.updates, self._problem, self._reads)

    def is_due(self, wanted: Wanted) -> bool:
        if not self.part:
            return wanted.assignment is not None and time.monotonic() >= self._next_load
        updates = self.part.updates
        return (
            not updates or updates[-1] < wanted.prepared or updates[0] < wanted.applied in updates
        )

    def catch_up(self, wanted: Wanted) -> None:
        problem = ""
        try:
            if not self.part:
                assert wanted.assignment
                if not self._maps_tables:
                    require_room(bytes_of(wanted.assignment.slices), free_for_shards())
                self.part = Part(
                    wanted.assignment, self._maps_tables, self._threads, self._count_read
                )
            self.part.catch_up(wanted.prepared, wanted.applied, self._count_read)
        except Exception as error:
            problem = first_line(error)
            self._next_load = time.monotonic() + _SECONDS_BETWEEN_LOADS
            if problem != self._problem:
                _log.error(problem)
        self._problem = problem

    def _count_read(self) -> None:
        self._reads += 1


def free_for_shards() -> int:
    """Returns the bytes that this node can still use before Ray would kill a worker."""
    threshold = float(os.environ.get(*_RAY_THRESHOLD))
    return max(0, available_memory() - int(total_memory() * (1 - threshold + _MARGIN)))


class Shard:
    """The actor's thread calls `sync`, and the HTTP server's thread calls `find`."""

    def __init__(
        self, serve: ServeShard, maps_tables: bool, threads: int | None, host: str
    ) -> None:
        self._new_follower = partial(_Follower, maps_tables, threads or usable_cpus())
        self.stats = _native.ModelStats("", "", [])
        # A shard keeps no traces. Its replies say what each call did, for the front end's trace.
        self.stores = _native.Stores(0, 0, 0, 0, 0, access_log=False)
        self._followers: Mapping[str, _Follower] = {}  # Replaced, never mutated, so needs no lock.
        self._jobs = ThreadPoolExecutor(thread_name_prefix="embserve-loader")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        self._address = host, listener.getsockname()[1]
        self._server = threading.Thread(target=serve, args=(self, listener), daemon=True)
        self._server.start()

    def find(self, key: str) -> Part:
        if (follower := self._followers.get(key)) and follower.part:
            return follower.part
        raise RequestError("it doesn't hold that version", ErrorKind.NOT_FOUND)

    def sync(self, wanted: Mapping[str, Wanted]) -> Report:
        """Handles a heartbeat: drops parts that aren't wanted, and loads or updates the rest."""
        if not self._server.is_alive():
            os._exit(1)  # Ray then restarts the shard.
        self._followers = followers = {
            key: self._followers.get(key) or self._new_follower() for key in wanted
        }
        for key, follower in followers.items():
            if not follower.busy and follower.is_due(wanted[key]):
                follower.job = self._jobs.submit(follower.catch_up, wanted[key])
        jobs = [each.job for each in followers.values() if each.job and each.busy]
        wait(jobs, _REPORT_DELAY_SECONDS, FIRST_COMPLETED)
        return Report(
            *self._address,
            pid=os.getpid(),
            busy=any(follower.busy for follower in followers.values()),
            parts={key: follower.held for key, follower in followers.items()},
            free_bytes=free_for_shards(),
            open_contexts=self.stores.open_contexts(),
        )
