"""Feedback counts for the version that answered, or its sender is told why not."""

import shutil
import time

import pytest

from embserve import QualityMetrics
from tests.helpers.operating import InProcess
from tests.helpers.tools import ROOT

ASK = {"user": ["u1"], "item": ["m1", "m2"]}


@pytest.fixture
def repository(tmp_path):
    for name in "m", "other":
        shutil.copytree(ROOT / "models" / "demo" / "1", tmp_path / name / "1")
    return tmp_path


def feedback(server, request_id, model="m"):
    return server.post(model, {"request_id": request_id, "labels": [1, 0]}, route="feedback")


def labels_of(server, model):
    return server.get(f"/v2/models/{model}/quality").json()["total"]["count"]


def test_feedback_outlives_a_swap_a_reload_and_an_unload(repository):
    with InProcess(repository) as server:
        first, second, third = (server.infer("m", ASK).id for _ in range(3))
        (repository / "m" / "1" / "manifest.json").touch()
        assert server.control("m", "load").status == 200
        assert feedback(server, first).json() == {"counted": True}
        assert labels_of(server, "m") == 2

        shutil.copytree(repository / "m" / "1", repository / "m" / "2")
        assert server.control("m", "load").json()["version"] == "2"
        feedback(server, second, "m/versions/2").assert_refused(404, "version 1")
        assert [feedback(server, second).json()["counted"] for _ in range(2)] == [True, False]
        assert (labels_of(server, "m/versions/1"), labels_of(server, "m")) == (4, 0)

        server.control("m", "unload")
        assert feedback(server, third, "m/versions/1").json() == {"counted": True}
        assert server.metric("embserve_quality_labels_total", model="m", version="1") == 6


def test_labels_that_meet_a_full_queue_can_be_sent_again(repository, monkeypatch):
    with InProcess(repository) as server:
        with monkeypatch.context() as patch:
            patch.setattr(QualityMetrics, "update", lambda *_: False)
            ids = server.infer("m", ASK).id, server.infer("m", ASK | {"label": [1, 0]}).id
            refusal = feedback(server, ids[0])
            refusal.assert_refused(503, "again")
            assert refusal.headers["retry-after"]
        assert [feedback(server, id_).json()["counted"] for id_ in ids] == [True, True]
        assert labels_of(server, "m") == 4


def test_a_404_names_its_cause(repository):
    with InProcess(repository, feedback_bytes=500) as server:
        for id_, model, words in [
            ("nonsense", "m", "32 hexadecimal digits"),
            ("0123456789abcdef" * 2, "m", "did not issue that id"),
            (server.infer("m", {}).id, "m", "failed with 400"),
            (server.get("/v2").id, "m", "no inference"),
            (server.infer("other", ASK).id, "m", "answered by model 'other'"),
            (server.infer("m", ASK).id, "mm", "no model 'mm'"),
        ]:
            feedback(server, id_, model).assert_refused(404, words)
        crowded_out, *_ = [server.infer("m", ASK).id for _ in range(4)]
        feedback(server, crowded_out).assert_refused(404, "--feedback-bytes")
    with InProcess(repository, feedback_seconds=0.01) as server:
        id_ = server.infer("m", ASK).id
        time.sleep(0.02)
        feedback(server, id_).assert_refused(404, "expired", "--feedback-seconds")
    with InProcess(repository, feedback_bytes=0) as server:
        feedback(server, server.infer("m", ASK).id).assert_refused(404, "--feedback-bytes is 0")
