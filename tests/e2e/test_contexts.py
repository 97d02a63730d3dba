"""However a request ends, nothing of it stays behind."""

import json
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.busy import (
    GatedServer,
    open_contexts,
    queued,
    read_reply,
    slow_body,
    worker_busy,
)
from tests.helpers.server import Server, body, raw_request, wait_until

DEMO = {"dense": [[0.5, 0.1]], "user": [7], "item": [3], "genres": [1]}


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def rows_run(server):
    return server.metric("embserve_batch_rows_sum", model="slow")


def test_disconnects_mid_body_queued_and_running(server):
    whole = raw_request("slow", slow_body([1]))
    left_before = server.metric("embserve_requests_total", model="slow", status="499")
    with worker_busy(server) as running:
        before = rows_run(server)
        connections = [server.send_raw(whole[:-10] if index % 2 else whole) for index in range(199)]
        wait_until(lambda: open_contexts(server) == 200 and queued(server) == 100)
        for index, connection in enumerate([*connections, running]):
            reset(connection) if index % 3 else connection.close()
        wait_until(lambda: open_contexts(server) == 0)
    assert server.post("slow", slow_body([1])).outputs["f"].tolist() == [[20, 20]]
    assert rows_run(server) == before + 2  # The one that was running, and this one.
    assert server.metric("embserve_requests_total", model="slow", status="499") == left_before + 200
    assert open_contexts(server) == 0


def test_a_timeout_is_kept_while_queued_and_the_request_never_runs(server):
    with worker_busy(server) as running:
        before = rows_run(server)
        reply = server.post("slow", slow_body([1, 1], timeout=50_000))
        reply.assert_refused(504, "timeout")
        assert rows_run(server) == before
    assert read_reply(running).status == 200
    server.post("slow", slow_body([1]))
    assert rows_run(server) == before + 2
    trace = server.get(f"/v2/traces/{reply.id}").json()
    assert (trace["status"], trace["cause"], trace["kernels"]) == (504, "timeout", [])


def test_a_full_queue_refuses_at_once_and_shutdown_finishes_the_rest(repository):
    flags = "--threads 1 --max-queue-rows 3 --max-queue-seconds 600 --access-log"
    with GatedServer(repository, *flags.split()) as server:
        with worker_busy(server) as running:
            waiting = [server.send_raw(raw_request("slow", slow_body([1]))) for _ in range(3)]
            wait_until(lambda: queued(server) == 3)
            server.post("slow", slow_body([1])).assert_refused(503, "too much work")
            assert server.infer("sum", {"f": [1]}).status == 200
            server.process.terminate()
            wait_until(lambda: not server.listens())
        assert server.process.wait(60) == 0
        replies = [read_reply(connection) for connection in [running, *waiting]]
        assert [reply.status for reply in replies] == [200] * 4
        assert {reply.id for reply in replies} <= {
            record.get("request_id") for record in server.log()
        }
        assert server.log()[-1]["message"] == "stopped"


def test_nothing_bleeds_into_the_next_request_on_a_connection(server):
    parent = "00-" + "a" * 32 + "-" + "b" * 16 + "-01"
    first = body({"f": [1] * 200, "f.lengths": [200]}, trace=True) | {"id": "first"}
    second = body({"f": [2]}, trace=True)
    connection = server.connect()
    replies = [
        server.post(model, json.dumps(content).encode().ljust(2**20), headers, over=connection)
        for model, content, headers in [
            ("sum", first, {"traceparent": parent}),
            ("mean", second, {}),
        ]
    ]
    connection.close()
    traces = [reply.json()["trace"] for reply in replies]
    assert (traces[0]["id"], traces[0]["traceparent"]) == ("first", parent)
    assert (traces[1]["model"], traces[1]["inputs"]) == ("mean", {"f": "INT64"})
    (record,) = wait_until(
        lambda: [r for r in server.log() if r.get("request_id") == replies[1].id]
    )
    assert not {"id", "traceparent"} & {*traces[1], *record, *replies[1].json()}


def mixed_requests(first, count):
    good, bad = (
        json.dumps(body(DEMO) | {"id": "#"}),
        json.dumps(body(DEMO | {"dense": [[0.5]]}) | {"id": "#"}),
    )
    late = json.dumps(body(DEMO, timeout=1) | {"id": "#"})
    for number in range(first, first + count):
        model, text = {1: ("demo", bad), 3: ("demo", late), 5: (f"absent-{number}", good)}.get(
            number % 8, ("demo", good)
        )
        yield raw_request(model, text.replace("#", f"request-{number}").encode())


def pour(server, first, count):
    """Pipelines requests over a few connections, and resets one in a hundred of them mid-body."""

    def stream(start):
        for block in range(start, first + count, 400):
            *requests, cut_off = mixed_requests(block, 100)
            with server.send_raw(b"".join(requests)) as connection:
                seen = b""
                while seen.count(b"HTTP/1.1 ") < len(requests):
                    seen += connection.recv(1 << 16) or pytest.fail("the server hung up")
                connection.sendall(cut_off[:-5])
                reset(connection)

    with ThreadPoolExecutor(4) as threads:
        streams = [threads.submit(stream, first + 100 * index) for index in range(4)]
    for finished in streams:
        finished.result()
    wait_until(lambda: open_contexts(server) == 0)


@pytest.mark.slow
def test_memory_and_labels_stay_bounded_over_200_000_mixed_requests():
    def series():
        return set(re.findall(r"^embserve\S+", server.get("/metrics").body.decode(), re.M))

    with Server("--demo", "--feedback-bytes", "1MiB") as server:
        pour(server, 0, 20_000)
        assert 0.99 * 2**20 < server.metric("embserve_feedback_waiting_bytes") <= 2**20
        labels, memory = series(), server.memory()
        pour(server, 20_000, 200_000)
        assert server.memory() - memory < 5 << 20
        assert len(series() - labels) <= 2  # A status that hadn't come up yet.
        for status in 200, 400, 404, 504:
            assert server.metric("embserve_requests_total", status=status) > 20_000
        assert len(server.get("/v2/traces?limit=100000").json()["recent"]) <= 1024 + 128
