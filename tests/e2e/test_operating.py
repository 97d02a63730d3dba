"""Swaps, overload, slow callers, shutdown and TLS, against real servers."""

import http.client
import json
import shutil
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import tritonclient.http as triton

from embserve.machine import available_memory
from embserve.storage.table_file import write_tables
from embserve.storage.version_folder import write_manifest
from tests.helpers.busy import (
    GatedServer,
    open_contexts,
    queued,
    read_reply,
    slow_body,
    worker_busy,
)
from tests.helpers.models import bare_tables
from tests.helpers.operating import publish, value_of
from tests.helpers.server import ADMIN, ADMIN_TOKEN, Server, body, raw_request, wait_until
from tests.helpers.tools import make_certificate

ONE = body({"f": [1]})
SMALL_LIMITS = "--threads 1 --max-open-requests 20 --max-body-bytes 1MiB --max-inflight-bytes 4MiB"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("swapped")


@pytest.fixture(scope="module")
def live(root):
    flags = f"--admin-token {ADMIN_TOKEN} --threads 2 --max-batch-rows 8 --max-queue-seconds 600"
    with Server(root, *flags.split()) as running:
        yield running
        assert running.stop() == 0


@pytest.fixture(scope="module")
def strict(repository):
    flags = f"{SMALL_LIMITS} --max-queue-seconds 0.2 --transfer-seconds 3 --idle-seconds 3"
    with GatedServer(repository, *flags.split()) as running:
        yield running


@pytest.fixture(scope="module")
def patient(repository):
    """This server's timeouts outlast the tests, so only a size limit can refuse a request."""
    flags = f"{SMALL_LIMITS} --max-queue-seconds 600 --transfer-seconds 600 --idle-seconds 600"
    with Server(repository, *flags.split()) as running:
        yield running
        assert running.stop() == 0


@contextmanager
def steady_load(server, model):
    """Yields the set of the replies' versions and values. Each reply must be one value all over."""
    seen, stop = set(), threading.Event()

    def ask():
        connection = server.connect()
        while not stop.is_set():
            reply = server.post(model, body({"f": [0, 1, 2, 3] * 5}), over=connection)
            (value,) = set(reply.outputs["f"].flat)
            seen.add((reply.json()["model_version"], value))
            assert server.request("GET", "/v2/health/ready", over=connection).status == 200

    with ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(ask) for _ in range(3)]
        try:
            wait_until(lambda: seen)
            yield seen
        finally:
            stop.set()
            for caller in callers:
                caller.result()


def swap_to(server, model, number):
    (model / "pinned").write_text(str(number))
    return server.control(model.name, "load")


def test_fifty_swaps_under_load_then_a_corrupt_version(live, root):
    model = publish(root / "race", 1).parent
    publish(model, 2)
    publish(model, 3, spoil=lambda version: (version / "tables.safetensors").write_bytes(b"?"))
    swap_to(live, model, 1)
    with steady_load(live, "race") as seen:
        for turn in range(50):
            number = 1 + turn % 2
            assert swap_to(live, model, number).json()["version"] == str(number)
            assert value_of(live, "race") == number
            wait_until(lambda number=number: (str(number), number) in seen)
        swap_to(live, model, 3).assert_refused(400, "cut off")
        assert value_of(live, "race") == 2
    assert seen == {("1", 1), ("2", 2)}


def test_a_request_in_flight_finishes_on_its_own_version(live, root):
    model = publish(root / "flight", 1).parent
    publish(model, 2)
    swap_to(live, model, 1)
    whole = raw_request("flight", ONE)
    connection = live.send_raw(whole[:-1])
    wait_until(lambda: open_contexts(live) == 1)
    swap_to(live, model, 2)
    connection.sendall(whole[-1:])
    assert read_reply(connection).outputs["f"].tolist() == [[1, 1]]


def test_twenty_reloads_beside_steady_load_give_their_memory_back(live, root):
    model = publish(root / "large", 1, shape=(1 << 22, 2)).parent
    publish(model, 2, shape=(1 << 22, 2))
    before, table = live.memory(), 32 << 20
    swap_to(live, model, 1)
    with steady_load(live, "large"):
        for turn in range(20):
            assert swap_to(live, model, 2 - turn % 2).status == 200
    wait_until(lambda: live.memory() - before < 1.5 * table)
    with triton.InferenceServerClient(live.address) as client:
        client.unload_model("large", headers=ADMIN)
        assert not client.is_model_ready("large")
        wait_until(lambda: live.memory() - before < 0.5 * table)
        client.load_model("large", headers=ADMIN)
        assert client.is_model_ready("large")


@pytest.mark.slow
def test_two_gibibytes_load_while_requests_and_health_are_answered(tmp_path):
    if available_memory() < 3 << 30:
        pytest.skip("needs 3 GiB of free memory")
    model = publish(tmp_path / "models" / "huge", 1).parent
    (model / "pinned").write_text("1")
    huge = bare_tables({"t": torch.empty(1 << 28, 2, device="meta")}, {"f": ("t", "sum")})
    (model / "2").mkdir()
    write_tables(model / "2", huge.manifest.tables, lambda _: [])  # Sparse, and so all zeros.
    write_manifest(model / "2", huge.manifest)
    with GatedServer(model.parent, "--admin-token", ADMIN_TOKEN) as server:
        assert swap_to(server, model, 1).status == 200
        with steady_load(server, "huge"), ThreadPoolExecutor(1) as thread:
            with server.gate("second_gibibyte") as held:
                swap = thread.submit(swap_to, server, model, 2)
                wait_until(lambda: held.exists() or swap.done(), seconds=120)
                assert server.get("/v2/health/ready").status == 200
                assert value_of(server, "huge") == 1
                assert not swap.done(), swap.result()
            assert swap.result().status == 200
        assert value_of(server, "huge", (1 << 28) - 1) == 0
    shutil.rmtree(model)


def test_a_model_that_falls_behind_refuses_at_once_and_others_answer(strict):
    with worker_busy(strict) as running:
        late = strict.post("slow", slow_body([1], timeout=50_000))
        waiting = strict.send_raw(raw_request("slow", slow_body([1])))
        late.assert_refused(504, "timeout")

        def refusal():
            reply = strict.post("slow", slow_body([1], timeout=1))
            return reply.status == 503 and reply

        assert wait_until(refusal).headers["retry-after"] == "1"
        assert value_of(strict, "sum") == 10
        assert strict.get("/v2/health/ready").status == 200
    assert read_reply(running).status == read_reply(waiting).status == 200


@pytest.mark.parametrize(("count", "size"), [(20, 1000), (2, 1 << 20)])
def test_one_models_open_requests_and_bytes_do_not_shut_out_anothers(patient, count, size):
    unfinished = raw_request("slow", b" " * size)[:-1]
    held = [patient.send_raw(unfinished) for _ in range(count)]
    # This request may have crowded out one of the unfinished requests.
    while patient.post("slow", slow_body([1])).status != 503:
        held.append(patient.send_raw(unfinished))
        assert len(held) < 100
    assert patient.post("sum", json.dumps(ONE).encode().ljust(1 << 20)).status == 200
    for connection in held:
        connection.close()
    wait_until(lambda: open_contexts(patient) == 0)


def test_slow_and_idle_connections_are_ended(strict):
    whole = raw_request("sum", ONE)
    silent, in_head, in_body, idle = (strict.send_raw(whole[:end]) for end in (0, 20, -1, None))
    wide = body({"f": [0] * 64, "ballast": [0] * 64}, binary_data_output=True)
    with strict.send_raw(raw_request("slow", wide)) as deaf:
        assert deaf.recv(12) == b"HTTP/1.1 200"
        strict.post("slow", slow_body([1])).assert_refused(503, "too many bytes")
        for connection in in_head, in_body:
            read_reply(connection).assert_refused(408, "3 seconds")
        with silent, idle:
            assert silent.recv(1) == b""
            assert idle.makefile("rb").read().startswith(b"HTTP/1.1 200")
        wait_until(lambda: strict.post("slow", slow_body([1])).status == 200)
    assert open_contexts(strict) == 0


def test_endless_headers_are_refused(patient):
    # The limit is 64 KiB, but the server doesn't count its first read, of up to 256 KiB.
    with patient.send_raw(b"GET /v2 HTTP/1.1\r\nX: " + b"x" * (512 << 10)) as connection:
        read_reply(connection.dup()).assert_refused(431, "headers")
        # The server discards at most one body's worth of further bytes, and then hangs up.
        with pytest.raises(ConnectionError):
            for _ in range(2000):
                connection.sendall(b"x" * (1 << 16))
    assert value_of(patient, "sum") == 10


def test_an_empty_encoding_and_an_offer_to_upgrade_are_ignored(strict):
    assert strict.post("sum", ONE, {"Content-Encoding": ""}).status == 200
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    last = raw_request("sum", ONE, "Connection: close\r\n")
    with strict.send_raw(raw_request("sum", ONE, offer) * 2 + last) as connection:
        assert connection.makefile("rb").read().count(b'"data":[20,20]') == 3


def test_shutdown_fails_readiness_then_drains_then_finishes_and_flushes(repository):
    flags = "--threads 1 --access-log --drain-seconds 600 --max-queue-seconds 600"
    with GatedServer(repository / "slow", *flags.split()) as server:
        with worker_busy(server) as running:
            waiting = [server.send_raw(raw_request("slow", slow_body([1]))) for _ in range(49)]
            whole = raw_request("slow", slow_body([1]))
            waiting.append(server.send_raw(whole[:20]))
            wait_until(lambda: queued(server) == 49)
            server.process.terminate()
            wait_until(lambda: server.get("/v2/health/ready").status == 503)
            assert server.get("/v2/health/live").status == 200
            wait_until(lambda: server.get("/v2").headers["connection"] == "close")
            waiting.append(server.send_raw(whole))
            server.process.terminate()  # A second signal cuts the drain short.
            wait_until(lambda: not server.listens())
            waiting[49].sendall(whole[20:])
        replies = [read_reply(connection) for connection in [running, *waiting]]
        assert [reply.status for reply in replies] == [200] * 52
        assert replies[-1].headers["connection"] == "close"
        assert server.process.wait(60) == 0
        assert {reply.id for reply in replies} <= {r.get("request_id") for r in server.log()}
        assert server.log()[-1]["message"] == "stopped"


def test_tls_a_drain_that_ends_by_itself_and_a_log_without_secrets(tmp_path):
    cert, key = make_certificate(tmp_path)
    flags = f"--demo --log-level debug --drain-seconds 0.3 --admin-token {ADMIN_TOKEN}".split()
    secret = {"EMBSERVE_API_KEY": "caller-secret"}
    with Server(*flags, "--tls-cert", cert, "--tls-key", key, env=secret) as server:
        trust = ssl.create_default_context(cafile=cert)
        connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=trust)
        for token, status in ("caller-secret", 200), (ADMIN_TOKEN, 200), ("wrong-secret", 401):
            headers = {"Authorization": f"Bearer {token}"}
            assert server.request("GET", "/v2", None, headers, connection).status == status
        with pytest.raises((OSError, http.client.HTTPException)):
            server.get("/v2/health/live")
        assert server.stop() == 0  # Though that connection is still open, and deaf.
        assert "secret" not in json.dumps(server.log()) + server.process.stdout.read()
