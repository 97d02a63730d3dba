"""Turns sums over users into a 95% interval for a difference, and tests a split's shares.

The textbook interval, the difference plus or minus two standard errors, is too narrow when a few
users send much of the traffic or one arm is small. Three things correct that: the variance is the
jackknife's, the degrees of freedom count users by their weight, and each version's own interval is
skewed as a rate is. `make benchmark-comparing` measures the result.
"""

import math
from typing import NamedTuple

from scipy import special

from embserve.experiments.compare.results import Interval

_TAIL = 0.025
_POWER = 0.8
# Sums of floats differ by about this much when they should be equal.
_ROUNDING = 1e-12


class Spread(NamedTuple):
    """How a metric varies between users, under the baseline (a) and the other version (b)."""

    variance_a: float
    variance_b: float
    covariance: float  # This comes from users who had both versions.
    # Kish's effective sample size: the number of equally active users that would weigh the same.
    effective_a: float
    effective_b: float
    users_a: int
    users_b: int


def difference(a: float, b: float, spread: Spread, is_share: bool) -> Interval:
    """Returns the interval of b - a. `is_share` says that the metric can't exceed 1.

    The versions' own intervals are combined by Zou and Donner's method (MOVER).
    """
    estimate = b - a if abs(b - a) > _ROUNDING else 0.0
    if min(spread.users_a, spread.users_b) < 2:
        return Interval(estimate)
    errors = math.sqrt(spread.variance_a), math.sqrt(spread.variance_b)
    quantile = float(special.stdtrit(_degrees_of_freedom(spread), 1 - _TAIL))
    down_a, up_a = _margins(a, quantile * errors[0], spread.effective_a, is_share)
    down_b, up_b = _margins(b, quantile * errors[1], spread.effective_b, is_share)
    correlation = spread.covariance / math.prod(errors) if min(errors) > _ROUNDING else 0

    def combined(x: float, y: float) -> float:
        return math.sqrt(max(0, x * x + y * y - 2 * correlation * x * y))

    return Interval(estimate, estimate - combined(down_b, up_a), estimate + combined(up_b, down_a))


def growth_needed(estimate: float, low: float, high: float) -> float:
    """By what factor the users must grow to find a true difference of `estimate` 4 times in 5."""
    margin = estimate - low if estimate > 0 else high - estimate
    detectable = margin * float(1 + special.ndtri(_POWER) / special.ndtri(1 - _TAIL))
    return (detectable / estimate) ** 2 if estimate else math.inf


def chance_of_counts(counts: list[int], shares: list[float]) -> float:
    """Returns the p-value of a split's counts, given the shares that were asked for.

    Each arm gets an exact binomial test, because chi-square cries wolf when an arm is tiny.
    """
    total = sum(counts)
    tails = (
        min(special.bdtr(count, total, share), special.bdtrc(count - 1, total, share))
        for count, share in zip(counts, shares, strict=True)
    )
    tests = len(counts) if len(counts) > 2 else 1  # With two arms, one's test is the other's.
    return min(1.0, 2 * tests * float(min(tails)))


def _degrees_of_freedom(spread: Spread) -> float:
    """This is the Welch-Satterthwaite formula."""
    arms = (spread.variance_a, spread.effective_a), (spread.variance_b, spread.effective_b)
    doubt = sum(variance**2 / max(1, users - 1) for variance, users in arms)
    return (spread.variance_a + spread.variance_b) ** 2 / doubt if doubt else 1


def _margins(value: float, margin: float, users: float, is_share: bool) -> tuple[float, float]:
    """Returns how far one version's interval reaches below and above its value.

    The interval is symmetric in the logit of a share, and in the logarithm of any other ratio.
    """
    if not is_share:
        stretch = math.exp(min(margin / value, 20)) if value else 1
        return value - value / stretch, value * stretch - value
    if min(value, 1 - value) < _ROUNDING:
        # Users who all did the same show no variance. Clopper and Pearson's bound still holds.
        bound = 1 - _TAIL ** (1 / users)
        return (0, bound) if value < 0.5 else (bound, 0)
    centre, reach = special.logit(value), margin / (value * (1 - value))
    low, high = special.expit([centre - reach, centre + reach])
    return value - float(low), float(high) - value
