"""Scores one block of rows, in this process or on a worker of a cluster."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa

from embserve.catalog.source.table import CellError
from embserve.errors import EmbserveError
from embserve.experiments.scoring.plan import Plan
from embserve.experiments.scoring.questions import BestItems, Outputs, Question
from embserve.experiments.scoring.sources.blocks import Block
from embserve.experiments.scoring.task import Task
from embserve.experiments.scoring.text_cells import TextReader
from embserve.runtime.build import Compute
from embserve.runtime.decode.table.fields import Fault, Faults
from embserve.runtime.decode.table.rows import read_field, refuse
from embserve.runtime.loader import Loader

_HOW_TO_SKIP = " (--on-error skip goes on past such rows)"


@dataclass(frozen=True)
class Scored:
    table: pa.Table
    share: float  # Its part of the whole source.
    bad_rows: int


def load_question(task: Task, version: Path, threads: int, maps_tables: bool) -> Question:
    name = version.parent.name
    opened = Loader(Compute(threads=threads), maps_tables=maps_tables).open(version, name)
    if task.recommend is None:
        return Outputs(opened, task.logged_as or name)
    return BestItems(opened, task.logged_as or name, task.recommend)


@dataclass(frozen=True)
class Scorer:
    """Any thread may call it. Unless it skips errors, a bad row raises EmbserveError."""

    question: Question
    plan: Plan
    skips_errors: bool

    def __call__(self, block: Block) -> Scored:
        plan, count, faults, given = self.plan, len(block.rows), dict(block.faults), {}
        for name, column in plan.columns.items():
            field = self.question.fields[name]
            reader = TextReader(field, self.question.knows.get(name), plan.separators.get(name))
            cells = block.cells.get(column, pa.nulls(count))
            try:
                cells = reader.read(cells, block.notation, partial(refuse, faults, name))
            except CellError as error:  # The whole column is in doubt, so no row can be skipped.
                raise self._error(block, error.row, Fault(name, str(error))) from error
            given[field] = read_field(field, cells, faults)
        results = self.question.answer(given, count, faults, go_on=self.skips_errors)
        if self.skips_errors:
            results.append(self._errors(count, faults))
        elif faults:
            raise self._error(block, min(faults), faults[min(faults)], _HOW_TO_SKIP)
        table = pa.Table.from_arrays([*block.kept, *results], schema=plan.schema)
        return Scored(table, block.share, len(faults))

    def _errors(self, count: int, faults: Faults) -> pa.Array:
        if not faults:
            return pa.nulls(count, pa.string())
        described = {row: fault.describe(self.plan.labels) for row, fault in faults.items()}
        return pa.array(map(described.get, range(count)), pa.string())

    def _error(self, block: Block, row: int, fault: Fault, advice: str = "") -> EmbserveError:
        return EmbserveError(
            fault.describe(self.plan.labels, block.place(block.rows[row])) + advice
        )
