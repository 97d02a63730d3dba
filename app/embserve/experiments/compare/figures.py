"""Formats a comparison's numbers, and lays them out as tables of text with a header row."""

import math

from embserve.experiments.compare.results import METRICS, Difference, Interval, Outcome, Results

_NONE = "-"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def percent(share: float | None) -> str:
    return _NONE if share is None else f"{100 * share:.{_decimals(100 * share, 2)}f}%"


def change(metric: str, value: float | None) -> str:
    """A change in the click rate is in percentage points."""
    if value is None:
        return _NONE
    value, fewest = (100 * value, 2) if metric == "click_rate" else (value, 4)
    return f"{value:+.{_decimals(value, fewest)}f}"


def interval_of(metric: str, interval: Interval) -> str:
    if interval.numbers is None:
        return _NONE
    return f"{change(metric, interval.low)} to {change(metric, interval.high)}"


def heading(metric: str) -> str:
    return METRICS[metric] + ", in points" * (metric == "click_rate")


def is_established(difference: Difference, metric: str) -> bool:
    """Whether to highlight an interval. None is, where the data is too little for a verdict."""
    has_data = difference.outcome is not Outcome.TOO_LITTLE_DATA
    return has_data and difference.intervals[metric].excludes_zero


def versions(results: Results) -> list[list[str]]:
    rows = [["Version", "Requests", "Users", *METRICS.values()]]
    for name, version in results.versions.items():
        counts = f"{version.requests:,}", f"{version.users:,}"
        others = version.ndcg, version.auc, version.calibration
        ratios = (_NONE if value is None else f"{value:.4f}" for value in others)
        rows.append([name, *counts, percent(version.click_rate), *ratios])
    return rows


def differences(name: str, difference: Difference) -> list[list[str]]:
    return [[f"Version {name} minus {difference.baseline}", "Difference", "95% interval"]] + [
        [heading(metric), change(metric, interval.estimate), interval_of(metric, interval)]
        for metric, interval in difference.intervals.items()
    ]


def splits(results: Results) -> list[list[str]]:
    rows = [["Split", "Version", "Asked", "Got", "Users", "Requests", "Click rate"]]
    for text, split in results.splits.items():
        total = sum(arm.users for arm in split.arms.values())
        for place, (name, arm) in enumerate(split.arms.items()):
            shares = percent(arm.share_asked), percent(arm.users / total)
            counts = f"{arm.users:,}", f"{arm.requests:,}"
            rows.append(["" if place else text, name, *shares, *counts, percent(arm.click_rate)])
    return rows


def _decimals(value: float, fewest: int) -> int:
    """Adds decimals to a small number, up to three, so that it keeps two digits."""
    wanted = 1 - math.floor(math.log10(abs(value))) if value else fewest
    return min(max(fewest, wanted), fewest + 3)
