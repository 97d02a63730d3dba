"""The metrics agree with scikit-learn, and the intervals and verdicts can be trusted."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy import stats
from sklearn.metrics import ndcg_score, roc_auc_score

from embserve.experiments.compare import intervals
from embserve.experiments.compare.comparison import compare
from embserve.experiments.compare.question import Question
from embserve.experiments.compare.results import METRICS
from loadtest.workloads.experiments import MODEL, START, Traffic, simulate, write
from tests.helpers.comparing import compared, event, reply, write_rows


def with_column(table, name, values):
    return table.drop_columns(name).append_column(name, values)


def test_one_experiment_in_twenty_with_no_difference_excludes_zero(tmp_path):
    write(tmp_path, *simulate(Traffic(users=150, rows=3, click_rate=0.2), 0, experiments=1000))
    results = compare(Question(tmp_path, MODEL))
    assert len(results.differences) == 1000
    for metric in METRICS:
        alarms = sum(d.intervals[metric].excludes_zero for d in results.differences.values())
        assert 35 <= alarms <= 65, metric
    assert sum(split.is_off for split in results.splits.values()) <= 4


@pytest.mark.parametrize(("lift", "outcome"), [(1.3, "better"), (0.7, "worse")])
def test_a_planted_difference_is_found(tmp_path, lift, outcome):
    results = compared(write(tmp_path, *simulate(Traffic(5000, percent=10, lift=lift), 0)))
    difference = results["differences"]["2"]
    assert difference["click_rate"]["low"] < 0.1 * (lift - 1) < difference["click_rate"]["high"]
    assert difference["outcome"] == outcome
    assert results["verdict"].startswith(f"Version 2 is {outcome} than version 1: the difference")
    assert not results["warnings"]


def test_the_metrics_agree_with_scikit_learn_with_ties_weights_and_partial_labels(tmp_path):
    random, requests, rows = np.random.default_rng(0), 400, 6
    request = np.repeat(np.arange(requests), rows)
    frame = pd.DataFrame({"request_id": request, "position": np.tile(range(rows), requests)})
    frame = frame.assign(time=START, model=MODEL, version=request % 2 + 1, unit=request % 70)
    frame["split"] = np.where(request < 150, "1=50 2=50 by user", "1=51 2=49 by user")
    frame["probability"] = random.random(len(frame)).round(1)
    is_clicked = random.random(len(frame)) < frame.probability / 3
    frame["label"] = is_clicked * random.choice([0.5, 1], len(frame))
    frame["weight"] = random.uniform(0.2, 3, len(frame))
    events = frame[["request_id", "position", "label", "weight"]]
    write(tmp_path, pa.table(frame.drop(columns=["label", "weight"])), pa.table(events))

    versions = compared(tmp_path)["versions"]
    for version, own in frame.groupby("version"):
        label, weight, score = own.label, own.weight, own.probability
        weights = np.r_[weight * label, weight * (1 - label)]
        clicks = own[label > 0].groupby("request_id").weight.mean()
        gains = label[own.request_id.isin(clicks.index)].to_numpy().reshape(-1, rows)
        served = np.tile(-np.arange(rows), (len(gains), 1))
        expected = {
            "requests": 200,
            "users": 35,
            "click_rate": np.average(label, weights=weight),
            "calibration": (weight * score).sum() / (weight * label).sum(),
            "auc": roc_auc_score(np.repeat([1, 0], len(own)), [*score] * 2, sample_weight=weights),
            "ndcg": ndcg_score(gains, served, sample_weight=clicks),
        }
        found = {name: versions[str(version)][name] for name in expected}
        assert found == pytest.approx(expected, abs=1e-12)


def test_equally_active_users_get_welchs_interval(tmp_path):
    clicks = np.random.default_rng(0).binomial(4, 0.45, (2, 800))
    rows, events = [], []
    for (arm, user), count in np.ndenumerate(clicks):
        rows += reply(f"{arm}-{user}", arm + 1, rows=4)
        events += [event(f"{arm}-{user}", position) for position in range(count)]
    found = compared(write_rows(tmp_path, rows, events))["differences"]["2"]["click_rate"]
    welch = stats.ttest_ind(clicks[1] / 4, clicks[0] / 4, equal_var=False).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(welch, abs=5e-5)


def test_repeating_each_users_requests_narrows_no_interval(tmp_path):
    tables = simulate(Traffic(300), 0)
    once = compared(write(tmp_path, *tables))["differences"]["2"]
    ids = (pc.binary_join_element_wise(table["request_id"], "again", "-") for table in tables)
    write(tmp_path, *map(with_column, tables, ["request_id"] * 2, ids))
    twice = compared(tmp_path)["differences"]["2"]
    for metric in METRICS:
        assert twice[metric] == pytest.approx(once[metric])


def test_a_ramp_into_a_busier_week_is_no_difference(tmp_path):
    quiet = Traffic(4000, percent=10, click_rate=0.05)
    write(tmp_path, *simulate(quiet, 0))
    write(tmp_path, *simulate(replace(quiet, percent=50, click_rate=0.2, first_day=7), 1))
    results = compared(tmp_path)
    old, new = (version["click_rate"] for version in results["versions"].values())
    assert new - old > 0.05
    assert abs(results["differences"]["2"]["click_rate"]["estimate"]) < 0.01
    assert results["verdict"].startswith("More data is needed to tell version 2 from version 1.")
    assert not results["warnings"]


def test_users_who_had_both_versions_are_compared_with_themselves(tmp_path):
    """Each user clicks a fixed number of rows, and one more on half of the visits to version 2."""
    rows, events = [], []
    for user in range(100):
        for version in 1, 2:
            rows += reply(f"{user}-{version}", version, 10, unit=user, split="1=50 2=50")
            clicks = user % 9 + (version == 2 and user % 2)
            events += [event(f"{user}-{version}", position) for position in range(clicks)]
    found = compared(write_rows(tmp_path, rows, events))["differences"]["2"]["click_rate"]
    assert found == pytest.approx({"estimate": 0.05, "low": 0.04, "high": 0.06}, abs=0.002)


def test_a_version_is_compared_only_with_one_that_ran_beside_it(tmp_path):
    write(tmp_path, *simulate(Traffic(1000, click_rate=0.05), 0))
    later, clicks = simulate(Traffic(1000, click_rate=0.2, first_day=7), 1)
    later = with_column(later, "version", pc.add(later["version"].cast("int8"), 1))
    write(tmp_path, with_column(later, "split", pa.repeat("2=50 3=50 by user", len(later))), clicks)
    results = compared(tmp_path)
    assert [d["baseline"] for d in results["differences"].values()] == ["1", "2"]
    old, new = (results["splits"]["2=50 3=50 by user"]["arms"][v]["click_rate"] for v in "23")
    assert results["differences"]["3"]["click_rate"]["estimate"] == pytest.approx(new - old)
    assert "Version 3 never shared a split with version 1" in results["warnings"][0]


@pytest.mark.parametrize(("users", "clickers"), [(1, 1), (12, 12), (500, 4)])
def test_too_few_users_or_clicks_give_no_verdict(tmp_path, users, clickers):
    rows = [row for v in (1, 2) for u in range(users) for row in reply(f"{v}-{u}", v)]
    write_rows(tmp_path, rows, [event(f"2-{user}", 0) for user in range(clickers)])
    results = compared(tmp_path)
    assert results["differences"]["2"]["outcome"] == "too_little_data"
    assert results["differences"]["2"]["click_rate"]["estimate"] == clickers / users / 2
    assert results["verdict"].startswith("More data is needed to compare")


def test_a_small_arm_without_a_click_is_not_called_worse(tmp_path):
    rows = [row for user in range(2040) for row in reply(f"r{user}", 1 + (user >= 2000), rows=1)]
    write_rows(tmp_path, rows, [event(f"r{user}", 0) for user in range(40)])
    found = compared(tmp_path)["differences"]["2"]["click_rate"]
    assert found["low"] < found["estimate"] == -0.02 < 0 < found["high"]


def test_rounding_is_no_difference(tmp_path):
    requests = [f"r{user}" for user in range(400)]
    rows = [row for n, name in enumerate(requests) for row in reply(name, 1 + (n > 250), rows=3)]
    write_rows(tmp_path, rows, [event(name, 1, 0.7, 0.1) for name in requests])
    difference = compared(tmp_path)["differences"]["2"]
    assert (difference["outcome"], difference["click_rate"]["estimate"]) == ("undecided", 0)


def test_a_lopsided_split_is_reported_and_crowns_no_winner(tmp_path):
    rows, clicks = simulate(Traffic(3000, percent=14, lift=1.5), 0)
    write(tmp_path, with_column(rows, "split", pa.repeat("1=90 2=10 by user", len(rows))), clicks)
    results = compared(tmp_path)
    assert 'users are off from the split "1=90 2=10 by user"' in results["warnings"][0]
    assert results["differences"]["2"]["outcome"] == "confounded"
    assert "the split is faulty" in results["verdict"]


def test_one_user_in_a_tiny_arm_is_no_alarm_but_an_empty_large_arm_is():
    assert intervals.chance_of_counts([9, 1], [0.995, 0.005]) > 0.05
    assert intervals.chance_of_counts([100, 0], [0.9, 0.1]) == pytest.approx(2 * 0.9**100)


def test_the_data_needed_is_that_of_a_test_with_80_percent_power():
    assert intervals.growth_needed(1, 1 - 1.96, 1 + 1.96) == pytest.approx(2.8**2, rel=0.01)
