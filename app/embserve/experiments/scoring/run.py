"""Carries out a task: reads blocks, scores them side by side, and writes them in their order."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from embserve.experiments.scoring.plan import ERROR, plan_for
from embserve.experiments.scoring.result_file import check_out, result_file
from embserve.experiments.scoring.scorer import Scored, Scorer, load_question
from embserve.experiments.scoring.sources.blocks import Source
from embserve.experiments.scoring.sources.formats import open_source
from embserve.experiments.scoring.task import Task
from embserve.machine import usable_cpus
from embserve.storage.version_folder import served_version


@dataclass
class Tally:
    rows: int = 0
    bad_rows: int = 0
    share: float = 0.0  # How much of the source is done, from 0 to 1.
    first_error: str | None = None


class Scoring:
    """The constructor loads the model and checks the source. Both steps raise EmbserveError."""

    def __init__(self, task: Task, *, on_ray: bool = False) -> None:
        """If `on_ray` is set, `run` needs this process to have joined a Ray cluster."""
        check_out(task.out, task.file)
        task.file.stat()  # A mistyped name is reported before a large model loads.
        self._task, self._on_ray = task, on_ray
        self.version: Path = served_version(task.model)
        question = load_question(task, self.version, usable_cpus(), maps_tables=on_ray)
        self._source = open_source(task, question.fields, question.selection)
        self.plan = plan_for(task, question, self._source)
        self._scorer = Scorer(question, self.plan, task.skip_errors)

    def run(self, show: Callable[[Tally], None] = lambda _: None) -> Tally:
        tally = Tally()
        with (
            result_file(self._task.out, self.plan.schema) as append,
            closing(self._results()) as results,
        ):
            for scored in results:
                append(scored.table)
                if scored.bad_rows and not tally.bad_rows:
                    tally.first_error = scored.table[ERROR].drop_null()[0].as_py()
                tally.rows += len(scored.table)
                tally.bad_rows += scored.bad_rows
                tally.share += scored.share
                show(tally)
        return tally

    def _results(self) -> Generator[Scored, None, None]:
        if not (self._on_ray and self._source.parts):
            return _on_threads(self._scorer, self._source)
        from embserve.experiments.scoring.on_ray import scored_on_ray

        return scored_on_ray(self._task, self.version, self.plan, self._source)


def _on_threads(scorer: Scorer, source: Source) -> Generator[Scored, None, None]:
    """This thread reads only a few blocks ahead of the results, which bounds the memory."""
    workers, pending = usable_cpus(), deque[Future[Scored]]()
    pool = ThreadPoolExecutor(workers, "score")
    try:
        for part in source.parts:
            for block in part(scorer.plan.wanted):
                pending.append(pool.submit(scorer, block))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
