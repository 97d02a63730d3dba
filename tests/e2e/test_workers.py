"""Several HTTP workers are one server, and none of its processes outlives the others."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.busy import (
    GatedServer,
    open_contexts,
    queued,
    read_reply,
    slow_body,
    worker_busy,
)
from tests.helpers.grpc_clients import GrpcClient, infer_request
from tests.helpers.models import bare_tables, store
from tests.helpers.operating import publish
from tests.helpers.server import ADMIN, ADMIN_TOKEN, Server, body, raw_request, wait_until

FLAGS = "--http-workers 4 --grpc-port 0 --threads 1 --max-queue-seconds 600 --max-body-bytes 1MiB"
ONE = body({"f": [1]})


@pytest.fixture(scope="module")
def many(repository):
    with GatedServer(repository, "--demo", *FLAGS.split(), "--admin-token", ADMIN_TOKEN) as running:
        yield running
        assert running.stop() == 0


def is_alive(pid):
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return not ("zombie" in status and "Threads:\t1\n" in status)
    return False


def holder_of(server, connection):
    """Returns the HTTP worker that has the other end of a connection."""
    ports = f":{server.port:04X} 0100007F:{connection.getsockname()[1]:04X} "

    def find():
        lines = [line for line in Path("/proc/net/tcp").read_text().splitlines() if ports in line]
        for pid in server.http_workers():
            for file in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    if str(file.readlink()) == f"socket:[{lines[0].split()[9]}]":
                        return pid
        return None

    return wait_until(find)


def one_to_each(server, stack):
    """Returns an open connection to each HTTP worker, by its process."""
    found = {}
    while len(found) < len(server.http_workers()):
        connection = stack.enter_context(closing(server.connect()))
        server.request("GET", "/v2/health/live", over=connection)
        found[holder_of(server, connection.sock)] = connection
    return found


def test_workers_are_small_and_share_a_burst_of_connections(many):
    with ExitStack() as stack:
        connections = [stack.enter_context(many.send_raw(b"")) for _ in range(40)]
        shares = Counter(holder_of(many, connection) for connection in connections)
    assert len(shares) == 4 == many.metric("embserve_http_workers")
    for pid in shares:
        assert many.memory(pid=pid) < 80 << 20
        assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
    assert "/dev/shm" not in Path(f"/proc/{pid}/maps").read_text()


def test_counts_are_the_same_on_every_connection_and_never_fall(many):
    def counts():
        good = many.metric("embserve_requests_total", model="rows", status=200)
        return good, many.metric("embserve_requests_total", model="rows", status=413)

    with ExitStack() as stack:
        connections = list(one_to_each(many, stack).values())
        for number in range(100):
            assert many.post("rows", body({"f": [[1]]}), over=connections[number % 4]).status == 200
    for _ in range(20):
        head = raw_request("rows", b"").replace(b"Length: 0", b"Length: 9999999")
        read_reply(many.send_raw(head)).assert_refused(413)
    assert {counts() for _ in range(20)} == {(100, 20)}
    busy = wait_until(lambda: many.metric("embserve_event_loop_busy_seconds_total"))
    os.kill(victim := many.http_workers()[0], signal.SIGKILL)
    wait_until(lambda: victim not in many.http_workers())
    wait_until(lambda: many.metric("embserve_http_workers") == 4)
    assert {counts() for _ in range(8)} == {(100, 20)}
    assert many.metric("embserve_event_loop_busy_seconds_total") >= busy


def test_traces_feedback_updates_and_loads_reach_every_connection(many, repository):
    demo = body({"dense": [[0.5, 0.1]], "user": [7], "item": [3], "genres": [1]})
    model = publish(repository / "changing", 1).parent
    with ExitStack() as stack:
        connections = list(one_to_each(many, stack).values())
        for number, (one, other) in enumerate(pairwise(connections), 2):
            id_ = many.post("demo", demo, over=one).id
            assert many.request("GET", f"/v2/traces/{id_}", over=other).json()["status"] == 200
            feedback = {"request_id": id_, "labels": [1]}
            assert many.post("demo", feedback, None, "feedback", other).json()["counted"]
            assert not many.post("demo", feedback, None, "feedback", one).json()["counted"]

            publish(model, number)
            load = "/v2/repository/models/changing/load"
            assert many.request("POST", load, None, ADMIN, one).status == 200
            assert many.post("changing", ONE, over=other).outputs["f"][0, 0] == number
            # The padding makes the update's body pass through the worker in several chunks.
            update = json.dumps({"ids": [1], "rows": [[-number] * 2]}).encode().ljust(900_000)
            assert many.post("changing", update, ADMIN, "tables/t/rows", one).status == 200
            assert many.post("changing", ONE, over=other).outputs["f"][0, 0] == -number


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSEGV])
def test_a_killed_worker_is_replaced_and_only_its_own_connections_fail(many, how):
    whole = raw_request("slow", slow_body([1]))
    restarts = many.metric("embserve_http_worker_restarts_total")
    with worker_busy(many) as running:
        waiting = [many.send_raw(whole) for _ in range(16)]
        unfinished = [many.send_raw(whole[:-9]) for _ in range(16)]
        wait_until(lambda: open_contexts(many) == 33 and queued(many) == 16)
        holders = {each: holder_of(many, each) for each in [running, *waiting, *unfinished]}
        os.kill(victim := holders[running], how)
        spared = [each for each, pid in holders.items() if pid != victim]
        wait_until(lambda: not is_alive(victim))
        wait_until(lambda: open_contexts(many) == len(spared))
    for connection in holders:
        if connection not in spared:
            with pytest.raises(ConnectionError):
                read_reply(connection)
            continue
        connection.sendall(whole[-9:] * (connection in unfinished))
        assert read_reply(connection).outputs["f"].tolist() == [[20, 20]]
    wait_until(lambda: many.metric("embserve_http_workers") == 4)
    assert many.metric("embserve_http_worker_restarts_total") == restarts + 1
    assert open_contexts(many) == many.metric("embserve_inflight_bytes") == 0
    assert any(f"killed by signal {how:d}" in record["message"] for record in many.log())
    for _ in range(12):
        with GrpcClient(many.grpc_address) as client:
            assert client.call("ModelInfer", infer_request("sum", {"f": np.array([1])})).outputs


def test_a_dead_workers_unread_replies_stop_counting(many):
    wide = body({"f": [0] * 32, "ballast": [0] * 32}, binary_data_output=True)
    with many.send_raw(raw_request("slow", wide)) as deaf:
        assert deaf.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: 16 << 20 < many.metric("embserve_inflight_bytes") < 17 << 20)
        os.kill(victim := holder_of(many, deaf), signal.SIGKILL)
        wait_until(lambda: not is_alive(victim))
        wait_until(lambda: many.metric("embserve_inflight_bytes") == 0)
    wait_until(lambda: many.metric("embserve_http_workers") == 4)


@pytest.mark.slow
def test_a_busy_process_is_not_taken_for_dead(many):
    before = many.http_workers()
    with ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        connections = one_to_each(many, stack)
        with many.holding_the_gil(10):
            asked = threads.submit(many.get, "/v2/health/ready")
            # A native model needs no GIL in the engine, so it goes on answering.
            assert all(
                many.post("sum", ONE, over=own).status == 200 for own in connections.values()
            )
            assert not asked.done()
        assert asked.result().status == 200

        os.kill(before[0], signal.SIGSTOP)
        try:
            asked = threads.submit(many.post, "sum", ONE, over=connections[before[0]])
            # New connections go to the others, though the stopped worker has the fewest.
            others = [
                stack.enter_context(many.send_raw(raw_request("sum", ONE))) for _ in range(99)
            ]
            assert {read_reply(other).status for other in others} == {200}
            time.sleep(10)
        finally:
            os.kill(before[0], signal.SIGCONT)
        assert asked.result().status == 200
    assert many.http_workers() == before


@pytest.mark.parametrize("count", [10_000, pytest.param(200_000, marks=pytest.mark.slow)])
def test_each_of_many_requests_of_mixed_sizes_gets_its_own_answer(tmp_path, count):
    """The native tests pass a million through the rings, and run under ThreadSanitizer."""
    store(bare_tables({"t": torch.arange(2.0**18)[:, None]}, {"f": ("t", "sum")}), tmp_path / "m")

    def stream(first):
        with closing(server.send_raw(b"")) as connection:
            for start in range(first, count, 8 * 50):
                ids = range(start, start + 50)
                sizes = (300_000 if id_ % 499 == 0 else id_ * 7919 % 3000 for id_ in ids)
                texts = (json.dumps(body({"f": [id_]})).encode() for id_ in ids)
                padded = map(bytes.ljust, texts, sizes)
                connection.sendall(b"".join(raw_request("m", text) for text in padded))
                seen = b""
                while seen.count(b"]}]}") < len(ids):
                    seen += connection.recv(1 << 16) or pytest.fail("the server hung up")
                assert [*map(float, re.findall(rb'"data":\[(.*?)\]', seen))] == [*ids]

    with Server(tmp_path, "--http-workers", 4) as server, ThreadPoolExecutor(8) as threads:
        list(threads.map(stream, range(0, 8 * 50, 50)))
        assert server.metric("embserve_requests_total", status=200) == count


def test_if_the_engine_is_killed_no_request_hangs_and_the_ports_are_free(repository):
    with GatedServer(repository / "slow", *FLAGS.split()) as server:
        workers = server.http_workers()
        with worker_busy(server) as running:
            os.kill(workers[0], signal.SIGSTOP)
            server.process.kill()
            with pytest.raises(ConnectionError):
                read_reply(running)
        server.process.wait(30)
        wait_until(lambda: not any(map(is_alive, workers)))
        for port in server.port, server.grpc_port:
            socket.create_server(("127.0.0.1", port)).close()


def test_a_signal_to_every_process_still_drains(repository):
    with GatedServer(repository / "slow", *FLAGS.split(), "--drain-seconds", 3) as server:
        workers = server.http_workers()
        with worker_busy(server) as running:
            for pid in *workers, server.process.pid:
                os.kill(pid, signal.SIGTERM)
            wait_until(lambda: server.get("/v2/health/ready").status == 503)
            wait_until(lambda: not server.listens())
        assert read_reply(running).status == 200
        assert server.process.wait(30) == 0
        assert not any(map(is_alive, workers))
        assert not [record for record in server.log() if record["level"] == "error"]


def test_workers_that_are_killed_during_the_drain_are_replaced(repository):
    with Server(repository / "sum", "--http-workers", 2, "--drain-seconds", 600) as server:
        server.process.terminate()
        wait_until(lambda: server.get("/v2/health/ready").status == 503)
        for pid in (workers := server.http_workers()):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, workers)))
        wait_until(lambda: server.post("sum", ONE).headers["connection"] == "close")
        assert server.stop() == 0


def failed_start(*flags, code="pass"):
    script = f"from embserve.cli.main import main; {code}; main()"
    command = [sys.executable, "-c", script, "serve", "--demo", *map(str, flags)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1
    return ended.stderr


def test_a_worker_that_fails_at_its_start_fails_the_server():
    code = (
        "import sys; from embserve.front import pool; pool._COMMAND = sys.executable, '-c', '1/0'"
    )
    assert "an HTTP worker exited with code 1" in failed_start(
        "--port=0", *FLAGS.split(), code=code
    )


@pytest.mark.parametrize("workers", [1, 3])
def test_a_second_server_cant_share_a_port_in_silence(many, workers):
    flags = "--http-workers", workers
    assert f":{many.port}: Address already in use" in failed_start(*flags, "--port", many.port)
    said = failed_start(*flags, "--port=0", "--grpc-port", many.grpc_port)
    assert f":{many.grpc_port}: Address already in use; change --host or --grpc-port" in said
