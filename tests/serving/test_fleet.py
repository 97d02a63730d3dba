"""What matters when a server has many models, or is one replica of many."""

import shutil
import threading

import pytest

import embserve
from embserve.settings import Settings
from tests.helpers.operating import InProcess, flip_last_byte, publish, value_of
from tests.helpers.server import wait_until


@pytest.fixture
def one_broken(tmp_path):
    publish(tmp_path / "good", 1)
    publish(tmp_path / "broken", 1, spoil=lambda own: flip_last_byte(own / "tables.safetensors"))
    return tmp_path


@pytest.mark.parametrize(
    ("required", "words"),
    [
        ([], "checksum"),
        (["good"], None),
        (["good", "broken"], "checksum"),
        (["god"], "did you mean 'good'"),
    ],
)
def test_only_the_required_models_decide_readiness(one_broken, required, words):
    with InProcess(one_broken, require=required) as server:
        ready = server.get("/v2/health/ready")
        assert ready.status == (503 if words else 200)
        assert not words or words in ready.json()["error"]
        assert server.metric("embserve_ready") == (not words)
        assert (
            'embserve_model_ready{model="broken",version=""} 0'
            in server.get("/metrics").body.decode()
        )
        assert (value_of(server, "good"), value_of(server, "broken")) == (1, 503)


def test_a_required_model_may_arrive_later_and_may_not_be_unloaded(one_broken):
    with InProcess(one_broken, require=["late"], watch=True) as server:
        assert server.get("/v2/health/ready").status == 503
        publish(one_broken / "late", 1)
        wait_until(lambda: server.get("/v2/health/ready").status == 200)
        server.control("late", "unload")
        assert "not loaded" in server.get("/v2/health/ready").json()["error"]


def test_required_models_are_listed_in_a_variable_or_by_repeating_the_flag(monkeypatch):
    assert Settings(require=["a,b", "c"]).require == ("a", "b", "c")
    monkeypatch.setenv("EMBSERVE_REQUIRE", "a, b,")
    assert Settings().require == ("a", "b")


def test_many_models_share_their_threads_and_each_gets_its_updates(tmp_path):
    first = publish(tmp_path / "m0", 1).parent
    for number in range(1, 60):
        shutil.copytree(first, tmp_path / f"m{number}")
    before = threading.active_count()
    with InProcess(tmp_path, threads=2) as server:
        assert {value_of(server, f"m{number}") for number in range(60)} == {1}
        for value in 5, 6:
            embserve.update_rows(tmp_path / "m41", "t", [0], [[value] * 2])
            wait_until(lambda value=value: value_of(server, "m41") == value)
        assert threading.active_count() - before < 25
