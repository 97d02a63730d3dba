"""What native threads call when a request needs Python. `csrc/serving/helper.h` says when."""

import time
from dataclasses import dataclass

from embserve import _native
from embserve.errors import RequestError, failure_of
from embserve.runtime.engine import Engine
from embserve.runtime.recommend.pipeline import Job
from embserve.runtime.recommend.recommender import Recommender
from embserve.telemetry.failures import FailureLog
from embserve.telemetry.quality import QualityMetrics, count_labels

ANSWERED = 200
# A status, the error's kind or "", and the reply or the error's message.
Outcome = tuple[int, str, bytes]

_failures = FailureLog("embserve.serving")


@dataclass(frozen=True)
class Helper:
    """Any thread may call any method."""

    engine: Engine
    recommender: Recommender
    quality: QualityMetrics

    def bind(self, call: _native.Call) -> None:
        self.engine.decoder.bind(call)

    def run(self, batch: _native.Batch) -> list[int]:
        tickets = self.engine.executor.run(batch)
        self._check_if_suspect()
        return tickets

    def decode_question(self, context: _native.Context, body: bytes) -> Job:
        return self.recommender.decode(context, body)

    def recommend(self, jobs: list[Job]) -> list[Outcome]:
        started = time.monotonic_ns()
        self.recommender.run(jobs)
        self.engine.stats.add_busy_ns(time.monotonic_ns() - started)
        self._check_if_suspect()
        return [_refusal(job.error) if job.error else (ANSWERED, "", job.reply) for job in jobs]

    def count_labels(self, call: _native.Call) -> None:
        count_labels(self.quality, call)

    def suspect(self) -> None:
        self.engine.health.suspect = True

    def _check_if_suspect(self) -> None:
        if self.engine.health.suspect:
            self.engine.check_health()


def explain(error: Exception, request_id: bytes, model: str) -> Outcome:
    """Says what a caller is told of an exception, and logs an unexpected one."""
    if isinstance(error, RequestError):
        return _refusal(error)
    refusal = failure_of(error)
    _failures.write("a worker failed", refusal, error, model, request_id=request_id.decode())
    return _refusal(refusal)


def _refusal(error: RequestError) -> Outcome:
    return error.status, error.kind, str(error).encode(errors="backslashreplace")
