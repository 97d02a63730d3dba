"""One loaded version, with the threads that run it and keep its rows current."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from embserve.machine import available_memory
from embserve.runtime.engine import Engine, Options
from embserve.runtime.loader import open_version
from embserve.serving.batcher import Batcher

_POLL_SECONDS = 0.1
_TROUBLED_POLL_SECONDS = 1.0
# Few, since each may hold a whole inflated body that isn't counted yet.
_CODEC_THREADS = 2


class Served:
    def __init__(self, name: str, path: Path, options: Options) -> None:
        """Loads, checks, warms and updates the version, or raises a ModelError."""
        opened = open_version(path, name, options)
        self.engine, self.updater = opened.engine, opened.updater
        self.stamp, self.identity = opened.stamp, opened.identity
        _touch_mapped_pages(self.engine)
        if self.updater.progress.last:  # The load tried the rows that the updates have replaced.
            self.engine.check_health()
        self.batcher = Batcher(self.engine)
        self.updater.alone = self.batcher.paused
        # Its own, so that one model's large bodies don't hold up another's.
        self.codec = ThreadPoolExecutor(_CODEC_THREADS, thread_name_prefix="embserve-codec")
        # Requests that have been routed here and haven't ended. For the event loop only.
        self.open = 0
        self._stopping = threading.Event()
        self._follower = threading.Thread(target=self._follow, name="embserve-updates", daemon=True)

    @property
    def trouble(self) -> str:
        return self.engine.failure or self.updater.progress.stalled

    def start(self) -> None:
        """On the event loop's thread."""
        self.batcher.start()
        self._follower.start()

    def stop(self) -> None:
        """Returns once what is queued has run."""
        self._stopping.set()
        self._follower.join()
        self.batcher.stop()
        self.codec.shutdown()

    def _follow(self) -> None:
        while not self._stopping.wait(_TROUBLED_POLL_SECONDS if self.trouble else _POLL_SECONDS):
            self.updater.catch_up()
            # A model that isn't ready gets no traffic that could show it has recovered.
            if self.engine.failure or self.engine.suspect:
                self.engine.check_health()


def _touch_mapped_pages(engine: Engine) -> None:
    """Spares the first requests their page faults, unless the tables exceed the free memory."""
    on_host = [table.data for table in engine.tables.values() if table.data.is_cpu]
    if engine.options.map_tables and sum(data.numel() for data in on_host) <= available_memory():
        for data in on_host:
            data.view(-1).numpy()[:: mmap.PAGESIZE].max()
