"""Reads one model's rows from a prediction log, as the inputs that their requests had."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embserve.catalog.source.arrays import TEXT
from embserve.catalog.source.table import Array
from embserve.experiments.log import format as log
from embserve.experiments.scoring.sources.blocks import Block, Source, Wanted, reading
from embserve.experiments.scoring.sources.parquet import (
    batches,
    keepable,
    kept_cells,
    open_parquet,
    place_in,
)
from embserve.runtime.decode.table.cells import as_lists, is_nested
from embserve.runtime.decode.table.values import unwrapped

_SURVEY_ROWS = 65_536


@dataclass(frozen=True)
class Selection:
    """Which rows of a log to read, and how."""

    model: str
    key: str | None = None  # The input that `item` gives, in a row that didn't send that input.
    contexts: bool = False  # If set, only the first row of each request is read.
    # The inputs that describe an item, and so belong to no context, unless `:recommend` got them.
    of_items: Collection[str] = ()

    def rows_in(self, cells: Mapping[str, Array]) -> Array:
        chosen = pc.equal(cells["model"].cast(TEXT), self.model)
        if self.contexts:
            chosen = pc.and_(chosen, pc.equal(cells["position"], 0))
        return chosen.fill_null(False)

    def columns_of(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Maps each input to the columns that may hold it, in order of preference."""
        found: dict[str, list[str]] = {}
        for name in names:
            if name.startswith(log.INPUT):
                own = log.without_type_suffix(name).removeprefix(log.INPUT)
                found.setdefault(own, []).append(name)
        if self.key and "item" in names:
            found.setdefault(self.key, []).append("item")
        return found


def log_files(path: Path) -> list[Path] | None:
    """Returns the files of predictions that `path` stands for, or None if it is no log."""
    if path.name == log.FEEDBACK and (path.parent / log.PREDICTIONS).is_dir():
        raise ValueError(f"it holds feedback: score {path.parent} instead")
    folder = path / log.PREDICTIONS if (path / log.PREDICTIONS).is_dir() else path
    files = log.files_in(folder) if folder.is_dir() else [path]
    for own in reversed(files):  # A running server removes the oldest files first.
        with _opened(own) as file:
            if file:
                names = file.schema_arrow.names
                has_parts = any(name.startswith((log.INPUT, log.OUTPUT)) for name in names)
                is_log = has_parts and {"request_id", "model", "position"} <= set(names)
                return files if is_log else None
    return [] if folder.name == log.PREDICTIONS else None


def log_source(files: Sequence[Path], selection: Selection, keep: Collection[str]) -> Source:
    """A file has the columns of other models too, so only those with a value count as present."""
    schemas, counts, models, inputs = [], Counter[Path](), set[str](), dict[str, None]()
    for path in files:
        with _opened(path) as file:
            if not file:
                continue
            schemas.append(file.schema_arrow)
            columns = selection.columns_of(file.schema_arrow.names)
            unseen = {name: own for own in columns if own not in inputs for name in columns[own]}
            for _, cells in batches(file, {"model", "position", *unseen}, _SURVEY_ROWS):
                models.update(cells["model"].cast(TEXT).unique().drop_null().to_pylist())
                chosen = selection.rows_in(cells)
                counts[path] += chosen.true_count
                for name, own in unseen.items():
                    if pc.and_(chosen, cells[name].is_valid()).true_count:
                        inputs[own] = None
    if models and selection.model not in models:
        raise ValueError(
            f"the log has no rows of a model named {selection.model!r}, only of "
            f"{', '.join(map(repr, sorted(models)))}: choose one with --model NAME"
        )
    total = counts.total()
    parts = [partial(_blocks, path, selection, total) for path in +counts]
    schema = keepable(schemas or [log.PREDICTION_FIELDS], keep)
    return Source(list(inputs) if total else None, schema, parts, log.INPUT)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile | None]:
    """Yields None for a file that a server has removed to make room."""
    with reading(path), ExitStack() as stack:
        file = None
        with suppress(FileNotFoundError):
            file = stack.enter_context(open_parquet(path))
        yield file


def _blocks(path: Path, selection: Selection, total_rows: int, wanted: Wanted) -> Iterator[Block]:
    with _opened(path) as file:
        if not file:
            warning = "%s was removed before its rows were scored"
            logging.getLogger("embserve.score").warning(warning, path)
            return
        columns = selection.columns_of(file.schema_arrow.names)
        columns = {own: names for own, names in columns.items() if own in wanted.columns}
        read = {"model", "position", "route", *wanted.kept.names}.union(*columns.values())
        for numbers, cells in batches(file, read, wanted.most_rows):
            chosen = selection.rows_in(cells)
            if not len(rows := numbers.start + np.flatnonzero(np.asarray(chosen))):
                continue
            if len(rows) < len(numbers):
                cells = {name: own.filter(chosen) for name, own in cells.items()}
            inputs = {own: _merged([cells[name] for name in columns[own]]) for own in columns}
            for own in set(selection.of_items) & set(inputs):
                routes = cells.get("route", pa.nulls(len(rows))).cast(TEXT)
                places = pc.if_else(pc.equal(routes, "recommend"), np.arange(len(rows)), None)
                inputs[own] = inputs[own].take(places)
            kept = kept_cells(cells, wanted.kept, len(rows))
            yield Block(
                rows.tolist(), partial(place_in, path), len(rows) / total_rows, inputs, kept
            )


def _merged(columns: Sequence[Array]) -> Array:
    """Gives each row the first value that it has. If the types differ, the values become text."""
    merged = unwrapped(columns[0])
    for other in map(unwrapped, columns[1:]):
        if merged.null_count == len(merged):
            merged = other
        elif pc.and_(merged.is_null(), other.is_valid()).true_count:
            depth = max(_depth(merged), _depth(other))
            merged = pc.coalesce(_as_text(merged, depth), _as_text(other, depth))
    return merged


def _depth(cells: Array) -> int:
    return 1 + _depth(cells.values) if is_nested(cells) else 0


def _as_text(cells: Array, depth: int) -> Array:
    if not depth:
        return cells.cast(TEXT)
    if is_nested(cells):
        values, counts = cells.flatten(), pc.list_value_length(cells).fill_null(0)
    else:
        values, counts = cells.drop_null(), cells.is_valid()
    return as_lists(_as_text(values, depth - 1), np.asarray(counts, np.int64), cells.is_null())
