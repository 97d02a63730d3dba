"""The threads that all models share. They run in native code, and take the GIL only at need."""

import threading

from embserve import _native
from embserve.errors import ErrorKind, RequestError
from embserve.machine import wake_without_interrupting
from embserve.serving.helper import ANSWERED, explain


class Workers:
    def __init__(
        self, stores: _native.Stores, log: _native.LogQueue | None, most_bytes: int, cores: int
    ) -> None:
        statuses = {kind.value: RequestError("", kind).status for kind in ErrorKind}
        self.commons = commons = _native.Commons(
            stores, most_bytes, cores, ANSWERED, statuses, explain, log
        )
        jobs = [("worker", self._work)] * commons.worker_count
        self._threads = [
            threading.Thread(target=job, name=f"embserve-{name}", daemon=True)
            for name, job in [*jobs, ("deadlines", commons.keep_deadlines)]
        ]

    def _work(self) -> None:
        wake_without_interrupting()
        self.commons.work()

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Call it after every version has stopped."""
        self.commons.close()
        for thread in self._threads:
            thread.join()
