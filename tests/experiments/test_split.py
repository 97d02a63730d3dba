"""A split sends each user to one version, and follows its file as servers follow a pin."""

import shutil
from collections import Counter

import pytest
import torch

from embserve.errors import ModelError
from embserve.storage.survey import Survey
from tests.helpers.experimenting import ask, demo_versions, put_split, version_of
from tests.helpers.models import bare_tables, store
from tests.helpers.operating import InProcess, command, flip_last_byte, publish, value_of
from tests.helpers.server import tensor, wait_until

USERS = [f"u{number}" for number in range(150)]


@pytest.fixture
def home(tmp_path):
    return demo_versions(tmp_path / "models" / "home", 3)


def arms(server, users=USERS):
    return {user: version_of(server.predict("home", ask(user))) for user in users}


def follow(server, model, shares, by="user"):
    put_split(model, shares, by)
    assert server.control(model.name, "load").status == 200


def test_a_ramp_moves_nobody_back_and_another_pair_draws_other_users(home):
    with InProcess(home.parent) as server:
        follow(server, home, {1: 80, 2: 20})
        few = {user for user, arm in arms(server).items() if arm == "2"}
        follow(server, home, {1: 50, 2: 50})
        half = {user for user, arm in arms(server).items() if arm == "2"}
        follow(server, home, {1: 50, 3: 50})
        other = {user for user, arm in arms(server).items() if arm == "3"}
        assert server.index("home").keys() == {"1", "3"}
        assert server.metric("embserve_split_percent", version="3") == 50
    assert few < half
    assert (15 < len(few) < 45, 55 < len(half) < 95, 20 < len(half & other) < 55) == (True,) * 3


def test_every_form_of_a_request_gets_its_first_rows_arm(home):
    put_split(home, {1: 34, 2: 33, 3: 33})
    with InProcess(home.parent) as server:
        for user, arm in arms(server, map(str, range(12))).items():
            rows = [{"item": "m1", "user": [int(user)]}, {"item": "m2", "user": "other"}]
            many = [{"item": "m1"}] * 2000  # A worker finds the unit in a body this large.
            item = tensor("item", ["m1", "m2"])
            keyed = [tensor("sparse.values", [user, "other", "m1", "m2"])]
            replies = [
                server.predict("home", {"instances": rows}),
                server.predict("home", {"context": {"history": ["user"]}, "instances": rows}),
                server.predict("home", {"instances": many, "context": {"user": float(user)}}),
                server.recommend("home", {"top_k": 1, "context": {"history": [], "user": user}}),
                server.infer("home", {"item": ["m1"] * 4000, "user": [int(user)]}),
                server.post("home", {"inputs": [item, tensor("user", [[user], ["other"]])]}),
                server.post(
                    "home",
                    {
                        "inputs": [
                            item,
                            tensor("user", [user, "a"]),
                            tensor("user.offsets", [0, 1, 2]),
                        ]
                    },
                ),
                server.post(
                    "home", {"inputs": [*keyed, tensor("sparse.lengths", [1, 1, 0, 0, 1, 1, 0, 0])]}
                ),
            ]
            assert [version_of(reply) for reply in replies] == [arm] * len(replies)
            assert replies[-1].json()["model_version"] == arm
            assert server.get(f"/v2/traces/{replies[0].id}").json()["version"] == arm
        follow(server, home, {1: 34, 2: 33, 3: 33}, by="item")
        for item in "m1", "m2", "m3", "m4", "m5", "m6":
            values = {"sparse.values": ["u1", "u2", "m9", item, "m7"]}
            reply = server.infer("home", values | {"sparse.lengths": [1, 1, 0, 1, 1, 1, 0, 0]})
            assert version_of(reply) == version_of(server.predict("home", ask(items=[item])))


def test_requests_are_drawn_without_a_unit_and_a_named_version_wins(home):
    put_split(home, {1: 75, 2: 25, 3: 0}, by=None)
    with InProcess(home.parent) as server:
        drawn = Counter(version_of(server.predict("home", ask())) for _ in range(200))
        assert (drawn.keys(), 15 < drawn["2"] < 90) == ({"1", "2"}, True)
        assert version_of(server.predict("home/versions/3", ask())) == "3"
        assert server.metric("embserve_requests_total", version="2") == drawn["2"]

        follow(server, home, {1: 50, 2: 50}, by="history")
        assert {version_of(server.predict("home", ask())) for _ in range(40)} == {"1", "2"}


def test_a_bad_request_is_refused_as_it_would_be_without_a_split(home):
    bodies = [b"", b"[", b'{"context": {"user": 1.5}, "instances": [{"item": "m1"}]}', b"{}"]
    bodies += [b'{"instances": [{"user": [[', b'{"instances": [], "context": 3}']
    tensors = [{"user": [1.5]}, {"user": ["a"], "user.lengths": [-1]}, {"user": [True]}]
    tensors += [{"user": ["a"], "user.offsets": [5, 9]}, {"sparse.values": ["a"]}]
    with InProcess(home.parent) as server:

        def refusals():
            replies = [server.predict("home", body) for body in bodies]
            replies += [server.post("home", body) for body in bodies]
            replies += [server.infer("home", own | {"item": ["m1"]}) for own in tensors]
            assert all(reply.headers["x-model-version"] for reply in replies)
            return [(reply.status, reply.json()["error"]) for reply in replies]

        before = refusals()
        follow(server, home, {1: 50, 2: 50})
        assert refusals() == before
        assert server.metric("embserve_request_contexts_open") == 0
        assert "x-model-version" not in server.predict("nothing", ask()).headers


def test_the_version_that_was_served_stands_in_for_a_broken_arm(tmp_path, caplog):
    model = tmp_path / "m"
    for number in 1, 2, 3:
        publish(model, number)
    whole = (model / "2" / "tables.safetensors").read_bytes()
    flip_last_byte(model / "2" / "tables.safetensors")

    def answers():
        return {value_of(server, "m", id_) for id_ in range(4) for _ in range(12)}

    with InProcess(tmp_path, watch=True) as server:
        put_split(model, {1: 50, 2: 50}, by=None)
        wait_until(lambda: server.metric("embserve_split_arm_failed", version="2") == 1)
        assert answers() == {1, 3}
        assert server.index("m")["2"][0] == "UNAVAILABLE"
        assert server.get("/v2/health/ready").status == 200
        assert [r.stand_in for r in caplog.records if hasattr(r, "stand_in")] == ["3"]
        server.control("m", "load").assert_refused(400, "version 2")

    with InProcess(tmp_path, watch=True) as server:  # Nothing was served, so an arm stands in.
        assert answers() == {1}
        (model / "2" / "tables.safetensors").write_bytes(whole)
        wait_until(lambda: server.metric("embserve_split_arm_failed") == 0)
        assert answers() == {1, 2}

        (model / "split").write_text("1=90")  # A damaged file changes nothing.
        wait_until(lambda: "" in server.service.repository.models["m"].refused)
        assert answers() == {1, 2}

        put_split(model, {1: 50, 2: 50}, by=None)
        shutil.rmtree(model / "2")
        wait_until(lambda: answers() == {1})
        publish(model, 2, feature="g")
        wait_until(lambda: "can't take" in server.index("m").get("2", ("", ""))[1])
        assert answers() == {1}


def test_a_split_sends_no_rows_or_traffic_to_a_version_that_they_were_not_meant_for(tmp_path):
    model = tmp_path / "m"
    for number in 1, 2, 3:
        publish(model, number)
    put_split(model, {1: 50, 2: 50, 3: 0}, by=None)
    with InProcess(tmp_path, watch=True) as server:
        server.put_rows("m", [1], [[7, 7]]).assert_refused(409, "name a version")
        assert server.put_rows("m/versions/1", [1], [[7, 7]]).status == 200
        shutil.rmtree(model / "2")
        wait_until(lambda: server.metric("embserve_split_arm_failed") == 1)
        assert {value_of(server, "m", 1) for _ in range(30)} == {7}
        put_split(model, {1: 50, 3: 50}, by=None)
        wait_until(lambda: server.put_rows("m", [1], [[9, 9]]).status == 200)
        assert [value_of(server, f"m/versions/{number}", 1) for number in (1, 3)] == [7, 9]


def test_an_abandoned_arm_does_not_stand_in_for_the_next(tmp_path):
    model = tmp_path / "m"
    for number in 1, 2, 3:
        publish(model, number)
    flip_last_byte(model / "3" / "tables.safetensors")
    put_split(model, {1: 60, 2: 40}, by=None)
    with InProcess(tmp_path, watch=True) as server:
        put_split(model, {1: 60, 3: 40}, by=None)
        wait_until(lambda: server.metric("embserve_split_arm_failed") == 1)
        assert {value_of(server, "m") for _ in range(30)} == {1}


def test_a_pin_ends_a_split_and_clearing_one_returns_to_the_pin(tmp_path):
    model = tmp_path / "m"
    for number in 1, 2, 3:
        publish(model, number)
    command("pin", model, 1)
    with InProcess(tmp_path, watch=True) as server:
        assert "2=99.5 3=0.5 by f" in command("split", model, "3=.5%", "2=99.5", "--by", "f")
        assert "split 2=99.5" in command("inspect", model)
        wait_until(lambda: server.index("m").keys() == {"2", "3"})
        assert "version 1 takes all" in command("split", model, "--clear")
        wait_until(lambda: value_of(server, "m") == 1)
        command("split", model, "1=50", "2=50")
        command("pin", model, 3)
        wait_until(lambda: server.index("m").keys() == {"3"})
    assert Survey.of(model).split is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("1=90 2=20", "sum to 100, not 110"),
        ("1=100", "two or more"),
        ("1=50 1=50", "named twice"),
        ("1=110 2=-10", "VERSION=PERCENT"),
        ("1=nan 2=10", "VERSION=PERCENT"),
        ("1=50 9=50", "no version 9"),
        ("1=50 2=50 --by usr", "did you mean 'user'"),
        ("1=50 2=50 --by dense", "ids or text"),
        ("1=50 4=50", "version . can't take version .'s requests"),
        ("1=50 3=50", "version 3"),
        ("1=50 2=50 --clear", "--clear"),
        ("", "--clear"),
    ],
)
def test_a_split_that_cannot_work_is_refused(home, arguments, words):
    flip_last_byte(home / "3" / "tables.safetensors")
    other = store(bare_tables({"t": torch.ones(4, 2)}, {"user": ("t", "sum")}), home.parent / ".x")
    (other / "1").rename(home / "4")
    with pytest.raises(ModelError, match=words):
        command("split", home, *arguments.split())
    assert not (home / "split").exists()
