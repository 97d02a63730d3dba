"""Simulates experiments, and writes them as a prediction log, for tests and benchmarks."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embserve.experiments.log import format as log

MODEL = "home"
START = datetime(2026, 3, 1, tzinfo=UTC)
_DAY = 86_400_000_000


@dataclass(frozen=True)
class Traffic:
    """Users who differ widely in how often they come, and in how often they click."""

    users: int = 1000
    percent: int = 50  # This is the newer version's share of the users.
    rows: int = 5
    click_rate: float = 0.1
    lift: float = 1.0  # The newer version multiplies each chance of a click by this.
    visits_sigma: float = 1.0  # Visits are log-normal. At 1.5, 1% of the users make a fifth.
    first_day: int = 0
    days: int = 7


def simulate(
    traffic: Traffic, seed: int, experiments: int = 1, first_user: int = 0
) -> tuple[pa.Table, pa.Table]:
    """Returns predictions and feedback. Versions 1 and 2 are one experiment, 3 and 4 the next.

    A user has the same habits under every seed, and stays in the newer version if its share grows.
    """
    own, random = np.random.default_rng([0, first_user]), np.random.default_rng([1, seed])
    people = traffic.users * experiments
    visits = np.ceil(own.lognormal(0, traffic.visits_sigma, people)).astype(int)
    appetite = own.beta(1, 1 / traffic.click_rate - 1, people)
    is_newer = own.random(people) < traffic.percent / 100

    user = np.repeat(np.arange(people), visits)
    time = START.timestamp() * 1e6 + random.uniform(0, traffic.days, len(user)) * _DAY
    request = np.repeat(np.arange(len(user)), traffic.rows)
    position = np.tile(np.arange(traffic.rows, dtype=np.int32), len(user))
    user, time = user[request], time[request].astype(np.int64) + traffic.first_day * _DAY
    appeal = random.uniform(0, 2, len(request)) * np.linspace(1.4, 0.6, traffic.rows)[position]
    chance = appetite[user] * appeal * np.where(is_newer[user], traffic.lift, 1)
    score = (traffic.click_rate + appetite[user]) / 2 * appeal

    older = 2 * np.arange(experiments) + 1
    splits = [f"{v}={100 - traffic.percent} {v + 1}={traffic.percent} by user" for v in older]
    experiment = user // traffic.users
    predictions = pa.table(
        {
            "request_id": _named(f"{seed:016x}", request),
            "time": pa.array(time, log.TIME),
            "model": pa.repeat(MODEL, len(request)),
            "version": _named("", older[experiment] + is_newer[user]),
            "split": pa.array(splits).take(experiment),
            "unit": _named("u", user + first_user),
            "position": position,
            "item": _named("m", request % 9973 * traffic.rows + position),
            "probability": score.clip(0, 1).astype(np.float32),
        }
    )
    clicks = predictions.filter(random.random(len(request)) < chance)
    by_key = pa.array(random.random(len(clicks)) < 0.5)
    feedback = {
        "request_id": clicks["request_id"],
        "time": clicks["time"],
        "position": pc.if_else(by_key, None, clicks["position"]),
        "item": pc.if_else(by_key, clicks["item"], None),
        "label": np.ones(len(clicks)),
        "weight": np.ones(len(clicks)),
    }
    return predictions, pa.table(feedback)


def write(folder: Path, predictions: pa.Table | None, feedback: pa.Table | None = None) -> Path:
    """Adds a file to each of the log's folders."""
    for name, table in (log.PREDICTIONS, predictions), (log.FEEDBACK, feedback):
        if table is not None:
            (folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(table, folder / name / f"{len(log.files_in(folder / name)):06}.parquet")
    return folder


def _named(prefix: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")
