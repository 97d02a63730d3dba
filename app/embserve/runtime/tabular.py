"""Runs a table's rows on an engine, and finds each row that the model refuses."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from embserve import _native
from embserve.catalog.columns import Layout
from embserve.errors import RequestError
from embserve.model.manifest import TORCH_TYPES, Manifest
from embserve.runtime.decode.table.cells import Cells, Column, Integers
from embserve.runtime.decode.table.fields import Fault, Faults, Field, fields_of, find_columns
from embserve.runtime.decode.table.rows import Group, groups_of, read_field
from embserve.runtime.decode.table.values import Kind
from embserve.runtime.engine import Engine

_ROWS_IN_A_CALL = 8192
# A refused request is split into this many. If all rows are bad, halving takes twice the calls.
_SPLIT = 16
# Up to this size, a refused request goes on after the row that the refusal names. A larger one is
# split first, because each bad row would have the decoder read all later rows again.
_FEW_ROWS = 32
_ABOUT = re.compile(r"(?:feature|input) '(.+?)'(?:, row (\d+): | )(.*)", re.S)


@dataclass(frozen=True)
class Answer:
    """The outputs for some of a table's rows."""

    rows: Integers
    outputs: dict[str, torch.Tensor]
    call: _native.Call | None  # It is kept only if it has labels, since it holds the inputs too.


class TableRunner:
    """Any thread may use it."""

    def __init__(self, engine: Engine, catalog: Layout | None) -> None:
        self.engine, self.key = engine, catalog.key if catalog else None
        self.fields = fields_of(engine.manifest.inputs, catalog)

    def run(
        self, given: Mapping[Field, Cells], count: int, faults: Faults, *, go_on: bool
    ) -> list[Answer]:
        """Answers the rows that aren't in `faults`, and adds to it those that the model refuses.

        Unless `go_on` is set, it looks only for the first bad row, and may leave later rows out.
        """
        answers = []
        for group in groups_of(given, count, self.engine.manifest, self.key, faults):
            for result in self._split(group, 0, len(group.rows), _ROWS_IN_A_CALL):
                if isinstance(result, Answer):
                    answers.append(result)
                    continue
                faults.setdefault(*result)
                if not go_on:
                    break
        return answers

    def _split(
        self, group: Group, begin: int, end: int, step: int
    ) -> Iterator[Answer | tuple[int, Fault]]:
        """Runs the rows in requests of `step` rows, and yields their answers and bad rows."""
        spans = [(first, min(first + step, end)) for first in reversed(range(begin, end, step))]
        while spans:
            first, last = spans.pop()
            try:
                yield self._answer(group, first, last)
                continue
            except RequestError as error:
                if not error.may_be_inputs_fault:
                    raise
                fault, row = fault_of(error, self.engine.manifest), _row_in(error)
            if last - first > 1 and (row is None or last - first > _FEW_ROWS):
                yield from self._split(group, first, last, -(-(last - first) // _SPLIT))
                continue
            bad = first + (row or 0)
            # An earlier row may be bad too, since the decoder checks one input after another.
            yield from self._split(group, first, bad, _FEW_ROWS)
            yield int(group.rows[bad]), fault
            spans += [(bad + 1, last)] * (bad + 1 < last)

    def _answer(self, group: Group, begin: int, end: int) -> Answer:
        tensors = group.tensors(begin, end)
        call = self.engine.decoder.accept(tensors, raw=True)
        # If defaults give every input, the request has one row, which stands for all.
        outputs = self.engine.run_here(call).items()
        expanded = {name: own.expand(end - begin, *own.shape[1:]) for name, own in outputs}
        return Answer(group.rows[begin:end], expanded, call if "label" in tensors else None)

    def infer(
        self, table: Any, extras: Mapping[str, Any]
    ) -> tuple[dict[str, torch.Tensor], list[_native.Call]]:
        """Carries out `Model.infer`. Returns the outputs, and the calls that had labels."""
        faults = Faults()
        if is_pandas := hasattr(table, "iloc"):
            named = [name for name in table.index.names if name and name not in table.columns]
            table = table.reset_index(named) if named else table
        else:
            table = pa.table(table)
        names = [str(name) for name in (table.columns if is_pandas else table.column_names)]
        columns, count = find_columns(self.fields, names, key=self.key), len(table)
        given = {
            self.fields[field]: (
                _from_pandas(table.iloc[:, names.index(name)]) if is_pandas else table[name]
            )
            for field, name in columns.items()
        }
        for name, values in extras.items():
            if (labels := np.asarray(values).reshape(-1)).size != count:
                raise RequestError(f"input {name!r} has {labels.size} values for {count} rows")
            given[Field(name, Kind.NUMBER)] = labels.tolist()
        cells = {field: read_field(field, column, faults) for field, column in given.items()}
        answers = self.run(cells, count, faults, go_on=False)
        if faults:
            fault = faults[row := min(faults)]
            raise RequestError(fault.describe(columns, f"row {row}"), fault.kind)
        outputs = _gathered(answers) if answers else _no_rows(self.engine.manifest)
        return outputs, [answer.call for answer in answers if answer.call]


def fault_of(error: RequestError, manifest: Manifest) -> Fault:
    """Rewords a refusal that is due to one row, so that it names an input and no row."""
    if not (found := _ABOUT.fullmatch(str(error))):
        return Fault(None, str(error), error.kind)
    name, row, problem = found.groups()
    inputs = {spec.name for stage in manifest.stages.values() for spec in stage.inputs}
    if name not in inputs:
        sources = (own.bag or own.ids for own in manifest.features if own.name == name)
        name = next((source for source in sources if source in inputs), name)
    return Fault(name, problem if row else f"it {problem}", error.kind)


def _row_in(error: RequestError) -> int | None:
    found = _ABOUT.fullmatch(str(error))
    return int(found[2]) if found and found[2] else None


def _from_pandas(series: Any) -> Column:
    """Unlike pyarrow's own conversion, it keeps a NaN apart from a null, and takes mixed types."""
    if series.dtype == object or series.dtype.kind == "c":
        return series.tolist()
    try:
        return pa.array(series, from_pandas=series.dtype.kind != "f")
    except (pa.ArrowException, TypeError):
        return series.tolist()


def _gathered(answers: list[Answer]) -> dict[str, torch.Tensor]:
    order = torch.from_numpy(np.argsort(np.concatenate([a.rows for a in answers]), kind="stable"))
    outputs = {}
    for name in answers[0].outputs:
        parts = [answer.outputs[name] for answer in answers]
        if len({part.shape[1:] for part in parts}) > 1:
            raise RequestError(
                f"the rows differ in the shape of the output {name!r}, so they don't fit one "
                "tensor: pass rows of one length at a time"
            )
        outputs[name] = torch.cat(parts)[order]
    return outputs


def _no_rows(manifest: Manifest) -> dict[str, torch.Tensor]:
    return {
        output.name: torch.empty(
            [0, *(size if isinstance(size, int) else 0 for size in output.shape or ())],
            dtype=TORCH_TYPES[output.datatype],
        )
        for output in manifest.outputs
    }
