"""Answers a question about a log: loads it, sums it, and draws the conclusions."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from embserve.experiments.compare import design, intervals
from embserve.experiments.compare.database import load, temporary_database
from embserve.experiments.compare.design import Cell, Pair
from embserve.experiments.compare.intervals import Spread
from embserve.experiments.compare.question import Question
from embserve.experiments.compare.reading import Predictions
from embserve.experiments.compare.results import (
    METRICS,
    Arm,
    Difference,
    Interval,
    Outcome,
    Results,
    Split,
    Version,
)
from embserve.experiments.compare.sums import Strata, Sums, all_cells

# A verdict needs so many users on each side, and so many who could be expected to have clicked.
FEWEST_USERS, FEWEST_CLICKERS = 30, 5
# Every comparison tests its splits, so a false alarm must be rare.
_SPLIT_ALARM = 0.001
_EPOCH = datetime.fromtimestamp(0, UTC)
_Step = TypeVar("_Step")


def compare(question: Question) -> Results:
    predictions = Predictions(question)
    with temporary_database() as database:
        feedback = load(database, predictions, question.log)
        logged = all_cells(database)
        cells = design.comparable(logged)
        sums = Sums(database, cells)
        versions, splits = _versions(sums, cells), _splits(sums, cells)
        start, end, anonymous = sums.extent()
        first, last = (_EPOCH + timedelta(microseconds=time) for time in (start, end))
        by_time = sums.by_time(hours=24 if last - first > timedelta(days=3) else 1)
        return Results(
            model=question.model,
            first_request=first,
            last_request=last,
            versions=versions,
            differences=_differences(sums, cells, versions, splits),
            splits=splits,
            requests_left_out=_requests(logged) - _requests(cells),
            requests_without_user=anonymous,
            feedback=feedback,
            user_input=question.by,
            score_columns=sorted(predictions.score_columns),
            click_rate_by_time=_curves(
                (version, _EPOCH + timedelta(hours=hour), rate) for version, hour, rate in by_time
            ),
            click_rate_by_position=_curves(sums.by_position()),
        )


def _versions(sums: Sums, cells: list[Cell]) -> dict[str, Version]:
    own: dict[str, list[Cell]] = {name: [] for name in design.in_order(c.version for c in cells)}
    for cell in cells:
        own[cell.version].append(cell)
    people, pooled_aucs, versions = sums.people(), sums.pooled_aucs(), {}
    for name, its_cells in own.items():
        metrics = {metric: sums.value(metric, *its_cells) for metric in METRICS}
        metrics["auc"] = pooled_aucs.get(name, metrics["auc"])
        users, clickers = people[name]
        versions[name] = Version(_requests(its_cells), users, clickers, **metrics)
    return versions


def _differences(
    sums: Sums, cells: list[Cell], versions: dict[str, Version], splits: dict[str, Split]
) -> dict[str, Difference]:
    contests = design.contests(cells)
    strata: Strata = {
        (version, metric): design.weights_of(
            [pair for pair in pairs if all(sums.value(metric, c) is not None for c in pair)]
        )
        for version, pairs in contests.items()
        for metric in METRICS
    }
    spreads, differences = sums.spreads(strata), {}
    for version, pairs in contests.items():
        baseline, found, rate = pairs[0][0].version, dict.fromkeys(METRICS, Interval()), None
        for metric in METRICS:
            if spread := spreads.get((version, metric)):
                a, b = (_level(sums, metric, strata[version, metric], side) for side in (0, 1))
                found[metric] = intervals.difference(a, b, spread, is_share=metric != "calibration")
                rate = a if metric == "click_rate" else rate
        both = [versions[baseline], versions[version]]
        is_sound = all(cell.split and splits[cell.split].is_sound for cell, _ in pairs)
        outcome = _outcome(
            found["click_rate"], spreads.get((version, "click_rate")), both, is_sound
        )
        differences[version] = Difference(baseline, outcome, rate, **found)
    return differences


def _level(sums: Sums, metric: str, weights: dict[Pair, float], side: int) -> float:
    return sum(weight * (sums.value(metric, pair[side]) or 0) for pair, weight in weights.items())


def _outcome(
    interval: Interval, spread: Spread | None, both: list[Version], is_sound: bool
) -> Outcome:
    share_who_click = sum(v.users_who_clicked for v in both) / sum(v.users for v in both)
    users = min(spread.users_a, spread.users_b) if spread else 0
    if users < FEWEST_USERS or users * share_who_click < FEWEST_CLICKERS:
        return Outcome.TOO_LITTLE_DATA
    if not (interval.estimate and interval.excludes_zero):
        return Outcome.UNDECIDED
    if not is_sound:
        return Outcome.CONFOUNDED
    return Outcome.BETTER if interval.estimate > 0 else Outcome.WORSE


def _splits(sums: Sums, cells: list[Cell]) -> dict[str, Split]:
    draws, splits = sums.draws(), {}
    for text, its_cells in design.by_split(cells).items():
        if not text:
            continue
        shares = design.shares_of(text)
        arms = {version: Arm(share) for version, share in shares.items()}
        for cell in its_cells:
            users, mixed = draws[cell] if design.is_by_user(text) else (cell.requests, 0)
            rate = sums.value("click_rate", cell)
            arms[cell.version] = Arm(shares.get(cell.version), users, mixed, cell.requests, rate)
        counts = [arms[version].users for version in shares]
        chance = intervals.chance_of_counts(counts, [*shares.values()]) if sum(counts) else None
        splits[text] = Split(
            {version: arms[version] for version in design.in_order(arms)},
            p_value=chance,
            is_off=chance is not None and chance < _SPLIT_ALARM,
        )
    return splits


def _requests(cells: list[Cell]) -> int:
    return sum(cell.requests for cell in cells)


def _curves(points: Iterable[tuple[str, _Step, float]]) -> dict[str, list[tuple[_Step, float]]]:
    curves = defaultdict(list)
    for version, step, rate in points:
        curves[version].append((step, rate))
    return {version: curves[version] for version in design.in_order(curves)}
