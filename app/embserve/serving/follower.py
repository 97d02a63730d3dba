"""Notices the updates of all served versions, at a cost that stays small however many they are.

Each sweep looks only at the times of the versions' update folders, and a version is tended if one
of those has changed. Not every file system keeps such times, so each is also tended regularly.
"""

import logging
import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from embserve.serving.served import Served

_log = logging.getLogger("embserve.updates")
_SWEEP_SECONDS = 0.025
_VERSIONS_IN_A_SWEEP_TIME = 50  # With more versions than this, sweeps are further apart.
# With more versions, each is tended unasked less often, down to once in the longest rest.
_REST_SECONDS_FOR_A_VERSION, _LONGEST_REST_SECONDS = 0.1, 5.0
# Two changes of a folder can have the same time, so a folder that has changed is watched closely.
_WATCHFUL_SECONDS = 2.0
_TROUBLED_SECONDS = 1.0
# One version's index may take seconds to rebuild, which must not hold back another's updates.
_MOST_THREADS = 8


class _Followed:
    def __init__(self, served: Served) -> None:
        self.served = served
        self.job: Future[None] | None = None
        self._folders = bytes(served.updater.folder), bytes(served.items.folder)
        self._times = self._read_times()
        self._is_stale = True
        self._watchful_until = self._tended_at = self._troubled_until = -math.inf

    def is_due(self, now: float, rest_seconds: float) -> bool:
        if self._times != (times := self._read_times()):
            self._times, self._is_stale, self._watchful_until = times, True, now + _WATCHFUL_SECONDS
        if now < self._troubled_until or (self.job and not self.job.done()):
            return False
        has_rested = now >= self._tended_at + rest_seconds
        is_suspect = self.served.engine.health.suspect
        return self._is_stale or has_rested or is_suspect or now < self._watchful_until

    def tend(self) -> None:
        self._is_stale, self._tended_at = False, time.monotonic()
        try:
            self.served.tend()
        except Exception:
            _log.exception("following updates failed", extra={"model": self.served.name})
        if self.served.trouble:
            self._is_stale, self._troubled_until = True, time.monotonic() + _TROUBLED_SECONDS

    def _read_times(self) -> list[int | None]:
        return [_changed_at(folder) for folder in self._folders]


class Follower:
    """Any thread may add and remove versions."""

    def __init__(self) -> None:
        self._followed: dict[Served, _Followed] = {}
        self._sweeping = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="embserve-updates", daemon=True)
        self._jobs = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="embserve-updates")

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self._jobs.shutdown()

    def add(self, served: Served) -> None:
        self._followed[served] = _Followed(served)

    def remove(self, served: Served) -> None:
        """Waits until nothing is tending the version."""
        with self._sweeping:
            job = self._followed.pop(served).job
        wait([job] if job else [])

    def _follow(self) -> None:
        while not self._stopping.wait(
            _SWEEP_SECONDS * max(1, len(self._followed) / _VERSIONS_IN_A_SWEEP_TIME)
        ):
            with self._sweeping:
                self._sweep()

    def _sweep(self) -> None:
        followed, now = list(self._followed.values()), time.monotonic()
        rest_seconds = min(len(followed) * _REST_SECONDS_FOR_A_VERSION, _LONGEST_REST_SECONDS)
        for each in followed:
            if each.is_due(now, rest_seconds):
                try:
                    each.job = self._jobs.submit(each.tend)
                except RuntimeError:  # There is no memory for a thread. The next sweep tries again.
                    return


def _changed_at(folder: bytes) -> int | None:
    # `access` is the quicker way to learn that a folder is missing, as most of these are.
    try:
        exists = os.access(folder, os.F_OK)
        return os.stat(folder).st_mtime_ns if exists else None  # noqa: PTH116 (A Path is slower.)
    except OSError:
        return None
