"""Runs the recommendations that waited together. A step is one native call for all its items."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_core import from_json

from embserve import _native
from embserve.errors import ErrorKind, RequestError
from embserve.retrieval.searcher import Searcher
from embserve.runtime.engine import Engine

# This bounds a ranking's memory, and how long it may run past its timeout.
_MOST_ROWS_IN_A_CALL = 4096


@dataclass(eq=False)
class Job:
    """One request. Once it has run, it is answered or has an error."""

    asked: _native.Recommendation
    needs_json: bool  # If so, the thread that runs the job also writes its reply.
    is_answered: bool = False
    reply: bytes = b""
    error: RequestError | None = None

    def items(self) -> list[dict[str, Any]]:
        """The result of a job that needs no JSON."""
        if error := self.error:
            raise RequestError(str(error), error.kind)
        plain = self.asked.finish_plainly()
        return from_json(self.asked.finish())["items"] if plain is None else plain


@dataclass(frozen=True)
class Pipeline:
    """Any thread may use it. A request's failure never reaches the other requests."""

    query: Engine | None
    searcher: Searcher | None
    ranker: Engine | None
    threads: int

    def run(self, jobs: Sequence[Job]) -> None:
        if self.query:
            self.query.executor.run_together([c for job in jobs if (c := job.asked.query_call)])
        jobs = [job for job in jobs if _tried(job, self._start)]
        while jobs:
            searches = [search for job in jobs for search in job.asked.searches()]
            try:
                if self.searcher and searches:
                    self.searcher.search(searches, self.threads)
            except RequestError as error:  # A shard has failed.
                for job in jobs:
                    job.error = error.with_traceback(None)
                return
            steps = [partial(self._go_on, job.asked.collect()) for job in jobs]
            jobs = [
                job
                for job, step in zip(jobs, steps, strict=True)
                if _tried(job, step) and not job.is_answered
            ]

    @staticmethod
    def _start(job: Job) -> None:
        job.asked.start()

    def _go_on(self, count: int, job: Job) -> None:
        asked = job.asked
        asked.resume()
        if count and self.ranker:
            _Ranking(asked, self.ranker).run(count)
        job.is_answered = asked.select()
        if job.is_answered and job.needs_json:
            job.reply = asked.finish()


class _Ranking:
    """Ranks a request's candidates. If the ranker refuses some, it finds them by halving.

    The items are at fault if any item gets a score with this context. Otherwise the request is.
    """

    def __init__(self, asked: _native.Recommendation, ranker: Engine) -> None:
        self._asked, self._ranker = asked, ranker
        self._is_context_sound = False

    def run(self, count: int) -> None:
        step = min(_MOST_ROWS_IN_A_CALL, self._ranker.executor.limits.max_rows)
        for begin in range(0, count, step):
            self._rank(begin, min(begin + step, count))
        if not self._scores_some_item():
            raise RequestError(
                "the ranker's score is not finite for any item: look for extreme values in "
                "'context', or a sequence that is all padding",
                ErrorKind.NON_FINITE_OUTPUT,
            )

    def _rank(self, begin: int, end: int) -> None:
        asked = self._asked
        try:
            call = self._ran(asked.rank_call(begin, end))
            self._is_context_sound |= asked.take_ranks(call, begin) > 0
            return
        except RequestError as error:
            if not (error.may_be_inputs_fault and self._scores_some_item()):
                raise
        if end - begin == 1:
            asked.leave_out()
            return
        self._rank(begin, middle := (begin + end) // 2)
        self._rank(middle, end)

    def _scores_some_item(self) -> bool:
        if not self._is_context_sound:
            self._is_context_sound = any(map(self._scores, self._asked.sample_items()))
        return self._is_context_sound

    def _scores(self, item: int) -> bool:
        try:
            return self._asked.has_score(self._ran(self._asked.call_for([item])), item)
        except RequestError as error:
            if not error.may_be_inputs_fault:
                raise
            return False

    def _ran(self, call: _native.Call) -> _native.Call:
        self._ranker.executor.run_alone(self._ranker.decoder.bind(call))
        return call


def _tried(job: Job, step: Callable[[Job], None]) -> bool:
    try:
        step(job)
    except RequestError as error:
        job.error = error.with_traceback(None)  # A traceback would hold the job in a cycle.
    return not job.error
