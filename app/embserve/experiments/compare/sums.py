"""The sums behind every metric and interval. Only sums over all users leave the database.

Each metric is a ratio of two sums over users. The table `parts` holds what each user adds above
and below the line, for each metric and cell. One query then gives the variance of any metric.
"""

from typing import Any

import pyarrow as pa

from embserve.experiments.compare.database import Database, insert
from embserve.experiments.compare.design import Cell, Pair
from embserve.experiments.compare.intervals import Spread

_POSITIONS_SHOWN = 50
_HOUR = 3_600_000_000

_CELLS = "SELECT split, version, count(*) FROM requests GROUP BY ALL ORDER BY min(time), version"
_IN_CELL = "JOIN cells ON cells.version = r.version AND cells.split IS NOT DISTINCT FROM r.split"
# A row with the label 0.25 counts as a quarter of a click and three quarters of a miss.
_SHOWN = f"""
CREATE VIEW compared AS SELECT cell, r.* FROM requests AS r {_IN_CELL};

CREATE TABLE shown AS
SELECT cell, person, time // {_HOUR} AS hour, position, score,
       coalesce(weight * label, 0) AS hit, coalesce(weight * (1 - label), 1) AS miss
FROM logged AS r {_IN_CELL} LEFT JOIN labels USING (request, position);

DROP TABLE logged;
CREATE TABLE parts (metric VARCHAR, cell INTEGER, person BIGINT, above DOUBLE, below DOUBLE);
"""
_CLICK_RATE = "SELECT cell, person, sum(hit), sum(hit + miss) FROM shown GROUP BY ALL"
# A score outside 0 to 1 is no probability, so its sum predicts nothing.
_CALIBRATION = """
SELECT cell, person, sum((hit + miss) * score), sum(hit) FROM shown
WHERE score IS NOT NULL AND cell NOT IN (SELECT DISTINCT cell FROM shown WHERE abs(score - .5) > .5)
GROUP BY ALL
"""
_NDCG = """
WITH clicks AS (
    SELECT *, row_number() OVER (PARTITION BY request ORDER BY label DESC) - 1 AS best_position
    FROM labels WHERE label > 0
), lists AS (
    SELECT request, avg(weight) AS weight,
           sum(label / log2(position + 2.0)) / sum(label / log2(best_position + 2.0)) AS ndcg
    FROM clicks GROUP BY ALL
)
SELECT cell, person, sum(weight * ndcg), sum(weight)
FROM lists JOIN compared USING (request) GROUP BY ALL
"""
# These are DeLong's placements: for a hit, the share of the misses that scored lower, and for a
# miss, the share of the hits that scored higher. A tie is half. Each kind's mean is the AUC.
_AUC = """
WITH scored AS NOT MATERIALIZED (
    SELECT {arm} AS arm, person, score, hit, miss
    FROM shown JOIN cells USING (cell) WHERE score IS NOT NULL AND {condition}
), classes AS (
    SELECT arm, sum(hit) AS hits, sum(miss) AS misses
    FROM scored GROUP BY ALL HAVING hits > 0 AND misses > 0
), placed AS (
    SELECT arm, person, hit, miss,
           sum(miss) OVER up_to - sum(miss) OVER tied / 2 AS misses_under,
           sum(hit) OVER up_to - sum(hit) OVER tied / 2 AS hits_under
    FROM scored
    WINDOW up_to AS (PARTITION BY arm ORDER BY score RANGE UNBOUNDED PRECEDING),
           tied AS (PARTITION BY arm ORDER BY score RANGE CURRENT ROW)
)
SELECT arm, person,
       sum(hit / hits * misses_under / misses + miss / misses * (1 - hits_under / hits)) AS above,
       sum(hit / hits + miss / misses) AS below
FROM placed JOIN classes USING (arm) GROUP BY ALL
"""
_PARTS = {
    "click_rate": _CLICK_RATE,
    "ndcg": _NDCG,
    "auc": _AUC.format(arm="cell", condition="true"),
    "calibration": _CALIBRATION,
}
# Unlike the other metrics, the AUC of several cells doesn't follow from the cells' sums.
_HAS_SEVERAL_CELLS = "version IN (SELECT version FROM cells GROUP BY ALL HAVING count(*) > 1)"
_POOLED_AUC = f"""
SELECT arm, sum(above) / sum(below)
FROM ({_AUC.format(arm="version", condition=_HAS_SEVERAL_CELLS)}) GROUP BY ALL
"""
_TOTALS = """
CREATE TABLE totals AS
SELECT metric, cell, sum(above) AS all_above, sum(below) AS all_below
FROM parts GROUP BY ALL;
SELECT * FROM totals
"""
# `pull` is how far the metric moves when the user is left out, as in the jackknife. The AUC is a
# mean over pairs of rows, so a user takes part in it from both sides.
_SPREADS = """
WITH shares AS (
    SELECT *, below / all_below AS share, if(metric = 'auc', 2, 1) AS sides,
           (above - below * all_above / all_below) / all_below AS residual
    FROM parts JOIN totals USING (metric, cell) JOIN terms USING (metric, cell)
), pulls AS (
    SELECT *, if(share < 1 - 1e-9, sides * residual / (1 - share) ** sides, 0) AS pull FROM shares
), people AS (
    SELECT contest, metric,
           sum(of_baseline * pull) AS a, sum(of_baseline * share) AS share_a,
           sum(of_version * pull) AS b, sum(of_version * share) AS share_b
    FROM pulls GROUP BY contest, metric, person
)
SELECT contest, metric, sum(a * a), sum(b * b), sum(a * b),
       1 / sum(share_a * share_a), 1 / sum(share_b * share_b),
       count(*) FILTER (share_a > 0), count(*) FILTER (share_b > 0)
FROM people GROUP BY ALL
"""
_PEOPLE = """
SELECT version, count(*), count(*) FILTER (clicks > 0)
FROM (SELECT version, sum(above) AS clicks FROM parts JOIN cells USING (cell)
      WHERE metric = 'click_rate' GROUP BY version, person)
GROUP BY ALL
"""
_DRAWS = """
WITH draws AS (SELECT DISTINCT cell, split, draw FROM compared WHERE split IS NOT NULL)
SELECT cell, count(*), count(*) FILTER (versions > 1)
FROM (SELECT cell, count(*) OVER (PARTITION BY split, draw) AS versions FROM draws) GROUP BY ALL
"""
_CURVE = """
SELECT version, {step} AS step, sum(hit) / sum(hit + miss)
FROM shown JOIN cells USING (cell) WHERE hit + miss > 0 AND {condition} GROUP BY ALL ORDER BY step
"""


# For each version and metric, these are the cells to compare, with the weight of each pair.
Strata = dict[tuple[str, str], dict[Pair, float]]


def all_cells(database: Database) -> list[Cell]:
    """Returns the cells, oldest first."""
    return [Cell(*row) for row in database.execute(_CELLS).fetchall()]


class Sums:
    """The sums over the given cells. A cell's number is its place in that list."""

    def __init__(self, database: Database, cells: list[Cell]) -> None:
        self._database, self._cells = database, cells
        columns = {
            "cell": pa.array(range(len(cells)), pa.int32()),
            "split": pa.array([cell.split for cell in cells], pa.string()),
            "version": [cell.version for cell in cells],
        }
        insert(database, "CREATE TABLE cells AS FROM batch", pa.table(columns))
        database.execute(_SHOWN)
        for metric, query in _PARTS.items():
            database.execute(f"INSERT INTO parts SELECT '{metric}', * FROM ({query})")
        self._totals: dict[tuple[str, Cell], tuple[float, float]] = {
            (metric, cells[cell]): (above, below)
            for metric, cell, above, below in self._rows(_TOTALS)
        }

    def value(self, metric: str, *cells: Cell) -> float | None:
        """Returns a metric over some cells, or None if they don't define it."""
        totals = [self._totals.get((metric, cell), (0, 0)) for cell in cells]
        below = sum(below for _, below in totals)
        return sum(above for above, _ in totals) / below if below else None

    def pooled_aucs(self) -> dict[str, float]:
        """Returns the AUC of each version that has several cells."""
        return dict(self._rows(_POOLED_AUC))

    def people(self) -> dict[str, tuple[int, int]]:
        """Counts each version's users, and those of them who clicked."""
        return {version: (users, clickers) for version, users, clickers in self._rows(_PEOPLE)}

    def draws(self) -> dict[Cell, tuple[int, int]]:
        """Counts the users that a split put in each cell, and those it also put in another."""
        return {self._cells[n]: (users, crossed) for n, users, crossed in self._rows(_DRAWS)}

    def extent(self) -> tuple[int, int, int]:
        """Returns the first and last time in microseconds, and the requests that had no user."""
        query = "SELECT min(time), max(time), count(*) FILTER (person = request) FROM compared"
        first, last, anonymous = self._rows(query)[0]
        return first, last, anonymous

    def spreads(self, strata: Strata) -> dict[tuple[str, str], Spread]:
        """Returns how much the users vary, under the same keys."""
        numbers = {cell: number for number, cell in enumerate(self._cells)}
        terms = [
            {"contest": version, "metric": metric, "cell": numbers[cell]}
            | {"of_baseline": weight * (cell == pair[0]), "of_version": weight * (cell == pair[1])}
            for (version, metric), weights in strata.items()
            for pair, weight in weights.items()
            for cell in pair
        ]
        if not terms:
            return {}
        insert(self._database, "CREATE TABLE terms AS FROM batch", pa.Table.from_pylist(terms))
        return {(contest, metric): Spread(*rest) for contest, metric, *rest in self._rows(_SPREADS)}

    def by_time(self, hours: int) -> list[tuple[str, int, float]]:
        """Returns each version's click rate in steps of `hours`, by the hour since 1970."""
        return self._rows(_CURVE.format(step=f"hour - hour % {hours}", condition="true"))

    def by_position(self) -> list[tuple[str, int, float]]:
        condition = f"position < {_POSITIONS_SHOWN}"
        return self._rows(_CURVE.format(step="position", condition=condition))

    def _rows(self, query: str) -> list[Any]:
        return self._database.execute(query).fetchall()
