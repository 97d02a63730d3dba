"""Real replicas share a split and a log, over every transport, through a full disk and a kill."""

import json
import math
import resource
import struct
from contextlib import ExitStack

import pytest
import xxhash

from tests.helpers.experimenting import ask, demo_versions, put_split, rows_in, version_of
from tests.helpers.experimenting import send_feedback as feedback
from tests.helpers.grpc_clients import GrpcClient, infer_request
from tests.helpers.operating import InProcess
from tests.helpers.server import Server, wait_until

# Experiments that are running depend on these arms of `home` split 1=50 2=50. They never change.
USERS = ["u0", "u1", "u2", "u3", "u4", "u5", "17", "-3", "", "Zoë", "用户", "🙂", 'a"b\\', "x" * 40]
ARMS = "12122112212211"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    put_split(demo_versions(folder / "models" / "home"), {1: 50, 2: 50})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--grpc-port", 0, "--http-workers", 2, "--log-flush-seconds", 0.2
    with Server(folder / "models", "--log-predictions", folder / "logs", *flags) as server:
        yield server


def documented_arm(user):
    def wait(version):
        seed = xxhash.xxh64_intdigest(f"home 1 2: {version}".encode())
        return -math.log(((xxhash.xxh64_intdigest(user.encode(), seed) >> 12) + 0.5) / 2**52) / 50

    return min("12", key=wait)


def packed(text):
    return struct.pack("<I", len(text.encode())) + text.encode()


def over_binary(server, user):
    parts = {"item": packed("m1"), "user": packed(user)}
    inputs = [
        {"name": n, "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": len(own)}}
        for n, own in parts.items()
    ]
    head = json.dumps({"inputs": inputs}).encode()
    length = {"Inference-Header-Content-Length": len(head)}
    return version_of(server.post("home", head + b"".join(parts.values()), length))


def over_grpc(client, user):
    request = infer_request("home", {}, explain=True)
    for name, value in ("item", "m1"), ("user", user):
        request.inputs.add(name=name, datatype="BYTES", shape=[1])
        request.raw_input_contents.append(packed(value))
    response, call = client.stub("ModelInfer").with_call(request)
    assert json.loads(response.parameters["explanation"].string_param)["user"]["values"] == [[user]]
    assert dict(call.trailing_metadata())["x-model-version"] == response.model_version
    return response.model_version


def test_a_user_has_one_arm_on_every_transport_and_replica(folder, server):
    with (
        GrpcClient(server.grpc_address) as client,
        InProcess(folder / "models", log_predictions=folder / "logs") as other,
    ):
        for arm_of in [
            documented_arm,
            lambda user: version_of(server.predict("home", ask(user, ["m1"]))),
            lambda user: version_of(other.predict("home", ask(user, ["m1"]))),
            lambda user: version_of(
                server.recommend("home", {"context": {"user": user}, "top_k": 1})
            ),
            lambda user: over_binary(server, user),
            lambda user: over_grpc(client, user),
        ]:
            assert "".join(map(arm_of, USERS)) == ARMS
    wait_until(lambda: len(rows_in(folder / "logs" / "predictions")) == 5 * len(USERS))
    rows = rows_in(folder / "logs" / "predictions")
    assert {(row["unit"], row["version"]) for row in rows} == set(zip(USERS, ARMS, strict=True))
    assert {row["route"] for row in rows} == {"predict", "recommend", "infer", "grpc"}


def test_a_full_disk_drops_and_counts_and_refuses_feedback(folder, server):
    logs, unlimited = folder / "logs", resource.RLIM_INFINITY
    before = len(rows_in(logs / "predictions"))
    with ExitStack() as later:
        # Like a full disk, this limit lets a write begin, and then fails it.
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (60, unlimited))
        later.callback(
            resource.prlimit, server.process.pid, resource.RLIMIT_FSIZE, (unlimited,) * 2
        )
        ids = [server.predict("home", ask()).id for _ in range(5)]
        feedback(server, ids[0], clicked=[0]).assert_refused(503, "can't be written", "again")
        wait_until(
            lambda: server.metric("embserve_prediction_log_dropped_total", reason="disk") == 5
        )
    assert len(rows_in(logs / "predictions")) == before

    assert feedback(server, ids[0], clicked=[0]).json() == {"counted": True}
    assert server.predict("home", ask()).status == 200
    wait_until(lambda: len(rows_in(logs / "predictions")) == before + 2)
    assert [row["request_id"] for row in wait_until(lambda: rows_in(logs / "feedback"))] == ids[:1]


def test_a_kill_leaves_whole_files_and_loses_no_feedback(folder, tmp_path, monkeypatch):
    flags = "--log-predictions", tmp_path, "--log-flush-seconds", 600, "--log-queue-bytes", "1MB"
    with Server(folder / "models", *flags) as server:
        while not list(tmp_path.glob(".pending/*.draft")):
            id_ = server.predict("home", ask(items=["m1"] * 500)).id
        with InProcess(folder / "models", log_predictions=tmp_path):  # It must leave the files be.
            assert feedback(server, id_, clicked=[3]).status == 200
        assert feedback(server, id_, clicked=[4]).status == 200
        server.process.kill()
    assert not rows_in(tmp_path / "predictions") + rows_in(tmp_path / "feedback")
    (journal,) = tmp_path.glob(".pending/*.journal")
    with journal.open("a") as file:
        file.write('{"request_id": "torn')
    monkeypatch.setattr("embserve.experiments.log.folder._SECONDS_TO_LOCK", 0)
    with InProcess(folder / "models", log_predictions=tmp_path):
        pass
    assert [row["position"] for row in rows_in(tmp_path / "feedback")] == [3, 4]
    assert not list((tmp_path / ".pending").iterdir())
