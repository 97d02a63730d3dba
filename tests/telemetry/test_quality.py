import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from embserve import QualityMetrics
from tests.helpers.server import wait_until


@pytest.mark.parametrize("scores", ["spread", "tied", "rare clicks", "narrow"])
def test_matches_scikit_learn(scores):
    rng = np.random.default_rng(0)
    logits = rng.normal(
        -7 if scores == "rare clicks" else 0, 0.05 if scores == "narrow" else 2, 40_000
    )
    predictions = 1 / (1 + np.exp(-(logits.round() if scores == "tied" else logits)))
    labels, weights = rng.random(len(logits)) < predictions, rng.uniform(0, 3, len(logits))
    quality = QualityMetrics()
    with ThreadPoolExecutor(8) as threads:
        assert all(
            threads.map(quality.update, *(np.split(a, 100) for a in (predictions, labels, weights)))
        )
    found, rate = quality.compute(), np.average(labels, weights=weights)
    entropy = log_loss(labels, np.full(len(labels), rate), sample_weight=weights)
    assert found["auc"] == pytest.approx(
        roc_auc_score(labels, predictions, sample_weight=weights), abs=1e-4
    )
    assert found["normalized_entropy"] == pytest.approx(
        log_loss(labels, predictions, sample_weight=weights) / entropy
    )
    assert found["calibration"] == pytest.approx(np.average(predictions, weights=weights) / rate)
    assert (found["click_rate"], found["count"]) == (pytest.approx(rate), 40_000)


def stall(quality):
    """Holds up the thread until the returned event is set."""
    holding, go_on = threading.Event(), threading.Event()
    threading.Thread(
        target=quality._history.with_lock, args=(lambda _: (holding.set(), go_on.wait()),)
    ).start()
    holding.wait()
    return go_on


@pytest.mark.parametrize(
    "make", [np.array, torch.tensor, lambda values: torch.tensor(values).double()]
)
def test_reusing_the_arguments_changes_no_metric(make):
    quality = QualityMetrics()
    go_on = stall(quality)
    arguments = [make([0.25, 0.75]), make([0.0, 1.0]), make([3.0, 1.0])]
    for _ in range(2):
        quality.update(*arguments)
    for argument in arguments:
        argument[:] = 0
    go_on.set()
    found = quality.compute()
    assert (found["auc"], found["click_rate"], found["calibration"]) == (1, 0.25, 1.5)


@pytest.mark.parametrize("bound", [{"max_queued_updates": 3}, {"max_queued_rows": 7}])
def test_a_full_queue_drops_and_counts(bound):
    quality = QualityMetrics(**bound)
    go_on = stall(quality)
    assert [quality.update([0.5, 0.5], [0, 1]) for _ in range(5)] == [True] * 3 + [False] * 2
    go_on.set()
    assert (quality.compute()["count"], quality.dropped) == (6, 2)
    assert quality.update([0.5], [1])


def test_the_window_slides():
    now = [0.0]
    quality = QualityMetrics(window_seconds=100, clock=lambda: now[0])
    assert quality.compute()["click_rate"] is None
    quality.update([0.0, 1.0], [0, 0])
    now[0] = 60
    quality.update(torch.tensor([[0.5]], dtype=torch.bfloat16, requires_grad=True), [True])
    assert quality.compute(window=True) == quality.compute()
    now[0] = 111
    window = quality.compute(window=True)
    assert (window["count"], window["auc"], window["normalized_entropy"]) == (1, None, None)
    assert quality.compute()["auc"] == 0.5


@pytest.mark.parametrize(
    "arguments",
    [([0.5], [1, 0]), ([1.5], [1]), ([np.nan], [1]), ([0.5], [-1]), ([0.5], [1], [np.inf])],
)
def test_refuses_bad_updates(arguments):
    quality = QualityMetrics()
    with pytest.raises(ValueError, match="must"):
        quality.update(*arguments)
    assert quality.compute()["count"] == 0


def test_its_thread_runs_only_while_labels_come(monkeypatch):
    monkeypatch.setattr("embserve.telemetry.quality._IDLE_SECONDS", 0.01)
    quality = QualityMetrics()
    for count in 1, 2:
        before, go_on = set(threading.enumerate()), stall(quality)
        quality.update([0.5], [1])
        (thread,) = [t for t in set(threading.enumerate()) - before if t.name == "embserve-quality"]
        go_on.set()
        wait_until(lambda thread=thread: not thread.is_alive())
        assert quality.compute()["count"] == count


@pytest.mark.parametrize(
    ("labels", "weights"), [([1, 0], [1e-200, 1e-200]), ([5e-324, 0], [1, 10]), ([1, 0], [0, 0])]
)
def test_extreme_labels_and_weights_give_numbers_or_none(labels, weights):
    quality = QualityMetrics()
    quality.update([0.9, 0.1], labels, weights)
    assert all(value is None or np.isfinite(value) for value in quality.compute().values())
