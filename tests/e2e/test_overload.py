"""A server with more work than it can do refuses the excess, and keeps its other promises."""

import socket
import time
from contextlib import ExitStack, closing

from tests.helpers.busy import GatedServer, queued, read_reply, slow_body, worker_busy
from tests.helpers.server import Server, body, raw_request, wait_until


def test_a_refusal_comes_before_the_body_and_the_connection_lives_on(repository):
    with GatedServer(repository, "--threads", 1, "--max-queue-seconds", 0.1) as server:
        with worker_busy(server) as running, closing(server.connect()) as kept:
            waiting = server.send_raw(raw_request("slow", slow_body([1])))
            wait_until(lambda: queued(server) == 1)
            time.sleep(0.1)
            for headers in "", "Expect: 100-continue\r\n":
                head = raw_request("slow", bytes(1 << 20), headers)[: -(1 << 20)]
                refused = server.send_raw(head)
                assert refused.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 503"
                read_reply(refused).assert_refused(503, "too much work")
            # Decoding would refuse these bodies with 400. So many also make the loop pace itself.
            for size in [10, 100_000, 3_000_000] * 40:
                assert server.post("slow", b"?" * size, over=kept).status == 503
            for size in 10, 100_000, 3_000_000:
                padded = body({"f": [1]}, padding="x" * size)
                assert server.post("sum", padded, over=kept).outputs["f"].tolist() == [[20, 20]]
            assert server.request("GET", "/v2/health/ready", over=kept).status == 200
        assert read_reply(running).status == read_reply(waiting).status == 200
        assert server.post("slow", slow_body([1])).status == 200


def test_a_burst_of_connections_is_accepted_at_once_beside_a_busy_one(server):
    """A loop that accepts one connection in a turn would answer the old caller once for each."""
    request, old = raw_request("sum", body({"f": [1]})), 600
    with ExitStack() as stack:
        busy = stack.enter_context(server.send_raw(b""))
        with server.stopped():
            busy.sendall(request * old)
            new = [stack.enter_context(server.send_raw(request)) for _ in range(500)]
        ids = [read_reply(connection).id for connection in new]
        seen = b""
        while seen.count(b"HTTP/1.1 200") < old:
            seen += busy.recv(1 << 16)

    def order():
        logged = [record.get("request_id") for record in server.log()]
        return set(ids) <= set(logged) and [id_ for id_ in logged if id_]

    logged = wait_until(order)
    places = sorted(map(logged.index, ids))
    assert places[-1] - places[0] < len(ids) + 400


def test_an_old_connection_is_closed_only_after_a_reply_that_says_so(repository):
    with Server(repository / "sum", "--max-connection-seconds", 2) as server:
        for ask in "/v2/models/sum/infer", "/v2/repository/index":
            with closing(server.connect()) as connection:
                began, content = time.monotonic(), body({"f": [1]})

                def last_reply(ask=ask, content=content, connection=connection):
                    reply = server.request("POST", ask, content, over=connection)
                    assert reply.status == 200
                    return reply.headers["connection"] == "close"

                wait_until(last_reply)
                assert time.monotonic() - began >= 1.99 and connection.sock is None
