"""Reads a log's files into batches of one schema, whatever columns and types each file has.

Files are opened one at a time, so a server may remove old ones meanwhile, and an error can name
its file. No name from the log or the command line ever reaches SQL.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embserve.errors import EmbserveError, first_line, suggest
from embserve.experiments.compare.question import Question
from embserve.experiments.log import format as log

_BATCH_ROWS = 65_536
_REQUIRED = ["request_id", "time", "version", "position"]
_OPTIONAL = ["split", "unit", "item"]


class Predictions:
    """Reads the predictions once, and remembers enough to explain a name that matched nothing."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self._models: set[str] = set()
        self._columns: dict[str, pa.DataType] = {}
        self._has_rows = self._has_users = False
        self.score_columns: set[str] = set()

    def batches(self) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Yields the rows that were asked about, and the ids of the log's other requests."""
        for path in log.files_in(self._question.log / log.PREDICTIONS):
            with _blaming(path):
                for batch in _read(path, ["model", *_REQUIRED], self._choose_columns):
                    is_wanted = self._is_wanted(batch)
                    ids = _column(batch, log.PREDICTION_FIELDS, "request_id")
                    others = pa.table({"request_id": ids.filter(pc.invert(is_wanted)).unique()})
                    yield self._rows(batch.filter(is_wanted)), others
        self._require_matches()

    def _choose_columns(self, schema: pa.Schema) -> list[str]:
        self._columns.update(zip(schema.names, schema.types, strict=True))
        return [*_OPTIONAL, *self._users_in(schema), *self._scores_in(schema)]

    def _users_in(self, schema: pa.Schema) -> list[str]:
        return _columns_for(self._question.by, log.INPUT, schema) if self._question.by else []

    def _scores_in(self, schema: pa.Schema) -> list[str]:
        if self._question.score:
            named = _columns_for(self._question.score, log.OUTPUT, schema)
            return [name for name in named if _is_number(schema.field(name).type)]
        if "probability" in schema.names:
            return ["probability"]
        floats = (field.name for field in schema if pa.types.is_floating(field.type))
        return [name for name in floats if name.startswith(log.OUTPUT)]

    def _is_wanted(self, batch: pa.RecordBatch) -> pa.Array:
        models = _column(batch, log.PREDICTION_FIELDS, "model")
        self._models.update(models.unique().drop_null().to_pylist())
        is_wanted = pc.equal(models, self._question.model)
        if since := self._question.since:
            times = _column(batch, log.PREDICTION_FIELDS, "time")
            is_wanted = pc.and_(is_wanted, pc.greater_equal(times, pa.scalar(since, log.TIME)))
        return is_wanted.fill_null(False)

    def _rows(self, batch: pa.RecordBatch) -> pa.Table:
        rows = {name: _column(batch, log.PREDICTION_FIELDS, name) for name in _REQUIRED + _OPTIONAL}
        for name in _REQUIRED:
            if rows[name].null_count:
                raise ValueError(f"a row has no {name}")
        rows["time"] = rows["time"].cast(pa.int64())
        rows["user"] = self._users(batch) if self._question.by else rows["unit"]
        rows["score"] = self._scores(batch)
        self._has_rows |= len(batch) > 0
        self._has_users |= rows["user"].null_count < len(batch)
        return pa.table(rows)

    def _users(self, batch: pa.RecordBatch) -> pa.Array:
        """Returns the input as text, so that 17 and ["17"] are one user."""
        found = [_as_text(batch[name]) for name in self._users_in(batch.schema)]
        return pc.coalesce(*found, pa.nulls(len(batch), pa.string()))

    def _scores(self, batch: pa.RecordBatch) -> pa.Array:
        """A row has a score only if exactly one of the possible columns has a value for it."""
        scores = pa.nulls(len(batch), pa.float64())
        names = [n for n in self._scores_in(batch.schema) if batch[n].null_count < len(batch)]
        if names:
            filled = reduce(pc.add, (batch[name].is_valid().cast(pa.int32()) for name in names))
            first = pc.coalesce(*(batch[name].cast(pa.float64(), safe=False) for name in names))
            scores = pc.if_else(pc.and_(pc.equal(filled, 1), pc.is_finite(first)), first, scores)
        if scores.null_count < len(batch):
            self.score_columns.update(map(log.without_type_suffix, names))
        return scores

    def _require_matches(self) -> None:
        question = self._question
        if not self._models:
            raise EmbserveError(
                f"{question.log / log.PREDICTIONS} has no predictions: give the folder that "
                "`embserve serve --log-predictions` writes, after it has flushed"
            )
        if question.model not in self._models:
            hint = suggest(question.model, sorted(self._models))
            raise EmbserveError(f"the log has no model {question.model!r}; {hint}")
        if not self._has_rows:
            raise EmbserveError(
                f"the log has no request to {question.model!r} since "
                f"{question.since:%Y-%m-%d %H:%M:%S} UTC: give an earlier --since"
            )
        if question.by and not self._has_users:
            hint = self._hint(question.by, log.INPUT, lambda _: True)
            raise EmbserveError(f"--by: no row of the model has the input {question.by!r}; {hint}")
        if question.score and not self.score_columns:
            hint = self._hint(question.score, log.OUTPUT, _is_number)
            raise EmbserveError(
                f"--score: no row of the model has a single number in {question.score!r}; {hint}"
            )

    def _hint(self, name: str, prefix: str, fits: Callable[[pa.DataType], bool]) -> str:
        name = name.removeprefix(prefix)
        columns = (c for c, kind in self._columns.items() if c.startswith(prefix) and fits(kind))
        known = {log.without_type_suffix(column).removeprefix(prefix) for column in columns}
        return suggest(name, sorted(known - {name}))


def feedback(folder: Path) -> Iterator[pa.Table]:
    for path in log.files_in(folder / log.FEEDBACK):
        with _blaming(path):
            for batch in _read(path, ["request_id", "label"], _feedback_columns):
                names = ["request_id", "position", "item", "label", "weight"]
                events = {name: _column(batch, log.FEEDBACK_FIELDS, name) for name in names}
                labels, weights = events["label"], events["weight"].fill_null(1)
                if not _all(pc.and_(pc.greater_equal(labels, 0), pc.less_equal(labels, 1))):
                    raise ValueError("a label is not a number from 0 to 1")
                if not _all(pc.and_(pc.greater_equal(weights, 0), pc.is_finite(weights))):
                    raise ValueError("a weight is negative or not finite")
                yield pa.table(events | {"weight": weights})


def _feedback_columns(schema: pa.Schema) -> list[str]:
    if not {"position", "item"} & set(schema.names):
        raise ValueError("it has no column 'position' or 'item'")
    return ["position", "item", "weight"]


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """An unreadable file is an error, because leaving it out would change the click rates."""
    try:
        yield
    except FileNotFoundError:
        pass  # A server has removed the file, to keep the log within its size.
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise EmbserveError(
            f"{path} can't be read as part of a prediction log ({first_line(error)}): "
            "repair it, or move it out of the folder"
        ) from error


def _read(
    path: Path, required: list[str], choose: Callable[[pa.Schema], list[str]]
) -> Iterator[pa.RecordBatch]:
    """Yields the required columns, and those of the chosen ones that the file has."""
    with path.open("rb") as source:
        # Reading through a buffer bounds the memory, however large the file's row groups are.
        file = pq.ParquetFile(
            source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        if not file.metadata.num_rows:
            return
        schema = file.schema_arrow
        if missing := [name for name in required if name not in schema.names]:
            raise ValueError(f"it has no column {missing[0]!r}")
        wanted = {*required, *choose(schema)}
        columns = [name for name in schema.names if name in wanted]
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            batch.validate(full=True)
            yield batch


def _column(batch: pa.RecordBatch, fields: pa.Schema, name: str) -> pa.Array:
    """Returns a column in the type that the server writes, or nulls if the file lacks it."""
    kind = fields.field(name).type
    if name not in batch.schema.names:
        return pa.nulls(len(batch), kind)
    if kind == log.TIME and _is_number(batch[name].type):
        raise ValueError(f"its {name} is a bare number, not a timestamp")
    return batch[name].cast(options=pc.CastOptions(kind, allow_time_truncate=True))


def _columns_for(name: str, prefix: str, schema: pa.Schema) -> list[str]:
    """Returns an input's or output's columns, one for each type. `name` may be a column's own."""
    for wanted in prefix + name, name:
        if found := [c for c in schema.names if log.without_type_suffix(c) == wanted]:
            return found
    return []


def _as_text(values: pa.Array) -> pa.Array:
    """Joins a list's values by commas, as the server does for `unit`. An empty list gives null."""
    if not isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return values.cast(pa.string())
    lists = values.cast(pa.list_(values.type.value_type))
    joined = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, _as_text(lists.values)), ",")
    return pc.if_else(pc.greater(pc.list_value_length(lists), 0), joined, None)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _all(tests: pa.Array) -> bool:
    return bool(tests.true_count == len(tests))
