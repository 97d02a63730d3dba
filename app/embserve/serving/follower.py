"""Notices the updates of all served versions, at a cost that stays small however many they are.

Each sweep looks only at the times of the versions' update folders. A version is tended if one of
those has changed lately, and otherwise in its turn, which the versions take one by one.
"""

import logging
import math
import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import count

from embserve.serving.served import Served

_log = logging.getLogger("embserve.updates")
_SWEEP_SECONDS = 0.025
_VERSIONS_IN_A_SWEEP_TIME = 50  # With more versions than this, sweeps are further apart.
_SWEEPS_IN_A_TURN = 4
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
        self._watchful_until = time.monotonic() + _SWEEP_SECONDS
        self._rest_until = -math.inf

    def is_due(self, now: float, has_turn: bool) -> bool:
        if self._times != (times := self._read_times()):
            self._times, self._watchful_until = times, now + _WATCHFUL_SECONDS
        is_wanted = has_turn or now < self._watchful_until or self.served.engine.health.suspect
        return is_wanted and now >= self._rest_until and (not self.job or self.job.done())

    def tend(self) -> None:
        try:
            self.served.tend()
        except Exception:
            _log.exception("following updates failed", extra={"model": self.served.name})
        if self.served.trouble:
            self._rest_until = time.monotonic() + _TROUBLED_SECONDS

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
        for turn in count():
            slowness = max(1, len(self._followed) / _VERSIONS_IN_A_SWEEP_TIME)
            if self._stopping.wait(_SWEEP_SECONDS * slowness):
                return
            with self._sweeping:
                self._sweep(turn)

    def _sweep(self, turn: int) -> None:
        followed, now = list(self._followed.values()), time.monotonic()
        period = len(followed) * _SWEEPS_IN_A_TURN
        for place, each in enumerate(followed):
            if each.is_due(now, place * _SWEEPS_IN_A_TURN == turn % period):
                try:
                    each.job = self._jobs.submit(each.tend)
                except RuntimeError:  # There is no memory for a thread. The next sweep tries again.
                    return


def _changed_at(folder: bytes) -> int | None:
    # `access` is the quicker way to learn that a folder is missing, as most of these are.
    try:
        return os.stat(folder).st_mtime_ns if os.access(folder, os.F_OK) else None
    except OSError:
        return None
