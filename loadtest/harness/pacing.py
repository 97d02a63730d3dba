"""Runs a writer at a fixed rate beside a server under load."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count


@contextmanager
def paced(work: Callable[[int], object], period: float, delay: float = 0) -> Iterator[None]:
    """Calls `work` with each turn's number, on its own thread. Leaving raises what `work` raised.

    The first turn is due after `delay` seconds, and another every `period` seconds.
    """
    stop, first = threading.Event(), time.monotonic() + delay

    def repeat() -> None:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Stay off the server's core.
        for turn in count():
            if stop.wait(first + turn * period - time.monotonic()):
                return
            work(turn)

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()
