"""Loads a log into a temporary DuckDB database, and joins the feedback to the rows it names.

| Table      | A row is                                                   |
|------------|------------------------------------------------------------|
| `logged`   | a row that the model returned                              |
| `requests` | a request to the model                                     |
| `labels`   | a returned row that feedback named, with its final label   |

Request ids and users are stored as 63 bits of their MD5, which keeps the joins small. DuckDB's
own hash is quicker, but it is not made to tell similar strings apart.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from embserve.errors import EmbserveError, first_line
from embserve.experiments.compare import reading
from embserve.experiments.compare.results import Feedback
from embserve.machine import usable_cpus

Database = duckdb.DuckDBPyConnection

# The limit covers only DuckDB's buffers. With the libraries, the batches being read and what each
# thread holds besides, the process stays within 2 GiB.
_MEMORY_LIMIT, _MOST_THREADS = "1000MB", 4
# An insert has a fixed cost, so small files are gathered up to one of these sizes.
_INSERT_BYTES, _INSERT_BATCHES = 64 << 20, 500

_TABLES = """
CREATE MACRO key_of(text) AS (md5_number(text) >> 65)::BIGINT;
CREATE TABLE logged (
    request BIGINT, person BIGINT, draw BIGINT, split VARCHAR, version VARCHAR, time BIGINT,
    position INTEGER, item VARCHAR, score DOUBLE
);
CREATE TABLE other_requests (request BIGINT);
CREATE TABLE events (request BIGINT, position INTEGER, item VARCHAR, label DOUBLE, weight DOUBLE);
"""
# `person` is the user, and `draw` is what the split chose a version for. They differ only under
# --by. A request that lacks either one stands for it.
_ADD_ROWS = """
INSERT INTO logged
SELECT request, coalesce(person, request),
       coalesce(CASE WHEN unit = "user" THEN person ELSE key_of(unit) END, request),
       split, version, time, position, item, score
FROM (SELECT *, key_of(request_id) AS request, key_of("user") AS person FROM batch)
"""
_ADD_OTHERS = "INSERT INTO other_requests SELECT key_of(request_id) FROM batch"
_ADD_EVENTS = """
INSERT INTO events SELECT key_of(request_id), position, item, label, weight FROM batch
"""
_JOIN = """
CREATE TABLE requests AS
SELECT request, split, version, arg_min(person, position) AS person,
       arg_min(draw, position) AS draw, min(time) AS time
FROM logged GROUP BY ALL;

CREATE TABLE matches AS
SELECT events.rowid AS event, request, position, label, weight
FROM logged JOIN events USING (request, position)
UNION ALL
SELECT events.rowid, request, logged.position, label, weight
FROM logged JOIN events USING (request, item) WHERE events.position IS NULL;

CREATE TABLE labels AS
SELECT request, position, label, max(weight) AS weight
FROM matches
JOIN (SELECT request, position, max(label) AS label FROM matches GROUP BY ALL)
USING (request, position, label)
GROUP BY ALL;
"""
_COUNT_FEEDBACK = """
WITH unmatched AS (SELECT request FROM events ANTI JOIN matches ON events.rowid = matches.event)
SELECT (SELECT count(*) FROM events),
       (SELECT count(*) FROM unmatched SEMI JOIN requests USING (request)),
       (SELECT count(*) FROM unmatched
        ANTI JOIN requests USING (request) ANTI JOIN other_requests USING (request))
"""


@contextmanager
def temporary_database() -> Iterator[Database]:
    """The database holds users' data, so only its owner can read the folder."""
    with tempfile.TemporaryDirectory(prefix="embserve-compare-") as folder:
        settings: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": _MEMORY_LIMIT,
            "threads": min(usable_cpus(), _MOST_THREADS),
            "temp_directory": str(Path(folder, "spilled")),
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        try:
            with duckdb.connect(Path(folder, "log.duckdb"), config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                with _interruptible(database):
                    yield database
        except (duckdb.OperationalError, duckdb.FatalException) as error:
            raise EmbserveError(
                f"the log can't be joined in {Path(folder).parent} ({first_line(error)}): "
                "set TMPDIR to a folder with more room, or compare less with --since"
            ) from error


@contextmanager
def _interruptible(database: Database) -> Iterator[None]:
    """DuckDB turns Ctrl-C into a RuntimeError, and finishes the query unless told not to."""
    try:
        yield
    except (KeyboardInterrupt, RuntimeError) as error:
        database.interrupt()
        if str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


def load(database: Database, predictions: reading.Predictions, folder: Path) -> Feedback:
    """Creates the tables. Feedback is read last, so that it covers the newest predictions."""
    database.execute(_TABLES)
    rows, others, events = (_Inserter(database, s) for s in (_ADD_ROWS, _ADD_OTHERS, _ADD_EVENTS))
    for wanted, unwanted in predictions.batches():
        rows.add(wanted)
        others.add(unwanted)
    for batch in reading.feedback(folder):
        events.add(batch)
    for inserter in rows, others, events:
        inserter.flush()
    database.execute(_JOIN)
    return Feedback(*database.execute(_COUNT_FEEDBACK).fetchall()[0])


def insert(database: Database, statement: str, batch: pa.Table) -> None:
    """Runs a statement that reads from `batch`."""
    database.register("batch", batch).execute(statement).unregister("batch")


class _Inserter:
    def __init__(self, database: Database, statement: str) -> None:
        self._database, self._statement = database, statement
        self._batches: list[pa.Table] = []
        self._bytes = 0

    def add(self, batch: pa.Table) -> None:
        if len(batch):
            self._batches.append(batch)
            self._bytes += batch.get_total_buffer_size()
        if self._bytes >= _INSERT_BYTES or len(self._batches) >= _INSERT_BATCHES:
            self.flush()

    def flush(self) -> None:
        if self._batches:
            insert(self._database, self._statement, pa.concat_tables(self._batches))
        self._batches, self._bytes = [], 0
