"""Runs the readers and the scorer on Ray Data.

A row of the dataset is one whole block, pickled. Ray then never converts a column's type or joins
blocks with differing columns, so the result is the one that a single process gives.
"""

import logging
import pickle
from collections.abc import Generator, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ray
import ray.data
from ray.exceptions import RayError

from embserve.errors import EmbserveError
from embserve.experiments.scoring.plan import Plan
from embserve.experiments.scoring.scorer import Scored, Scorer, load_question
from embserve.experiments.scoring.sources.blocks import Source, Wanted
from embserve.experiments.scoring.task import Task

Row = dict[str, Any]

_RAY_BLOCK_BYTES = 1 << 20  # Ray hands blocks on once it has this much, so they spread at once.
_CPUS_FOR_EACH_READER = 4


def scored_on_ray(
    task: Task, version: Path, plan: Plan, source: Source
) -> Generator[Scored, None, None]:
    """Every node must see the model and the source at the paths that they have here."""
    cpus = int(ray.cluster_resources().get("CPU", 0))
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.target_max_block_size = _RAY_BLOCK_BYTES
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    parts = [_packed(part) for part in source.parts]
    dataset = (
        ray.data.from_items(parts, override_num_blocks=len(parts))
        # Readers reserve no CPU, so that scorers which hold every CPU can't starve them.
        .flat_map(
            partial(_read, plan.wanted),
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=1 + cpus // _CPUS_FOR_EACH_READER),
        )
        .map(
            EmbserveScorer,
            fn_constructor_args=[task, version, plan],
            num_cpus=1,
            compute=ray.data.ActorPoolStrategy(min_size=1),
        )
    )
    try:
        for row in dataset.iter_rows():
            if isinstance(result := _unpacked(row), EmbserveError):
                raise result
            yield result
    except RayError as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise EmbserveError(f"the work on the Ray cluster failed: {last_line}") from error


def _read(wanted: Wanted, row: Row) -> Iterator[Row]:
    """An error travels as a row, so that the first one in the source's order is reported."""
    try:
        yield from map(_packed, _unpacked(row)(wanted))
    except EmbserveError as error:
        yield _packed(error)


class EmbserveScorer:
    """The actor that scores blocks. Ray's dashboard shows this class's name."""

    def __init__(self, task: Task, version: Path, plan: Plan) -> None:
        self._task, self._version, self._plan = task, version, plan

    @cached_property
    def _scorer(self) -> Scorer:
        # The tables are mapped, so that the actors of one node share them.
        question = load_question(self._task, self._version, threads=1, maps_tables=True)
        return Scorer(question, self._plan, self._task.skip_errors)

    def __call__(self, row: Row) -> Row:
        block = _unpacked(row)
        try:
            return row if isinstance(block, EmbserveError) else _packed(self._scorer(block))
        except EmbserveError as error:
            return _packed(EmbserveError(str(error)))


def _packed(value: object) -> Row:
    return {"pickled": pickle.dumps(value, pickle.HIGHEST_PROTOCOL)}


def _unpacked(row: Row) -> Any:
    return pickle.loads(row["pickled"])
