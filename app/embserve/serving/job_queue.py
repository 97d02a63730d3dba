"""The queue of a version's recommendations. It has the methods of `csrc/batch/queue.h`."""

import threading
import time
from collections import deque

from embserve.runtime.recommend.pipeline import Job

# A job and its ticket.
Taken = list[tuple[Job, int]]


class JobQueue:
    """Any thread may call any method. `Admission` bounds how many jobs wait."""

    def __init__(self, workers: int, most_jobs: int) -> None:
        self._workers, self._most_jobs = workers, most_jobs
        self._changed = threading.Condition(threading.Lock())
        self._waiting: deque[tuple[Job, int, int]] = deque()
        self._running = 0
        self._is_paused = self._is_closed = False

    def push(self, job: Job, ticket: int) -> bool:
        with self._changed:
            self._waiting.append((job, ticket, time.monotonic_ns()))
            return not self._is_closed

    def take_if_within(self, *most: int) -> None:
        """Only wakes the workers, because no recommendation may run on the event loop."""
        with self._changed:
            self._changed.notify_all()

    def take(self, wait: bool) -> Taken | None:
        """Waits for jobs, and takes this worker's share. Returns None once closed and drained."""
        with self._changed:
            while True:
                while self._waiting and self._waiting[0][0].asked.is_abandoned:
                    self._waiting.popleft()
                if self._waiting and not self._is_paused:
                    break
                if self._is_closed and not self._waiting:
                    return None
                self._changed.wait()
            share = -(-len(self._waiting) // (self._workers - self._running))
            taken = [self._waiting.popleft() for _ in range(min(share, self._most_jobs))]
            self._running += 1
        return [(job, ticket) for job, ticket, _ in taken if not job.asked.is_abandoned]

    def done(self) -> None:
        with self._changed:
            self._running -= 1
            if self._is_paused:
                self._changed.notify_all()

    def pause(self) -> None:
        with self._changed:
            self._is_paused = True
            self._changed.wait_for(lambda: not self._running)

    def resume(self) -> None:
        with self._changed:
            self._is_paused = False
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def depth(self) -> int:
        return len(self._waiting)

    def longest_wait_ns(self) -> int:
        if not self._waiting:
            return 0
        with self._changed:
            times = (since for job, _, since in self._waiting if not job.asked.is_abandoned)
            now = time.monotonic_ns()
            return now - next(times, now)
