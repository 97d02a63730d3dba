"""Traces, the log, metrics and feedback, as an operator sees them."""

import json
import os
import pty
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPConnection

import pytest

from embserve import _native
from tests.helpers.server import ADMIN, Server, body, die_with_parent, wait_until
from tests.helpers.tools import tool

DEMO = {"dense": [[0.123456, 0.1]], "user": ["u7"], "item": ["m3", "m4", "m5"]}
PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def records(server, **fields):
    return wait_until(lambda: [r for r in server.log() if fields.items() <= r.items()])


def test_a_trace_tells_what_ran(server):
    content = body(DEMO, trace=True)
    content["inputs"][0]["datatype"] = "FP64"
    reply = server.post("demo", content, {"traceparent": PARENT})
    trace, stored = reply.json()["trace"], server.get(f"/v2/traces/{reply.id}").json()
    assert trace | {"stages_us": None} == stored | {"stages_us": None}
    assert (trace["request_id"], trace["version"], trace["rows"]) == (reply.id, "1", 3)
    assert trace["conversions"] == [
        {"input": "dense", "from": "FP64", "to": "FP32"},
        {"input": "user", "from": "BYTES", "to": "INT64"},
        {"input": "item", "from": "BYTES", "to": "INT64"},
        {"input": "genres", "from": "BYTES", "to": "INT64"},  # The catalog has filled this input.
    ]
    assert trace["kernels"][0]["op"] == "vocabulary"
    assert trace["kernels"][1] == {
        "op": "lookup", "device": "cpu", "isa": _native.isa(), "ids": "int64", "rows": "fp32",
        "accumulator": "fp32", "output": "fp32", "calls": 1,
    }  # fmt: skip
    assert "dot_interaction" in [kernel["op"] for kernel in trace["kernels"]]
    *stages, total = stored["stages_us"].values()
    assert list(stored["stages_us"])[:-1] == [
        "receive",
        "decode",
        "queue",
        "merge",
        "lookup",
        "dense",
        "encode",
    ]
    assert 0 < sum(stages) <= total
    assert trace["traceparent"] == records(server, request_id=reply.id)[0]["traceparent"] == PARENT


def test_the_code_that_ran_writes_the_trace(server, cases):
    kernels = server.infer("custom_pt2", cases("custom_pt2")[0][0], trace=True).json()["trace"][
        "kernels"
    ]
    # The model's attention has one query, so its two products are loops.
    calls = {kernel["op"]: kernel["calls"] for kernel in kernels}
    assert (calls["mul_sum"], calls["linear"]) == (2, 5)
    with Server("--demo", env={"EMBSERVE_ISA": "portable"}) as portable:
        kernels = portable.infer("demo", DEMO, trace=True).json()["trace"]["kernels"]
        assert {kernel["isa"] for kernel in kernels[1:]} == {"portable"}


def test_a_refused_request_shows_what_arrived(server):
    reply = server.infer("demo", {"usr": [7]})
    assert server.get(f"/v2/traces/{reply.id}").json()["inputs"] == {"usr": "INT64"}


def test_neither_traces_nor_the_log_hold_feature_values(server):
    server.infer("demo", DEMO | {"user": ["987654321987"]})
    reply = server.infer("sum", {"f": [987654321987]})
    reply.assert_refused(400, "987654321987")
    (failed,) = server.get("/v2/traces?limit=1", ADMIN).json()["failed"]
    assert (failed["request_id"], failed["cause"]) == (reply.id, "unknown_id")
    records(server, request_id=reply.id)
    kept = server.get("/v2/traces?limit=2000", ADMIN).body.decode() + json.dumps(server.log())
    assert "987654321987" not in kept
    assert "0.123456" not in kept


@pytest.mark.parametrize(
    "header", [PARENT.upper(), PARENT[:-1], "ff" + PARENT[2:], f"00-{'0' * 32}{PARENT[35:]}", 'é"']
)
def test_a_malformed_traceparent_is_ignored(server, header):
    assert (
        "traceparent"
        not in server.post("demo", body(DEMO, trace=True), {"traceparent": header}).json()["trace"]
    )


def test_rings_are_bounded_in_count_and_age():
    with Server(
        "--demo", "--trace-count", 8, "--slow-seconds", 60, "--feedback-bytes", 1000
    ) as server:
        failed = server.infer("demo", {}).id
        ids = [server.infer("demo", DEMO).id for _ in range(10)]
        assert [server.get(f"/v2/traces/{id_}").status for id_ in [failed, *ids]] == [
            200,
            404,
            404,
        ] + [200] * 8
        listed = server.get("/v2/traces?limit=3").json()
        assert [trace["request_id"] for trace in listed["recent"]] == ids[:-4:-1]
        totals = [trace["stages_us"]["total"] for trace in listed["slow"]]
        assert totals == sorted(totals, reverse=True)
        assert [feedback(server, id_, [0, 0, 1]).status for id_ in (ids[0], ids[-1])] == [404, 200]
    with Server("--demo", "--trace-seconds", 0.2, "--feedback-seconds", 0.2) as server:
        id_ = server.infer("demo", DEMO).id
        time.sleep(0.3)
        server.get(f"/v2/traces/{id_}").assert_refused(404, "replica")
        feedback(server, id_, [0, 0, 1]).assert_refused(404, "expired")


def test_a_newline_in_an_id_forges_no_record(server):
    forged = 'x"}\n{"level":"critical","message":"forged"}\r\n\u2028'
    reply = server.post("sum", body({"f": [1]}) | {"id": forged})
    assert records(server, request_id=reply.id)[0]["id"] == forged
    assert records(server, request_id=server.get("/a%0A%FF").id)[0]["path"] == "/a\n\ufffd"
    assert "forged" not in [record["message"] for record in server.log()]


def test_many_bad_ids_give_one_line_and_an_exact_count(repository):
    with Server(repository / "shared") as server, ThreadPoolExecutor(16) as threads:
        inputs = {"a": [[100, 1, -1]], "b": [1], "c": [200]}
        statuses = threads.map(lambda _: server.infer("shared", inputs).status, range(320))
        assert set(statuses) == {400}
        assert server.metric("embserve_unknown_ids_total", table="large") == 960
        assert server.metric("embserve_unknown_ids_total", table="small") == 0
        server.send_raw(b"nonsense\r\n\r\n").recv(1)
        server.stop()
        assert [r["table"] for r in server.log() if "out of range" in r["message"]] == ["large"]
        assert {"uvicorn.error"} == {
            r["logger"] for r in server.log() if not r["logger"].startswith("embserve.")
        }
        assert "embserve.access" not in {record["logger"] for record in server.log()}


def test_a_blocked_stderr_stalls_nothing():
    with Server("--demo", "--access-log", "--threads", 1, stderr=subprocess.PIPE) as server:
        connection = server.connect()
        for _ in range(12_000):  # Each worker has a ring to fill.
            assert (
                server.post("demo", body(DEMO) | {"id": "x" * 128}, over=connection).status == 200
            )
        connection.close()
        assert server.metric("embserve_log_dropped_records_total") > 0
        assert server.stop() == 0
        server.process.stderr.close()


@pytest.mark.parametrize(("level", "shown"), [("info", True), ("warning", False)])
def test_a_terminal_gets_readable_text_from_the_chosen_level(level, shown):
    ours, theirs = pty.openpty()
    with Server("--demo", "--log-level", level, stderr=theirs) as server:
        server.infer("demo", DEMO | {"user": [-1]})
    os.close(theirs)
    printed = b""
    with suppress(OSError):
        while chunk := os.read(ours, 1 << 16):
            printed += chunk
    os.close(ours)
    assert b" warning id out of range" in printed
    assert (b" info    loaded model=demo version=1" in printed) == shown


def feedback(server, request_id, labels, model="demo", **more):
    return server.post(
        model, {"request_id": request_id, "labels": labels, **more}, route="feedback"
    )


def test_feedback_and_labels_are_counted_once():
    with Server("--demo") as server:

        def quality():
            return server.get("/v2/models/demo/quality?counts=true").json()

        ranked = server.infer("demo", DEMO, top_k=2)
        feedback(server, ranked.id, [1, 1, 1]).assert_refused(400, "2 rows")
        feedback(server, ranked.id, [1, 1.5]).assert_refused(400, "labels.1")
        feedback(server, ranked.id, [1, 1], weights=[1]).assert_refused(400, "1 weights")
        feedback(server, ranked.id, [1, 1], weights=[1, -1]).assert_refused(400, "weights.1")
        feedback(server, ranked.id, [1, 1], weight=[1, 1]).assert_refused(400, "mean 'weights'")
        many = feedback(server, ranked.id, [2] * 250_000)
        assert (many.status, many.body.count(b"labels.")) == (400, 1)
        feedback(server, "nonsense", [1, 1]).assert_refused(404, "X-Request-Id")
        assert [feedback(server, ranked.id, [1, 1]).json()["counted"] for _ in range(2)] == [
            True,
            False,
        ]
        assert quality()["window"]["auc"] is None
        assert quality()["total"]["calibration"] == pytest.approx(
            ranked.outputs["probability"].mean()
        )

        server.infer("demo", DEMO | {"label": [0, 2, 0]}).assert_refused(400, "between 0 and 1")
        server.infer("demo", DEMO | {"label": [0]}).assert_refused(400, "1 values for 3 rows")
        labelled = server.infer(
            "demo", DEMO | {"label": [0, 0, 0], "label.weights": [1.0, 2.0, 3.0]}
        )
        assert feedback(server, labelled.id, [0, 0, 0]).json() == {"counted": False}
        total = quality()["total"]
        assert (total["count"], total["click_rate"]) == (5, 0.25)
        assert (sum(total["counts"]["positives"]), sum(total["counts"]["negatives"])) == (2, 6)
        assert server.metric("embserve_quality_auc", span="window") == total["auc"]


def test_feedback_for_another_model_is_not_found(server):
    feedback(server, server.infer("demo", DEMO).id, [0, 0, 1], "dlrm").assert_refused(404, "'dlrm'")


def test_metrics_follow_the_traffic(server):
    series = {
        ("embserve_requests_total", "status", 200): 1,
        ("embserve_request_duration_seconds_count", "stage", "lookup"): 1,
        ("embserve_batch_rows_sum", "version", 1): 3,
        ("embserve_score_count", "version", 1): 3,
        ("embserve_ids_total", "table", "item"): 3,
        ("embserve_ids_total", "table", "user"): 1,
        ("embserve_kernel_calls_total", "op", "linear_relu"): 2,
        ("embserve_kernel_calls_total", "op", "linear_relu_shared"): 2,
    }

    def read():
        return [
            server.metric(name, model="demo", **{label: value}) for name, label, value in series
        ]

    before = read()
    server.infer("demo", DEMO)
    assert [after - earlier for after, earlier in zip(read(), before, strict=True)] == list(
        series.values()
    )
    assert server.metric("embserve_table_bytes", model="demo", table="user") == 101 * 8 * 4
    for name in "worker_busy_seconds_total", "event_loop_busy_seconds_total":
        assert server.metric(f"embserve_{name}") > 0


def test_promtool_accepts_the_metrics(server):
    server.infer("demo", DEMO | {"label": [0, 1, 0]})
    checked = subprocess.run(
        [tool("promtool"), "check", "metrics"],
        input=server.get("/metrics").body,
        capture_output=True,
    )
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


def test_prometheus_scrapes_the_metrics(server, tmp_path):
    job = {
        "job_name": "embserve",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [server.address]}],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [
        f"--config.file={tmp_path}/prometheus.yml",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address={address}",
    ]

    def scraped():
        with suppress(OSError, ValueError):
            connection = HTTPConnection(address)
            connection.request(
                "GET", "/api/v1/query?query=embserve_table_bytes%7Bmodel=%22sum%22%7D"
            )
            return json.load(connection.getresponse())["data"]["result"]

    with subprocess.Popen(
        [tool("prometheus"), *flags], stderr=subprocess.DEVNULL, preexec_fn=die_with_parent
    ) as prometheus:
        try:
            assert wait_until(scraped, 60)[0]["value"][1] == "32"
        finally:
            prometheus.terminate()
