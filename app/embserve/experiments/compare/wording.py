"""Says in sentences what a comparison found. The terminal, the JSON and the report share them."""

import math

from embserve.experiments.compare.comparison import FEWEST_CLICKERS, FEWEST_USERS
from embserve.experiments.compare.design import is_by_user
from embserve.experiments.compare.figures import change, counted, interval_of, percent
from embserve.experiments.compare.intervals import growth_needed
from embserve.experiments.compare.results import Outcome, Results, Split

# Beyond this factor, the estimate is too close to zero to say how much data would settle it.
_MOST_GROWTH = 50


def period(results: Results) -> str:
    first, last = (f"{t:%Y-%m-%d %H:%M}" for t in (results.first_request, results.last_request))
    return f"{counted(results.requests, 'request')}, from {first} to {last} UTC"


def verdict(results: Results) -> str:
    return " ".join(" ".join(parts) for _, *parts in verdicts(results))


def verdicts(results: Results) -> list[tuple[Outcome, str, str]]:
    """Returns an outcome, a conclusion and its grounds, for each version that has a baseline."""
    if results.differences:
        return [(d.outcome, *_verdict(results, name)) for name, d in results.differences.items()]
    if len(results.versions) > 1:
        grounds = "No two versions shared a split."
    else:
        grounds = f"Only version {next(iter(results.versions))} answered these requests."
    advice = "Give two versions a share of the users with `embserve split`."
    return [(Outcome.TOO_LITTLE_DATA, "There is nothing to compare.", f"{grounds} {advice}")]


def _verdict(results: Results, name: str) -> tuple[str, str]:
    difference = results.differences[name]
    rate, baseline = difference.click_rate, difference.baseline
    if difference.outcome is Outcome.TOO_LITTLE_DATA or (ends := rate.numbers) is None:
        return (
            f"More data is needed to compare version {name} with version {baseline}.",
            f"A verdict takes {FEWEST_USERS} users for each, and enough clicks to expect some "
            f"from {FEWEST_CLICKERS} of them.",
        )
    estimate, level = ends[0], difference.baseline_click_rate
    relative = f", or {estimate / level:+.1%}" if level else ""
    grounds = (
        f"The click rate differs by {change('click_rate', estimate)} points{relative} "
        f"(95% interval: {interval_of('click_rate', rate)} points)."
    )
    if difference.outcome is Outcome.UNDECIDED:
        growth = growth_needed(*ends)
        outlook = "If there is a difference, finding it would take far more users."
        if growth <= _MOST_GROWTH:
            outlook = (
                f"If the true difference is that large, about {math.ceil(growth)} times as many "
                "users would show it."
            )
        conclusion = f"More data is needed to tell version {name} from version {baseline}."
        return conclusion, f"{grounds} {outlook}"

    if difference.outcome is Outcome.CONFOUNDED:
        doubt = "the split is faulty" if results.splits else "no split chose the versions"
        return (
            f"Version {name} has a {'higher' if estimate > 0 else 'lower'} click rate than version "
            f"{baseline}: the difference is real, but {doubt}, so it may have another cause.",
            grounds,
        )
    conclusion = f"Version {name} is {difference.outcome} than version {baseline}"
    return f"{conclusion}: the difference is real.", grounds


def warnings(results: Results) -> list[str]:
    found = []
    if not results.splits and results.differences:
        found.append(
            "The log records no split, so the traffic was not randomized. The versions may have "
            "had different users or different days, which can change clicks as much as a model."
        )
    if count := results.requests_left_out:
        found.append(
            f"Left out {count:,} of {counted(count + results.requests, 'request')}, which no split "
            "drew: they named a version, came before or after the split, or went to a stand-in."
        )
    for text, split in results.splits.items():
        found += _split_warnings(text, split)
    lowest = next(iter(results.versions))
    found += [
        f"Version {name} never shared a split with version {lowest}, so it is compared with "
        f"version {difference.baseline}."
        for name, difference in results.differences.items()
        if difference.baseline != lowest
    ]
    return found + _feedback_warnings(results)


def _split_warnings(text: str, split: Split) -> list[str]:
    found = []
    if split.is_off:
        total = sum(arm.users for arm in split.arms.values())
        shares = ", ".join(
            f"version {name} has {percent(arm.users / total)} ({arm.users:,})"
            for name, arm in split.arms.items()
        )
        found.append(
            f'The {"users" if is_by_user(text) else "requests"} are off from the split "{text}" by '
            f"more than chance: {shares}. Look for a version that didn't load, or for requests "
            "that failed or weren't logged."
        )
    if mixed := max(arm.users_also_in_another_arm for arm in split.arms.values()):
        found.append(
            f'{counted(mixed, "user")} got more than one version under the split "{text}", as when '
            "one version stands in for another that didn't load. Leave that time out with --since."
        )
    return found


def _feedback_warnings(results: Results) -> list[str]:
    feedback, found = results.feedback, []
    events = counted(feedback.events, "feedback event")
    if not feedback.events:
        found.append("The log has no feedback, so nothing was clicked. Send it to /v1/feedback.")
    if feedback.without_row:
        found.append(
            f"{feedback.without_row:,} of {events} matched no row: the reply had no such item or "
            "position. Keys must be the catalog's, and positions count from 0."
        )
    if feedback.without_request:
        found.append(
            f"{feedback.without_request:,} of {events} matched no row: the log has no such "
            "request. It was sampled out, dropped or removed, or its id is wrong."
        )
    return found


def notes(results: Results) -> list[str]:
    """Says how to read the figures."""
    found = [_about_users(results), "NDCG is by served position, over the requests with a click."]
    if not results.score_columns:
        found.append("AUC and calibration need a score: name an output with --score.")
    elif results.score_columns != ["probability"]:
        found.append(f"AUC and calibration use {' and '.join(results.score_columns)}.")
    if len(results.splits) > 1:
        found.append(
            "Differences are taken within each split and then averaged, so they need not equal "
            "the differences of the versions' totals."
        )
    return found


def _about_users(results: Results) -> str:
    anonymous = results.requests_without_user
    if anonymous == results.requests:
        return (
            "The log has no unit, so each request counts as a user of its own. If users come "
            "back, name their input with --by."
        )
    source = f"the input {results.user_input!r}" if results.user_input else "the column 'unit'"
    others = f" Each request without one ({anonymous:,} in all) counts as a user." * bool(anonymous)
    return f"Intervals treat the user as the unit, and users come from {source}.{others}"
