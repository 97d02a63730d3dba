"""The Open Inference Protocol over gRPC, with the stock clients and with a bare one."""

import asyncio
import json
import subprocess
import sys
import time
from functools import partial

import kserve
import numpy as np
import pytest
from grpc import Compression, StatusCode
from kserve.protocol.grpc import grpc_predict_v2_pb2 as kserve_messages
from tritonclient.utils import np_to_triton_dtype

from tests.helpers.busy import GatedServer, open_contexts, queued, read_reply, worker_busy
from tests.helpers.grpc_clients import GrpcClient, infer_request, triton_call, triton_process
from tests.helpers.operating import publish
from tests.helpers.reference import assert_close
from tests.helpers.server import ADMIN, ADMIN_TOKEN, Server, wait_until
from tests.helpers.tools import ROOT, make_certificate

MODELS = ["dlrm", "ebc", "ebc_weighted", "custom_pt2"]
SERVING, NOT_SERVING = 1, 2
ONE = {"f": np.array([1])}
SLOW = {"f": np.array([1]), "ballast": np.array([0])}


@pytest.fixture
def client(server):
    with GrpcClient(server.grpc_address) as connected:
        yield connected


@pytest.fixture(scope="module")
def triton(server):
    with triton_process() as process:
        call = partial(process.submit, triton_call, server.grpc_address)
        yield lambda *arguments, **options: call(*arguments, **options).result(60)


def first_output(response):
    return np.frombuffer(response.raw_output_contents[0], np.float32).tolist()


def typed(datatype, shape, field, values, model="sum"):
    tensor = {"name": "f", "datatype": datatype, "shape": shape, "contents": {field: values}}
    return {"model_name": model, "inputs": [tensor]}


def assert_failed(error, code, *words):
    assert error.code() is code, error
    assert all(word in error.details() for word in words), error.details()
    assert len(dict(error.trailing_metadata())["x-request-id"]) == 32


@pytest.mark.parametrize("model", MODELS)
def test_triton_client_gets_every_case(triton, cases, model):
    for inputs, expected in cases(model):
        _, outputs = triton("infer", model, inputs)
        for name, values in expected.items():
            assert_close(outputs[name].copy(), values)


def test_triton_client_reads_what_http_gives(triton, server, cases):
    assert triton("is_server_live") and triton("is_server_ready")
    assert [triton("is_model_ready", "dlrm", version) for version in ("", "1", "2")] == [1, 1, 0]
    assert triton("get_server_metadata", as_json=True) == server.get("/v2").json()
    metadata = triton("get_model_metadata", "dlrm", as_json=True)
    assert metadata["inputs"][0] == {"name": "dense", "datatype": "FP32", "shape": ["-1", "5"]}
    config = triton("get_model_config", "dlrm", as_json=True)["config"]
    assert config["output"][1] == {"name": "logit", "data_type": "TYPE_FP32", "dims": ["-1", "1"]}
    index = triton("get_model_repository_index", as_json=True)["models"]
    assert {"name": "dlrm", "version": "1", "state": "READY"} in index

    inputs, expected = cases("dlrm")[1]
    options = {"request_id": 'né"\n', "timeout": 30_000_000, "compression_algorithm": "gzip"}
    id_, outputs = triton("infer", "dlrm", inputs, model_version="1", outputs=["logit"], **options)
    assert (id_, list(outputs)) == ('né"\n', ["logit"])
    assert_close(outputs["logit"].copy(), expected["logit"])
    (own,) = triton("get_inference_statistics", "dlrm", as_json=True)["model_stats"]
    (over_http,) = server.get("/v2/models/dlrm/stats").json()["model_stats"]
    assert int(own["inference_count"]) == over_http["inference_count"] > 0
    assert len(triton("get_inference_statistics", as_json=True)["model_stats"]) == len(index)
    status, message = triton("get_model_metadata", "dlmr")
    assert status == "StatusCode.NOT_FOUND" and "did you mean 'dlrm'" in message


def test_both_clients_load_and_unload(triton, server):
    headers = {"authorization": ADMIN["Authorization"]}
    assert triton("unload_model", "default")[0] == "StatusCode.UNAUTHENTICATED"
    assert triton("unload_model", "default", headers=headers) is None
    assert not triton("is_model_ready", "default")
    assert "not supported" in triton("load_model", "default", headers=headers, config="{}")[1]
    assert triton("load_model", "default", headers=headers) is None
    assert triton("is_model_ready", "default")
    with GrpcClient(server.grpc_address) as client:
        request = kserve_messages.RepositoryModelLoadRequest(model_name="default")
        answer = client.call("RepositoryModelLoad", request, ADMIN_TOKEN).SerializeToString()
    assert kserve_messages.RepositoryModelLoadResponse.FromString(answer).isLoaded


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("raw", [False, True])
def test_kserve_client_gets_every_case(server, cases, model, raw):
    async def check():
        async with kserve.InferenceGRPCClient(server.grpc_address) as client:
            assert await client.is_server_live() and await client.is_server_ready()
            assert await client.is_model_ready(model)
            for inputs, expected in cases(model):
                tensors = []
                for name, array in inputs.items():
                    tensors.append(
                        kserve.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
                    )
                    tensors[-1].set_data_from_numpy(array, binary_data=raw)
                reply = await client.infer(kserve.InferRequest(model, tensors))
                for name, values in expected.items():
                    assert_close(reply.get_output_by_name(name).as_numpy().copy(), values)

    asyncio.run(check())


@pytest.mark.parametrize(
    ("datatype", "field"),
    [("INT8", "int_contents"), ("UINT16", "uint_contents"), ("UINT64", "uint64_contents")],
)
def test_typed_contents_of_any_integer_type(client, datatype, field):
    response = client.call("ModelInfer", typed(datatype, [1, 2], field, [1, 3]))
    assert first_output(response) == [60, 60]


def test_typed_and_raw_inputs_mix_and_a_batch_may_be_empty(client):
    request = infer_request("weighted", {"f": np.array([[1, 2]], np.int32)})
    request.inputs.add(name="f.weights", datatype="FP64", shape=[1, 2])
    request.inputs[1].contents.fp64_contents.extend([10, 100])
    assert first_output(client.call("ModelInfer", request)) == [3200, 3200]
    empty = client.call("ModelInfer", typed("INT64", [0], "int64_contents", []))
    assert (list(empty.outputs[0].shape), first_output(empty)) == ([0, 2], [])


def test_top_k_traces_and_feedback_are_as_over_http(client, server):
    arrays = {"dense": np.ones((3, 2), np.float32)} | {
        name: np.arange(3) for name in ("user", "item", "genres")
    }
    parent = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    request = infer_request("demo", arrays, top_k=2, trace=True)
    response, call = client.stub("ModelInfer").with_call(
        request, metadata=[("traceparent", parent)]
    )
    over_http = server.infer("demo", arrays, top_k=2).outputs
    assert [out.name for out in response.outputs] == list(over_http)
    assert first_output(response) == over_http["probability"].astype("f").ravel().tolist()
    id_ = response.parameters["request_id"].string_param
    assert dict(call.trailing_metadata())["x-request-id"] == id_
    assert json.loads(response.parameters["trace"].string_param)["traceparent"] == parent
    assert server.get(f"/v2/traces/{id_}").json()["inputs"]["user"] == "INT64"
    feedback = server.post("demo", {"request_id": id_, "labels": [1, 0]}, route="feedback")
    assert feedback.json() == {"counted": True}


def with_raw(*contents):
    request = infer_request("sum", ONE)
    request.raw_input_contents[:] = contents
    return request


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        (infer_request("sum", {"f": np.array([4])}), "INVALID_ARGUMENT", "feature 'f', row 0"),
        (infer_request("smu", ONE), "NOT_FOUND", "did you mean 'sum'"),
        (infer_request("", ONE), "NOT_FOUND", "there is no model"),
        (infer_request("é" * 9000, ONE), "NOT_FOUND", "there is no model"),
        (infer_request("sum", ONE, top_k=0), "INVALID_ARGUMENT", "'top_k' must be"),
        (infer_request("sum", ONE, top_k="3"), "INVALID_ARGUMENT", "'top_k' must be"),
        (infer_request("sum", ONE, classification=1), "INVALID_ARGUMENT", "not supported"),
        (infer_request("sum", {"f": np.zeros(70_000, int)}), "RESOURCE_EXHAUSTED", "split"),
        (with_raw(b"\1\0\0"), "INVALID_ARGUMENT", "raw_input_contents' size of 3"),
        (with_raw(bytes(8), bytes(8)), "INVALID_ARGUMENT", "more entries"),
        (with_raw(), "INVALID_ARGUMENT", "hold 0 elements"),
        (typed("INT64", [1], "int_contents", [1]), "INVALID_ARGUMENT", "in int64_contents"),
        (typed("FP16", [1], "fp32_contents", [1]), "INVALID_ARGUMENT", "in raw_input_contents"),
        (typed("INT8", [1], "int_contents", [257]), "INVALID_ARGUMENT", "doesn't fit in INT8"),
        (typed("INT32", [1], "int_contents", [-2]), "INVALID_ARGUMENT", "id -2 is out of range"),
        (typed("INT64", [-1], "int64_contents", [1]), "INVALID_ARGUMENT", "none negative"),
        (typed("INT64", [1], "int64_contents", [1, 2]), "INVALID_ARGUMENT", "hold 2 elements"),
        (typed("FP32", [2**32] * 2, "fp32_contents", [1]), "INVALID_ARGUMENT", "hold 1 elements"),
        (b"\x0a\x03sum\x2a\x7f", "INVALID_ARGUMENT", "not a valid ModelInferRequest"),
        (b"\x0a\x03sum\x1a\x01\xff", "INVALID_ARGUMENT", "not a valid ModelInferRequest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_its_code_and_is_counted(client, server, request_, code, words):
    before = server.metric("embserve_requests_total")
    assert_failed(client.call("ModelInfer", request_), StatusCode[code], words)
    assert server.metric("embserve_requests_total") == before + 1
    assert first_output(client.call("ModelInfer", infer_request("sum", ONE))) == [20, 20]


def test_a_name_reaches_no_other_route(client):
    for fields in {"name": "sum/config"}, {"name": "sum", "version": "1/stats"}, {"name": "stats"}:
        assert_failed(client.call("ModelMetadata", fields), StatusCode.NOT_FOUND)
    assert_failed(client.call("ModelMetadata", b"\xff"), StatusCode.INVALID_ARGUMENT, "not a valid")
    assert_failed(client.call("Check", {"service": "x"}), StatusCode.NOT_FOUND, "'live'")


@pytest.mark.parametrize(("how", "status"), [("deadline", 504), ("timeout", 504), ("cancel", 499)])
def test_a_queued_call_that_is_given_up_never_runs(client, server, how, status):
    def counts():
        ended = server.metric("embserve_requests_total", model="slow", status=status)
        return ended, server.metric("embserve_batch_rows_sum", model="slow")

    assert client.health() == SERVING
    with worker_busy(server) as running:
        ended, rows = counts()
        if how == "cancel":
            call = client.stub("ModelInfer").future(infer_request("slow", SLOW))
            wait_until(lambda: queued(server) == 1)
            call.cancel()
        else:
            request = infer_request("slow", SLOW, timeout=50_000 * (how == "timeout"))
            error = client.call("ModelInfer", request, timeout=1 if how == "deadline" else 60)
            assert error.code() is StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: open_contexts(server) == 1)
    assert read_reply(running).status == 200
    client.call("ModelInfer", infer_request("slow", SLOW))
    assert counts() == (ended + 1, rows + 2)


def test_messages_pass_up_to_the_limit_on_bodies(client, server):
    def padded(size):
        return infer_request("sum", ONE, padding="x" * size)

    assert first_output(client.call("ModelInfer", padded((64 << 20) - 100))) == [20, 20]
    before = server.metric("embserve_requests_total", status=413)
    for compression in None, Compression.Gzip:
        error = client.call("ModelInfer", padded(64 << 20), compression=compression)
        assert error.code() is StatusCode.RESOURCE_EXHAUSTED
    wait_until(lambda: server.metric("embserve_requests_total", status=413) == before + 2)
    wide = infer_request("slow", {"f": np.zeros(40, int), "ballast": np.zeros(40, int)})
    assert len(client.call("ModelInfer", wide).raw_output_contents[1]) == 20 << 20
    wait_until(lambda: server.metric("embserve_inflight_bytes") == open_contexts(server) == 0)


def test_a_frozen_callers_unread_reply_is_given_up(repository):
    script = """if True:
        import os, signal, sys, grpc
        window = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
        channel = grpc.insecure_channel(sys.argv[1], window)
        call = channel.unary_stream("/inference.GRPCInferenceService/ModelInfer")
        unread = call(sys.stdin.buffer.read())
        unread.initial_metadata()
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    wide = infer_request("slow", {"f": np.zeros(40, int), "ballast": np.zeros(40, int)})
    with Server(repository / "slow", "--grpc-port", 0, "--transfer-seconds", 3) as server:
        command = [sys.executable, "-c", script, server.grpc_address]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as caller:
            try:
                caller.stdin.write(wide.SerializeToString())
                caller.stdin.close()
                wait_until(lambda: server.metric("embserve_inflight_bytes") // 2**20 == 20)
                time.sleep(0.3)
                assert server.metric("embserve_inflight_bytes") // 2**20 == 20
                wait_until(lambda: server.metric("embserve_inflight_bytes") == 0)
            finally:
                caller.kill()


def test_tls_and_tokens_are_those_of_http(tmp_path):
    cert, key = make_certificate(tmp_path)
    flags = "--grpc-port", 0, "--tls-cert", cert, "--tls-key", key, "--api-key", "key"
    with (
        Server(publish(tmp_path / "m", 1).parent, *flags, "--admin-token", ADMIN_TOKEN) as server,
        GrpcClient(server.grpc_address, cert.read_bytes()) as client,
        GrpcClient(server.grpc_address) as plain,
    ):
        assert plain.call("ServerLive").code() is StatusCode.UNAVAILABLE
        assert client.call("ServerReady").ready and client.health("live") == SERVING
        request, unload = infer_request("m", ONE), {"model_name": "m"}
        for token in None, "wrong":
            for name, message in ("ModelInfer", request), ("ModelReady", {"name": "m"}):
                assert_failed(client.call(name, message, token), StatusCode.UNAUTHENTICATED)
        assert first_output(client.call("ModelInfer", request, "key")) == [1, 1]
        denied = client.call("RepositoryModelUnload", unload, "key")
        assert_failed(denied, StatusCode.PERMISSION_DENIED)
        assert client.call("RepositoryModelUnload", unload, ADMIN_TOKEN).isUnloaded
        assert server.stop() == 0
        assert server.log()[-1]["message"] == "stopped"  # Every line is JSON, too.


def test_overload_an_old_connection_and_shutdown_lose_no_accepted_call(repository):
    flags = "--threads 1 --max-queue-rows 20 --max-queue-seconds 600 --drain-seconds 600"
    flags += " --grpc-port 0 --max-connection-seconds 0.2"
    with (
        GatedServer(repository / "slow", *flags.split()) as server,
        GrpcClient(server.grpc_address) as client,
    ):
        request, watched = infer_request("slow", SLOW), client.stub("Watch")({})
        assert next(watched).status == SERVING
        with worker_busy(server) as running:
            calls = [client.stub("ModelInfer").future(request) for _ in range(20)]
            wait_until(lambda: queued(server) == 20)
            time.sleep(0.5)  # The calls outlive their connection's age.
            assert_failed(client.call("ModelInfer", request), StatusCode.UNAVAILABLE, "too much")
            server.process.terminate()
            assert next(watched).status == client.health() == NOT_SERVING
            assert client.health("live") == SERVING
            server.process.terminate()
            wait_until(lambda: not server.listens())
        assert [first_output(call.result(60)) for call in calls] == [[20, 20]] * 20
        assert read_reply(running).status == 200
        assert server.process.wait(20) == 0


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    folder, made = ROOT / "app" / "embserve" / "grpc", tmp_path / "made"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={made}"]
    subprocess.check_call([*protoc, "inference.proto", "health.proto"], cwd=folder)
    assert made.read_bytes() == (folder / "descriptors.binpb").read_bytes(), "run `make protos`"


def test_the_documented_example_runs(server):
    page = (ROOT / "docs" / "grpc.md").read_text()
    example = page.partition("```python")[2].partition("```")[0]
    code = example.replace("127.0.0.1:8001", server.grpc_address)
    assert subprocess.check_output([sys.executable, "-c", code], text=True).count("[0.") == 3
