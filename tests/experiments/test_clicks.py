"""Clicks add up, repeats count once, and a log lets any replica take them."""

import pytest

from embserve import QualityMetrics
from tests.helpers.experimenting import ask, demo_versions, rows_in
from tests.helpers.experimenting import send_feedback as feedback
from tests.helpers.operating import InProcess, publish

ITEMS = ["m1", "m2", "m3", "m4"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    publish(root / "rows", 1)
    return demo_versions(root / "home", 1).parent


def quality(server, model="home"):
    return server.get(f"/v2/models/{model}/quality").json()


def test_a_second_click_adds_to_the_first_and_a_repeat_does_not(models):
    with InProcess(models) as server:
        reply = server.predict("home", ask(items=ITEMS, top_k=3))
        shown = reply.json()["predictions"]
        first, _, last = (ITEMS[row["index"]] for row in shown)
        sent = [{"clicked": []}, {"clicked": [first]}, {"clicked": [0]}, {"clicked": [last, last]}]
        sent += [{"labels": [1, 0, 0]}, {"labels": [0, 0.1, 0], "weights": [1, 3, 1]}] * 2
        counted = [feedback(server, reply.id, **own).json()["counted"] for own in sent]
        assert counted == [True, True, False, True, False, True, False, False]

        at_once = QualityMetrics()
        at_once.update([row["probability"] for row in shown], [1, 0.1, 1], [1, 3, 1])
        found = quality(server)
        assert found["total"] == pytest.approx(at_once.compute())
        assert found["window"] == pytest.approx(at_once.compute() | {"seconds": 3600})


def test_a_late_click_changes_the_window_of_its_reply():
    now = 0
    metrics = QualityMetrics(100, clock=lambda: now)
    metrics.update([0.2, 0.7], [0, 0])
    now = 500
    metrics.update([0.5], [1])
    metrics.revise([0.2, 0.7], ([0, 0], [1, 1]), ([0, 1], [1, 1]), at=0)
    window, total = metrics.compute(window=True), metrics.compute()
    assert (window["count"], window["click_rate"]) == (1, 1)
    assert (total["count"], total["click_rate"], total["auc"]) == (3, pytest.approx(2 / 3), 1)


def test_recommendations_and_models_without_a_score_have_a_click_rate(models):
    with InProcess(models) as server:
        reply = server.recommend("home", {"context": {"user": "u1"}, "top_k": 4})
        clicks = {"request_id": reply.id, "clicked": [reply.json()["items"][2]["item"]]}
        assert server.post("home", clicks, route="feedback").json() == {"counted": True}
        assert feedback(server, reply.id, clicked=[2]).json() == {"counted": False}
        assert quality(server)["total"]["click_rate"] == 0.25

        assert feedback(server, server.infer("rows", {"f": [0, 1]}).id, clicked=[1]).status == 200
        total = quality(server, "rows")["total"]
        assert (total["click_rate"], total["auc"], total["calibration"]) == (0.5, None, None)


def test_wrong_feedback_is_refused_and_not_logged(models, tmp_path):
    with InProcess(models, log_predictions=tmp_path) as server:
        id_, bare = server.predict("home", ask()).id, server.infer("rows", {"f": [0]}).id
        for what, words in [
            ({}, "either 'clicked' or 'labels'"),
            ({"clicked": [0], "labels": [1, 0]}, "either"),
            ({"clicks": [0]}, "did you mean 'clicked'"),
            ({"clicked": [2]}, "positions 0 to 1"),
            ({"clicked": [0, "M1"]}, "no item 'M1'"),
            *(({"clicked": [own]}, "position from 0") for own in (-1, 0.5, True, None, 2**31)),
            ({"clicked": "m1"}, "clicked"),
            ({"clicked": [0], "weights": [1, 1]}, "1 clicks, but 2 weights"),
            ({"labels": []}, "had 2 rows"),
        ]:
            feedback(server, id_, **what).assert_refused(400, words)
        feedback(server, bare, clicked=["0"]).assert_refused(400, "send their positions")
        feedback(server, "nonsense", clicked=[0]).assert_refused(404, "32 hexadecimal")
        failed = server.predict("home", {}).id
        feedback(server, failed, clicked=[0]).assert_refused(404, "failed with 400")
    assert not rows_in(tmp_path / "feedback")


def test_repeats_within_one_body_are_kept_once(models, tmp_path):
    with InProcess(models, log_predictions=tmp_path) as server:
        id_ = server.predict("home", ask(items=["m1"] * 50)).id
        assert feedback(server, id_, clicked=["m1"] * 50, weights=[*range(50)]).status == 200
    assert [event["weight"] for event in rows_in(tmp_path / "feedback")] == [49] * 50


def test_with_a_log_any_replica_takes_feedback(models, tmp_path):
    with InProcess(models, log_predictions=tmp_path, feedback_bytes=0) as first:
        id_ = first.predict("home", ask()).id
        assert feedback(first, id_, clicked=["m2"]).status == 200
    with InProcess(models, log_predictions=tmp_path) as second:
        assert feedback(second, id_.upper(), clicked=[0], weights=[2]).json() == {"counted": True}
        labels = {"request_id": id_, "labels": [0.25, 0]}
        assert second.post("home", labels, route="feedback").status == 200
        second.post("hom", labels, route="feedback").assert_refused(404, "did you mean")
    events = rows_in(tmp_path / "feedback")
    assert {event["request_id"] for event in events} == {id_}
    assert [tuple(event.values())[2:] for event in events] == [
        (None, "m2", 1, 1),
        (0, None, 1, 2),
        (0, None, 0.25, 1),
        (1, None, 0, 1),
    ]
