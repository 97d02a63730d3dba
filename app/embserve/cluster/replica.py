"""What a front end knows of one replica of a shard."""

import logging
from collections.abc import Mapping
from typing import Protocol

from embserve import _native
from embserve.cluster.messages import Held, Report, Wanted

_log = logging.getLogger("embserve.cluster")


class DownError(Exception):
    def __init__(self, reason: str, for_good: bool = False) -> None:
        super().__init__(reason)
        self.for_good = for_good


class Actor(Protocol):
    def sync(self, wanted: Mapping[str, Wanted], seconds: float) -> Report:
        """Calls `Shard.sync`, or raises a DownError."""


class Replica:
    """One replica's state as of its last heartbeat. The fleet's lock guards it."""

    def __init__(self, shard: int, number: int) -> None:
        self.shard, self.number = shard, number
        self.report: Report | None = None  # None while the replica is down.
        self.endpoint: _native.Endpoint | None = None
        self.down = DownError("it is starting")

    def held(self, key: str) -> Held:
        if not self.report:
            return Held(problem=str(self.down))
        return self.report.parts.get(key, Held())

    def note(self, news: Report | DownError) -> None:
        about = {"shard": self.shard, "replica": self.number}
        old = self.report
        if isinstance(news, DownError):
            if old:
                _log.error("a shard is down", extra=about | {"reason": str(news)})
            self.report, self.endpoint, self.down = None, None, news
            return
        if not old or (old.host, old.port) != (news.host, news.port):
            where = {"host": news.host, "port": news.port, "pid": news.pid}
            _log.info("a shard is up", extra=about | where)
            self.endpoint = _native.Endpoint(self.number, news.host, news.port)
        self.report = news
