"""A request is answered alike, however it is cut into reads and whatever surrounds it."""

import re
import socket
import time

from tests.helpers.busy import open_contexts, read_reply
from tests.helpers.server import body, raw_request, wait_until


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
