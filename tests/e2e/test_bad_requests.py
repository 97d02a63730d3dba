"""Each gets a 4xx that names the input and the cause, and harms nothing else."""

import gzip
import json
import zlib

import numpy as np
import pytest

from tests.helpers.busy import open_contexts, read_reply
from tests.helpers.server import ADMIN, Server, body, tensor, wait_until

GOOD = json.dumps(body({"f": [1]})).encode()


@pytest.fixture(autouse=True)
def still_serves(server):
    yield
    assert server.post("sum", GOOD).outputs["f"].tolist() == [[20, 20]]


def with_data(text, datatype="INT64", shape="[1]"):
    described = f'"name":"f","datatype":"{datatype}","shape":{shape}'
    return f'{{"inputs":[{{{described},"data":{text}}}]}}'.encode()


@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)])
def test_bad_id(server, bad):
    server.infer("sum", {"f": [0, bad]}).assert_refused(
        400, f"feature 'f', row 1: id {bad} ", "0 to 3"
    )


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        ("sum", {"f": np.zeros(0, int), "f.offsets": [0, 2, 0]}, "'f.offsets' describes more ids"),
        ("sum", {"f": [1], "f.lengths": [2, -1]}, "'f.lengths' describes more ids"),
        ("sum", {"f": [1], "f.lengths": [-1, 2]}, "'f.lengths' is negative"),
        ("sum", {"f": [1], "f.lengths": [2**63 - 1, 2**63 - 1, 3]}, "'f.lengths'"),
        ("sum", {"f": [1, 2, 3], "f.lengths": [1]}, "describes 1 ids, but 'f' has 3"),
        ("sum", {"f": [1, 2], "f.offsets": [0, 2, 1, 2]}, "decreases"),
        ("sum", {"f": [1], "f.offsets": [1, 1]}, "must start at 0"),
        ("sum", {"f": [1], "f.offsets": [0, 1], "f.lengths": [1]}, "not both"),
        ("sum", {"f.lengths": [1]}, "'f' is missing"),
        ("sum", {"f": [[[1]]]}, "[rows] or [rows, ids]"),
        ("sum", {"f": [1.0]}, "must hold integers"),
        ("sum", {"g": [1]}, "no input 'g'; the choices are: f"),
        ("sum", {}, "'f' is missing"),
        ("sum", {"f": [[1, 2]], "f.weights": [[10.0, 100.0]]}, "takes no weights"),
        ("sum", {"sparse.values": [1], "sparse.lengths": [1], "sparse.weights": [2.0]}, "weights"),
        ("sum", {"sparse.values": [1], "sparse.lengths": [1], "f": [1]}, "use one form"),
        ("sum", {"sparse.values": [1]}, "'sparse.lengths'"),
        ("sum", {"f": [1], "label": [1]}, "no score"),
        ("weighted", {"f": [[1, 2]], "f.weights": [1.0]}, "one weight for each"),
        ("rows", {"f": [1, 2, 3], "f.lengths": [1, 2]}, "same number of ids"),
        ("shared", {"sparse.values": [1], "sparse.lengths": [1, 0]}, "3 features"),
        (
            "shared",
            {"sparse.values": [1] * 3, "sparse.lengths": [1] * 3, "sparse.weights": [2.0] * 3},
            "'a' takes no weights",
        ),
        ("shared", {"a": [1, 1], "b": [1, 1, 1], "c": [1]}, "'b' has 3 rows, but 'a' has 2"),
        ("demo", {"dense": [[1.0]], "user": [1], "item": [1], "genres": [1]}, "needs [-1, 2]"),
    ],
)
def test_inputs_that_do_not_fit(server, model, inputs, words):
    server.infer(model, inputs).assert_refused(400, words)


@pytest.mark.parametrize("value", ["NaN", "null", "1e39", "-Infinity", "1e999"])
@pytest.mark.parametrize("datatype", ["FP32", "FP64"])
def test_non_finite_numbers(server, value, datatype):
    content = body({"user": [1], "item": [1], "genres": [1]})
    content["inputs"].append(tensor("dense", [[0.5, 0.25]], datatype))
    reply = server.post("demo", json.dumps(content).replace("0.25", value).encode())
    reply.assert_refused(400, "'dense' is not finite at element 1")


def test_an_output_that_overflows(server):
    server.infer("weighted", {"f": [1], "f.weights": [3e38]}).assert_refused(
        422, "'f' is not finite"
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (with_data("[1.5]"), "holds 1.5"),
        (with_data("[1e-400]"), "not a whole number"),
        (with_data("[1.0000000000000001]"), "not a whole number"),
        (with_data("[15e-1]"), "not a whole number"),
        (with_data("[true]"), "not a whole number"),
        (with_data('["one"]'), "not a whole number"),
        (with_data("[null]"), "not a whole number"),
        (with_data(f"[{2**64}]"), "fits in INT64"),
        (with_data(f"[{2**63}]", "UINT64"), "doesn't fit"),
        (with_data(f"[{2**31}]", "INT32"), "fits in INT32"),
        (with_data("[9007199254740993.0]"), "not a whole number"),
        (with_data("[1]", shape='"-1"'), "'f' needs a 'shape'"),
        (with_data("[1]", shape="[-1]"), "'f' needs a 'shape'"),
        (with_data("[1]", shape=f"[{2**32},{2**32}]"), "'f' has shape"),
        (with_data("[1,2]"), "holds 2 elements"),
        (with_data("[1]", "LONG"), "not 'LONG'"),
        (with_data("1"), "must be an array"),
        (with_data("[" * 40 + "1" + "]" * 40), "deeper than 32"),
        ({"inputs": [tensor("f", [1])] * 2}, "'f' appears twice"),
        ({"inputs": [tensor("f", [1]) | {"data": None}]}, "no 'data'"),
        (
            {"inputs": [tensor("f", [1]) | {"parameters": {"shared_memory_region": "a"}}]},
            "not supported",
        ),
        (body({"f": [1]}) | {"outputs": [{"name": "g"}]}, "no output 'g'"),
        (body({"f": [1]}, top_k=0), "'top_k' must be"),
        (body({"f": [1]}, top_k=1), "one value in each row"),
        (body({"f": [1]}, timeout="soon"), "'timeout' must be"),
        ({}, "no 'inputs'"),
        (b"", "at byte 0"),
        (b"[]", "expected '{'"),
        (GOOD[:-9], "where it ends"),
        (GOOD + b"}", "after the end"),
        (b'{"id": "\xff"}', "invalid UTF-8"),
    ],
)
def test_malformed_bodies(server, content, words):
    server.post("sum", content).assert_refused(400, words)


def test_malformed_framing(server):
    def post(content, **headers):
        return server.post(
            "sum", content, {key.replace("_", "-"): value for key, value in headers.items()}
        )

    for length in len(GOOD) + 1, -1, "many", 0, 10**30:
        post(GOOD, Inference_Header_Content_Length=length).assert_refused(400, "Inference-Header")
    for size, tail, words in (
        (8, 7, "only 7 bytes"),
        (4, 4, "doesn't match"),
        (8, 9, "no binary_data_size claims"),
    ):
        described = tensor("f", [1]) | {"data": None, "parameters": {"binary_data_size": size}}
        head = json.dumps({"inputs": [described]}).encode()
        post(head + bytes(tail), Inference_Header_Content_Length=len(head)).assert_refused(
            400, words
        )
    post(gzip.compress(GOOD)[:-12], Content_Encoding="gzip").assert_refused(400, "cut off")
    post(GOOD, Content_Encoding="deflate").assert_refused(400, "not valid deflate")
    post(GOOD, Content_Encoding="br").assert_refused(415, "gzip or deflate")


def test_what_is_not_plain_http(server):
    read_reply(server.send_raw(b"POST / HTTP/1.1\r\nContent-Length: x\r\n\r\n")).assert_refused(400)
    upgrade = {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert server.post("sum", GOOD, upgrade).status == 200


def test_wrong_routes(server):
    server.post("summ", GOOD).assert_refused(404, "did you mean 'sum'")
    server.post("sum/versions/2", GOOD).assert_refused(404, "version 1")
    server.get("/v2/models/sum/infer").assert_refused(405, "GET")
    server.get("/nowhere").assert_refused(404, "/docs")
    server.get("/v2/traces?limit=few", ADMIN).assert_refused(400, "limit")


def test_huge_bodies_are_refused_without_being_held(server):
    before = server.memory()
    announced = (
        b"POST /v2/models/sum/infer HTTP/1.1\r\nHost: test\r\nContent-Length: 200000000\r\n\r\n{"
    )
    read_reply(server.send_raw(announced)).assert_refused(413, "67108864 bytes")
    server.post("sum", (b" " * 2**20 for _ in range(200))).assert_refused(413, "67108864 bytes")
    server.post(
        "sum", zlib.compress(b" " * 2**27, 1), {"Content-Encoding": "deflate"}
    ).assert_refused(413)
    assert server.memory() - before < 100 << 20


def test_endless_trailers_end_their_connection(server):
    head = b"POST /v2/models/sum/infer HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    with server.send_raw(head + b"0\r\nx-pad: ") as connection, pytest.raises(ConnectionError):
        for _ in range(1000):
            connection.sendall(b"a" * 100_000)


def test_each_limit_is_a_flag(repository):
    flags = "--max-rows 3 --max-ids 5 --max-lookup-bytes 32"
    flags += " --max-body-bytes 1KiB --max-inflight-bytes 1KiB"
    with Server(repository, *flags.split()) as small:
        assert small.infer("sum", {"f": [1] * 5, "f.lengths": [5, 0, 0]}).status == 200
        small.infer("sum", {"f": [1] * 4}).assert_refused(413, "limit of 3")
        small.infer("sum", {"f": [1], "f.lengths": [1, 0, 0, 0]}).assert_refused(413, "3 rows")
        small.infer("sum", {"f": [[1] * 6]}).assert_refused(413, "ids")
        small.infer("rows", {"f": [[1] * 5]}).assert_refused(413, "32 bytes")
        small.post("sum", GOOD.ljust(1025)).assert_refused(413, "1024 bytes")

        half_sent = (
            b"POST /v2/models/sum/infer HTTP/1.1\r\nHost: test\r\nContent-Length: 1024\r\n\r\n"
            + b" " * 1000
        )
        with small.send_raw(half_sent):
            wait_until(lambda: open_contexts(small) == 1)
            refused = small.post("sum", GOOD)
            refused.assert_refused(503, "try again")
            assert refused.headers["Retry-After"] == "1"
        wait_until(lambda: open_contexts(small) == 0)
        assert small.post("sum", GOOD.ljust(1024)).status == 200
        assert (
            small.post("sum", gzip.compress(GOOD.ljust(1024)), {"Content-Encoding": "gzip"}).status
            == 200
        )
