"""Turns the rows of a prediction log back into the requests that they answered."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embserve.errors import EmbserveError, first_line, suggest
from embserve.experiments.log.format import (
    INPUT,
    PREDICTION_FIELDS,
    PREDICTIONS,
    files_in,
    without_type_suffix,
)
from embserve.loadgen.bodies import Body, Request, compact, encode
from embserve.loadgen.scenario import Scenario

Row = dict[str, Any]

# Reading stops at either limit, so a log of any size takes bounded time and memory.
MOST_REQUESTS, MOST_BYTES = 200_000, 64 << 20
_ROWS_AT_ONCE, _BUFFER_BYTES = 1024, 1 << 20
_REQUIRED = ("request_id", "time", "model", "position")
_OPTIONAL = ("route", "item")


class LoggedRequests:
    """One model's requests, from the newest files of a log."""

    def __init__(self, path: Path, scenario: Scenario) -> None:
        if scenario.binary:
            raise EmbserveError(
                "--binary applies only to the infer route, and a prediction log is replayed "
                "through :predict and :recommend: leave it out"
            )
        self._path, self._scenario = path, scenario
        self._tables: list[pa.Table] = []
        self._ids: set[str] = set()
        self._models: set[str] = set()
        self._input_of: dict[str, str] = {}  # Maps the tables' columns to the inputs' names.
        self._bytes = 0
        for file in reversed(_files_of(path)):
            self._read(file)
            if self._is_full:
                break
        if not self._ids:
            raise EmbserveError(f"{path} holds no {self._what_is_missing()}")

    def bodies(self, key: str | None) -> list[Body]:
        """Returns the requests in order of time. `key` names the catalog's key column."""
        table = pa.concat_tables(self._tables, promote_options="default")
        order = pc.sort_indices(table, [("request_id", "ascending"), ("position", "ascending")])
        table, timed = table.combine_chunks(), []
        rows = (
            row
            for start in range(0, len(order), _ROWS_AT_ONCE)
            for row in table.take(order[start : start + _ROWS_AT_ONCE]).to_pylist()
        )
        for _, group in groupby(rows, itemgetter("request_id")):
            own = list(group)
            try:
                timed.append((own[0]["time"], self._body(own, key)))
            except TypeError as error:
                raise EmbserveError(
                    f"{self._path} has an input with no JSON form: {error}"
                ) from error
        return [body for _, body in sorted(timed, key=itemgetter(0))]

    def warnings(self) -> list[str]:
        if not self._is_full:
            return []
        return [
            f"The tester holds only part of a large log: it replays {len(self._ids):,} requests "
            "from the newest files."
        ]

    @property
    def _is_full(self) -> bool:
        return len(self._ids) >= MOST_REQUESTS or self._bytes >= MOST_BYTES

    def _read(self, file: Path) -> None:
        try:
            with pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False) as parquet:
                if missing := [n for n in _REQUIRED if n not in parquet.schema_arrow.names]:
                    raise EmbserveError(
                        f"{file} has no column {missing[0]!r}: give a prediction log, or its "
                        f"{PREDICTIONS} folder"
                    )
                for table in self._tables_in(parquet):
                    if self._is_full:  # Only the requests that have begun are completed.
                        ids = table["request_id"].to_pylist()
                        table = table.filter([own in self._ids for own in ids])
                        if not table.num_rows:
                            return
                    self._tables.append(table)
                    self._ids.update(pc.unique(table["request_id"]).to_pylist())
                    self._bytes += table.nbytes
        except FileNotFoundError:
            pass  # A running server removes its oldest files.
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise EmbserveError(f"{file} can't be read as a log: {first_line(error)}") from error

    def _tables_in(self, parquet: pq.ParquetFile) -> Iterator[pa.Table]:
        """Yields the rows to replay, a few at a time. Other models' row groups are not decoded."""
        names, model = parquet.schema_arrow.names, self._scenario.model
        wanted = [n for n in names if n in _REQUIRED + _OPTIONAL or n.startswith(INPUT)]
        for group in range(parquet.num_row_groups):
            models = {
                name
                for batch in parquet.iter_batches(row_groups=[group], columns=["model"])
                for name in pc.unique(batch["model"].cast(pa.string())).drop_null().to_pylist()
            }
            self._models |= models
            if model not in models:
                continue
            for batch in parquet.iter_batches(_ROWS_AT_ONCE, [group], wanted):
                if (table := self._chosen(batch)).num_rows:
                    yield table

    def _chosen(self, batch: pa.RecordBatch) -> pa.Table:
        """Returns the rows to replay, with columns that can be joined to any other file's."""
        columns = {"route": pa.repeat("predict", batch.num_rows)}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if not name.startswith(INPUT):
                columns[name] = column.cast(PREDICTION_FIELDS.field(name).type, safe=False)
            elif column.null_count < len(column):
                if pa.types.is_dictionary(column.type):
                    column = column.dictionary_decode()
                typed = f"{name} {column.type}"  # Two files may give one name two types.
                self._input_of[typed] = without_type_suffix(name).removeprefix(INPUT)
                columns[typed] = column
        columns["time"] = columns["time"].cast(pa.int64()).fill_null(0)
        columns["route"] = columns["route"].fill_null("predict")
        chosen = (pc.field("model") == self._scenario.model) & pc.field("request_id").is_valid()
        if self._scenario.recommend is not None:
            chosen &= (pc.field("route") == "recommend") == self._scenario.recommend
        return pa.table(columns).filter(chosen).drop_columns("model")

    def _body(self, rows: list[Row], key: str | None) -> Body:
        if rows[0]["route"] == "recommend":
            return encode(
                {"context": self._inputs(rows[0]), "top_k": len(rows)}, "recommend", False
            )
        instances = [self._inputs(row) for row in rows]
        for instance, row in zip(instances, rows, strict=True):
            if key and row.get("item") is not None:
                instance.setdefault(key, row["item"])
        return encode(_with_context(instances), "predict", False)

    def _inputs(self, row: Row) -> Row:
        return {name: row[own] for own, name in self._input_of.items() if row.get(own) is not None}

    def _what_is_missing(self) -> str:
        model, recommend = self._scenario.model, self._scenario.recommend
        if model not in self._models:
            return f"requests to model {model!r}; {suggest(model, sorted(self._models))}"
        given = {True: " with --recommend", False: " with --no-recommend", None: ""}[recommend]
        return f"requests to model {model!r} that can be replayed{given}"


def _files_of(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := files_in(path / PREDICTIONS) or files_in(path):
        return files
    raise EmbserveError(
        f"{path} holds no Parquet files: give the folder that --log-predictions named, once the "
        "server has written to it"
    )


def _with_context(instances: list[Row]) -> Request:
    """Moves the inputs that are alike in all of several rows into the request's `context`."""
    first, *others = instances

    def is_alike(name: str) -> bool:
        # NaN differs from itself, but its JSON doesn't.
        own = first.get(name)
        return all(row.get(name) == own or compact(row.get(name)) == compact(own) for row in others)

    # The server takes a bag and its weights only from the same place.
    bags = {name: name.removesuffix(".weights") for name in first if others}
    shared = {name for name, bag in bags.items() if is_alike(bag) and is_alike(f"{bag}.weights")}
    if not shared:
        return {"instances": instances}
    return {
        "context": {name: value for name, value in first.items() if name in shared},
        "instances": [{n: v for n, v in row.items() if n not in shared} for row in instances],
    }
