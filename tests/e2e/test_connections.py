"""A request is answered alike, however it is cut into reads and whatever surrounds it."""

import json
import re
import signal
import socket
import ssl
import sys
import time
from contextlib import ExitStack, closing
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from embserve.http.transport.listening import listen
from tests.helpers.busy import open_contexts, read_reply
from tests.helpers.server import Server, body, raw_request, wait_until
from tests.helpers.tools import make_certificate


def asking(id_, headers=""):
    return raw_request("sum", body({"f": [id_]}), headers)


def test_a_request_cut_anywhere_gets_the_same_reply(server):
    whole = asking(1)
    expected = read_reply(server.send_raw(whole))
    for cut in range(1, len(whole)):
        connection = server.send_raw(whole[:cut])
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        time.sleep(0.002)
        connection.sendall(whole[cut:])
        reply = read_reply(connection)
        assert (reply.body, reply.headers.keys()) == (expected.body, expected.headers.keys())
    assert expected.outputs["f"].tolist() == [[20, 20]]


def test_pipelined_replies_keep_their_order(server):
    health = b"GET /v2/health/live HTTP/1.1\r\nHost: test\r\n\r\n"
    sent = [
        asking(99),
        asking(0),
        asking(99),
        health,
        asking(1),
        asking(2, "Connection: close\r\n"),
    ]
    with server.send_raw(b"".join(sent)) as connection:
        replies = connection.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == b"400 200 400 200 200 200".split()
    assert re.findall(rb'"data":\[(\d+)', replies) == [b"10", b"20", b"30"]


def test_a_caller_that_waits_for_continue_gets_it(server):
    head, content = asking(1, "Expect: 100-continue\r\n").split(b"\r\n\r\n")
    connection = server.send_raw(head + b"\r\n\r\n")
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(content)
    assert read_reply(connection).outputs["f"].tolist() == [[20, 20]]


def test_a_connection_that_ends_right_after_a_request_leaves_nothing_behind(server):
    logged = len(server.log())
    for after in b"", b"\0junk":
        for _ in range(50):
            server.send_raw(asking(1) + after).close()
    assert server.infer("sum", {"f": [1]}).status == 200
    wait_until(lambda: open_contexts(server) == 0)
    assert not [record for record in server.log()[logged:] if record["level"] == "error"]


def test_head_is_answered_as_get_is_but_with_no_body(server):
    with closing(server.connect()) as connection:
        for path in "/v2/health/live", "/v2/health/ready", "/v2/models/sum/ready":
            head = server.request("HEAD", path, over=connection)
            got = server.request("GET", path, over=connection)
            assert (head.status, head.body) == (200, b"")
            assert int(head.headers["content-length"]) == len(got.body)


@pytest.mark.parametrize(
    ("path", "megabytes", "headers", "status"),
    [
        ("/v2/models/absent/infer", 16, {}, 404),
        ("/v2/models/sum/tables/t/rows", 16, {}, 401),
        ("/v2/models/sum/infer", 80, {}, 413),
        ("/v2/models/sum/infer", 16, {"Padding": "x" * (1 << 20)}, 431),
    ],
)
def test_a_caller_that_sends_its_whole_body_first_reads_the_refusal(
    server, path, megabytes, headers, status
):
    """urllib sends `Connection: close`."""
    request = Request(f"http://{server.address}{path}", bytes(megabytes << 20), headers)
    with pytest.raises(HTTPError) as refusal:
        build_opener(ProxyHandler({})).open(request, timeout=60)
    assert (refusal.value.code, list(json.load(refusal.value))) == (status, ["error"])


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_callers_that_read_nothing_hold_no_more_than_the_limit(repository, tmp_path, scheme):
    limit, tls = 48 << 20, scheme == "https"
    wide = body({"f": [0] * 16, "ballast": [0] * 16}, binary_data_output=True)
    flags = ["--max-inflight-bytes", limit, "--threads", 1]
    if tls:
        cert, key = make_certificate(tmp_path)
        flags += ["--tls-cert", cert, "--tls-key", key]

    def ask(headers=""):
        connection = server.send_raw(b"")
        if tls:
            trust = ssl.create_default_context(cafile=cert)
            connection = trust.wrap_socket(connection, server_hostname="127.0.0.1")
        connection.sendall(raw_request("slow", wide, headers))
        return connection

    with Server(repository / "slow", *flags) as server, ExitStack() as stack:
        # Each worker keeps scratch memory from its first batch on.
        for headers in ["", "Connection: close\r\n"] * 5:
            # Another HTTP worker may not have reported yet that it has sent the last reply.
            reply = wait_until(lambda own=headers: (r := read_reply(ask(own))).status == 200 and r)
            assert reply.body.endswith(b"\0\0\x80?" * (2 << 20))
        before = server.memory("VmHWM")
        deaf = [stack.enter_context(ask()) for _ in range(40)]
        assert {connection.recv(12)[-3:] for connection in deaf} == {b"200", b"503"}
        assert server.memory("VmHWM") - before < limit
        stack.close()
        wait_until(lambda: read_reply(ask()).status == 200)


def test_no_memory_for_a_body_is_a_503(repository):
    """Under a real limit, it would be a matter of chance which allocation fails first."""
    script = """if True:
        from embserve.cli.main import main
        from embserve.http.transport.quick_request import QuickRequest
        QuickRequest.take = lambda *_: bytes(1 << 60)
        main()
    """
    command = sys.executable, "-c", script
    with Server(repository / "sum", "--http-workers", 1, command=command) as server:
        reply = server.post("sum", b" " * (16 << 20))
        reply.assert_refused(503, "memory ran out")
        wait_until(lambda: reply.id in [record.get("request_id") for record in server.log()])
        wait_until(lambda: open_contexts(server) == 0)


def test_a_plain_request_is_answered_natively(repository):
    script = """if True:
        from embserve.cli.main import main
        from embserve.http.routes.infer import InferHandler
        from embserve.http.transport.connection import Connection
        from embserve.http.transport.quick_request import QuickRequest
        del InferHandler.__call__, QuickRequest.finish
        Connection.sweep = lambda *_: None
        main()
    """
    command = sys.executable, "-c", script
    with Server(repository / "sum", "--http-workers", 1, command=command) as server:
        assert read_reply(server.send_raw(asking(1))).outputs["f"].tolist() == [[20, 20]]
        head, content = asking(2).split(b"\r\n\r\n")
        connection = server.send_raw(head + b"\r\n\r\n")
        assert server.get("/v2/health/live").status == 200  # By now the head has been read alone.
        connection.sendall(content)
        assert read_reply(connection).outputs["f"].tolist() == [[30, 30]]


@pytest.mark.parametrize("binary", [False, True])
def test_a_native_reply_has_the_headers_of_any_other(server, binary):
    content = body({"f": [1]}) | {"parameters": {"binary_data_output": binary}}
    native, other = (
        read_reply(server.send_raw(raw_request("sum", content, headers)))
        for headers in ("", "Content-Encoding: identity\r\n")
    )
    assert native.body == other.body
    assert [*native.headers] == [*other.headers]
    for name in set(native.headers) - {"date", "x-request-id"}:
        assert native.headers[name] == other.headers[name]


def test_a_reply_that_fails_costs_no_other_caller_its_own(repository):
    script = """if True:
        from embserve.cli.main import main
        from embserve.http.transport import reply
        reply.error_reply = lambda _: bytes(1 << 60)
        main()
    """
    command = sys.executable, "-c", script
    with Server(repository / "sum", "--http-workers", 1, command=command) as server:
        server.process.send_signal(signal.SIGSTOP)  # The requests are then read in one turn.
        first, bad, last = (server.send_raw(asking(id_)) for id_ in (1, 99, 2))
        server.process.send_signal(signal.SIGCONT)
        assert bad.recv(1) == b""
        assert [read_reply(own).outputs["f"][0, 0] for own in (first, last)] == [20, 30]


def test_a_length_may_have_any_number_of_leading_zeros(server):
    head, content = asking(1).replace(b"Length: ", b"Length: " + b"0" * 5000).split(b"\r\n\r\n")
    connection = server.send_raw(head + b"\r\n\r\n")
    wait_until(lambda: open_contexts(server) == 1)
    connection.sendall(content)
    assert read_reply(connection).outputs["f"].tolist() == [[20, 20]]


def test_a_caller_that_sends_only_a_head_is_counted(server):
    left = server.metric("embserve_requests_total", status=499)
    head = asking(1).partition(b"\r\n\r\n")[0] + b"\r\n\r\n"
    server.send_raw(head).close()
    with server.send_raw(head):
        wait_until(lambda: open_contexts(server) == 1)
    wait_until(lambda: server.metric("embserve_requests_total", status=499) == left + 2)
    wait_until(lambda: open_contexts(server) == 0)


def test_the_port_is_held_before_any_model_loads():
    with listen("127.0.0.1", 0, print) as held, pytest.raises(OSError, match="in use"):
        socket.create_server(held.getsockname())
