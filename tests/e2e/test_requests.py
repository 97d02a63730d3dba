"""Every form that a good request may take."""

import json

import numpy as np
import pytest

from tests.helpers.busy import queued, read_reply, slow_body, worker_busy
from tests.helpers.reference import assert_close
from tests.helpers.server import Server, body, raw_request, tensor, wait_until

NO_IDS = np.zeros(0, np.int64)


def first_column(reply):
    return reply.outputs["f"][..., 0].tolist()


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ("sum", {"f": [3, 0]}, [40, 10]),
        ("sum", {"f": [[0, 1], [2, 3]]}, [30, 70]),
        ("mean", {"f": [1, 3], "f.lengths": [0, 2, 0]}, [0, 30, 0]),
        ("mean", {"f": [1, 3], "f.offsets": [0, 0, 2, 2]}, [0, 30, 0]),
        ("mean", {"sparse.values": [1, 3], "sparse.lengths": [0, 2, 0]}, [0, 30, 0]),
        ("mean", {"f": NO_IDS, "f.lengths": [0, 0]}, [0, 0]),
        ("mean", {"f": NO_IDS}, []),
        ("mean", {"f": NO_IDS, "f.offsets": [0]}, []),
        ("rows", {"f": [3, 0]}, [40, 10]),
        ("rows", {"f": [[0, 1, 2]]}, [[10, 20, 30]]),
        ("weighted", {"f": [[1, 2]], "f.weights": [[10.0, 100.0]]}, [3200]),
        ("weighted", {"f": [[1, 2]]}, [50]),
        (
            "weighted",
            {"sparse.values": [1, 2], "sparse.lengths": [2], "sparse.weights": [10.0, 100.0]},
            [3200],
        ),
        ("skip", {"f": [[9, 1, 3], [-1, 7, 8]]}, [30, 0]),
        ("default", {"f": [[9, 1], [0, 0]]}, [30, 10]),
    ],
)
def test_input_forms(server, model, inputs, expected):
    assert first_column(server.infer(model, inputs)) == expected


@pytest.mark.parametrize("model", ["dlrm", "ebc", "ebc_weighted"])
def test_all_features_as_one_keyed_jagged_tensor(server, cases, model):
    for inputs, expected in cases(model):
        features = [name for name in inputs if f"{name}.lengths" in inputs]
        keyed = {name: inputs[name] for name in inputs if name == "dense"}
        for part, suffix in ("values", ""), ("lengths", ".lengths"), ("weights", ".weights"):
            if features[0] + suffix in inputs:
                keyed[f"sparse.{part}"] = np.concatenate(
                    [inputs[name + suffix] for name in features]
                )
        outputs = server.infer(model, keyed).outputs
        for name, values in expected.items():
            assert_close(outputs[name], values)


def test_shared_tables_keep_their_bounds_and_outputs_their_names(server):
    last = {"c": [99], "a": [98], "b": [3]}
    assert {name: rows[0, 0] for name, rows in server.infer("shared", last).outputs.items()} == {
        "a": 98,
        "b": 40,
        "c": 99,
    }
    for name, too_far in {"a": 100, "b": 4, "c": 100}.items():
        server.infer("shared", last | {name: [too_far]}).assert_refused(400, f"feature '{name}'")


@pytest.mark.parametrize("content_type", [None, "text/plain", "application/x-www-form-urlencoded"])
def test_any_spelling_of_a_body(server, content_type):
    text = '\ufeff {"model_name": "x", "id": "", "outputs": null, "inputs": ['
    text += '{"data": [[1, 2.0], [[0.3e1], -0.0]],\r\n'
    text += '"shape": [2, 2], "extra": {"a": [NaN]}, "datatype": "INT32", "n\\u0061me": "f"}]}\n'
    reply = server.post(
        "sum", text.encode(), {"Content-Type": content_type} if content_type else {}
    )
    assert first_column(reply) == [50, 50]
    assert reply.json()["id"] == ""


def test_an_empty_binary_tensor_as_kserve_sends_it(server):
    empty = tensor("f", NO_IDS) | {"data": None, "parameters": {"binary_data_size": 0}}
    assert first_column(server.post("sum", {"inputs": [empty, tensor("f.lengths", [0])]})) == [0]


def test_a_large_chunked_body_runs_in_pieces(server):
    ids = np.arange(60_000) % 4
    text = json.dumps(body({"f": ids.reshape(-1, 1).repeat(3, 1)}, trace=True)).encode()
    reply = server.post("sum", iter([text[:1000], text[1000:]]))
    assert first_column(reply) == (30 * (ids + 1)).tolist()
    assert reply.json()["trace"]["pieces"] == 118
    assert [kernel["calls"] for kernel in reply.json()["trace"]["kernels"]] == [118]


def test_json_outputs_round_trip_fp32(server, cases):
    inputs, _ = cases("dlrm")[-1]
    in_json, binary = (
        server.infer("dlrm", inputs),
        server.infer("dlrm", inputs, binary_data_output=True),
    )
    start = int(binary.headers["Inference-Header-Content-Length"])
    assert (
        np.concatenate(list(in_json.outputs.values())).astype(np.float32).tobytes()
        == binary.body[start:]
    )


@pytest.mark.parametrize("k", [1, 30, 40, 41])
def test_top_k_of_candidates_for_one_user(server, k):
    inputs = {"dense": [[0.5, 0.1]], "user": [7], "item": np.arange(40) % 25, "genres": [[1, 2]]}
    scores = server.infer("demo", inputs).outputs["probability"]
    best = np.argsort(-scores[:, 0], kind="stable")[:k]
    outputs = server.infer("demo", inputs, top_k=k).outputs
    assert outputs["index"].tolist() == best.tolist()
    assert outputs["probability"].tolist() == scores[best].tolist()


@pytest.mark.cpu_only
def test_requests_in_one_batch_keep_their_own_fate_options_and_dtypes(server):
    requests = [slow_body([index % 4], trace=True) for index in range(7)]
    requests[0]["inputs"][0]["datatype"] = "INT32"
    requests[1]["outputs"] = [{"name": "ballast", "parameters": {"binary_data": True}}]
    with worker_busy(server) as running:
        connections = [server.send_raw(raw_request("slow", content)) for content in requests]
        server.post("slow", slow_body([4])).assert_refused(400, "id 4")
        wait_until(lambda: queued(server) == 7)
    assert read_reply(running).status == 200
    replies = [read_reply(connection) for connection in connections]
    binary = replies.pop(1)
    assert binary.body.endswith(np.ones(1 << 17, np.float32).tobytes())
    assert [first_column(reply) for reply in replies] == [[10], [30], [40], [10], [20], [30]]
    traces = [reply.json()["trace"] for reply in replies]
    assert all(trace["batches"] == [{"rows": 7, "requests": 7}] for trace in traces)
    assert [trace["inputs"]["f"] for trace in traces[:2]] == ["INT32", "INT64"]
    assert [trace["conversions"] for trace in traces[:2]] == [
        [{"input": "f", "from": "INT32", "to": "INT64"}],
        [],
    ]


def test_no_batch_exceeds_its_cap(repository):
    with Server(repository / "sum", env={"EMBSERVE_MAX_BATCH_ROWS": "32"}) as capped:
        sizes = [32] * 20 + [33]
        sent = [
            capped.send_raw(raw_request("sum", body({"f": [size % 4] * size}))) for size in sizes
        ]
        assert [first_column(read_reply(own)) for own in sent] == [[10] * 32] * 20 + [[20] * 33]
        assert capped.metric("embserve_batch_rows_bucket", le="32.0") == 22
        assert capped.metric("embserve_batch_rows_count") == 22


def test_the_docs_page_is_served(server):
    assert server.get("/docs").status == 200
