"""Decides which requests are compared with which, from the splits that drew them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple


class Cell(NamedTuple):
    """The requests that one version answered under one split, or under none."""

    split: str | None
    version: str
    requests: int


# The cells of a baseline and of the version that is compared with it, under one split.
Pair = tuple[Cell, Cell]


def in_order(versions: Iterable[str]) -> list[str]:
    """Sorts numbers by their value, so that 9 comes before 10."""
    return sorted(set(versions), key=_rank)


def shares_of(split: str) -> dict[str, float]:
    """Reads "1=90 2=10 by user" as {"1": 0.9, "2": 0.1}. Any other form of text gives nothing."""
    arms = re.findall(r"(\S+)=(\d+(?:\.\d+)?(?:e-\d+)?)(?!\S)", split.partition(" by ")[0])
    percents = {version: float(percent) for version, percent in arms if float(percent)}
    return {version: percent / sum(percents.values()) for version, percent in percents.items()}


def is_by_user(split: str) -> bool:
    return " by " in split


def comparable(cells: list[Cell]) -> list[Cell]:
    """Returns the cells that a split drew, or all of them if no split drew any.

    A version that is no arm of its split was not drawn. It stood in for an arm that didn't load.
    """
    drawn = [
        cell
        for cell in cells
        if cell.split and cell.version in (shares_of(cell.split) or [cell.version])
    ]
    return drawn or cells


def by_split(cells: list[Cell]) -> dict[str | None, list[Cell]]:
    splits = defaultdict(list)
    for cell in cells:
        splits[cell.split].append(cell)
    return splits


def contests(cells: list[Cell]) -> dict[str, list[Pair]]:
    """Sets each version against the lowest one that it shared a split with.

    Versions that never ran side by side served different days, so they can't be compared.
    """
    meetings: dict[str, list[Pair]] = defaultdict(list)
    for arms in by_split(cells).values():
        for cell in arms:
            meetings[cell.version] += [
                (lower, cell) for lower in arms if _rank(lower.version) < _rank(cell.version)
            ]
    found = {}
    for version in in_order(version for version, pairs in meetings.items() if pairs):
        baseline = in_order(lower.version for lower, _ in meetings[version])[0]
        found[version] = [pair for pair in meetings[version] if pair[0].version == baseline]
    return found


def weights_of(pairs: list[Pair]) -> dict[Pair, float]:
    """Returns each split's part in a difference, as Mantel and Haenszel weigh strata.

    Both versions get the same weights. Otherwise a ramp would give the newer version more of the
    later days, and a change over time would pass for a difference between the versions.
    """
    sizes = {(a, b): a.requests * b.requests / (a.requests + b.requests) for a, b in pairs}
    return {pair: size / sum(sizes.values()) for pair, size in sizes.items()}


def _rank(version: str) -> tuple[int, str]:
    return len(version), version
