"""The front end's side of the protocol, against replicas that are scripted to misbehave."""

import json
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from embserve import _native
from embserve.errors import RequestError
from embserve.runtime.build import build_engine
from tests.helpers.models import T, bare_tables, parts_of
from tests.helpers.server import body


class Ones(BaseHTTPRequestHandler):
    """Every sum is all ones, unless its server has a `fault`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The front end drops a call that it has given up on.
            super().handle()

    def do_POST(self):
        content = self.rfile.read(int(self.headers["content-length"]))
        order = json.loads(content[: int(self.headers["inference-header-content-length"])])
        self.server.calls.append((self.client_address, order))
        bags = next(each["shape"][0] for each in order["inputs"] if each["name"] == "lengths")
        fault = self.server.fault
        sums = np.ones(2 * bags - (fault == "short"), np.float32).tobytes()
        reply = b"HTTP/1.1 200 OK\r\ninference-header-content-length: 2\r\n"
        reply += b"content-length: %d\r\n\r\n{}%b" % (2 + len(sums), sums)
        sent = {"cut": reply[:-1], "silent": b"", "stranger": b"220 hello\r\n\r\n"}
        self.wfile.write(sent.get(fault, reply))
        self.close_connection = fault in ("cut", "hangs up")


@pytest.fixture
def front():
    """An engine whose rows 0 and 1 are on one shard, and 2 and 3 on another."""
    with ExitStack() as stack:

        def start(timeout=30, replicas=1):
            servers = [ThreadingHTTPServer(("127.0.0.1", 0), Ones) for _ in range(replicas + 1)]
            for server in servers:
                server.calls, server.fault = [], None
                threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
                stack.enter_context(server)
                stack.callback(server.shutdown)
            ends = [_native.Endpoint(i, *each.server_address) for i, each in enumerate(servers)]
            lookup = _native.ShardedLookup([[(0, 0, 0), (2, 1, 0)]], 2, timeout)
            lookup.route([("POST / HTTP/1.1\r\n", own) for own in (ends[:-1], ends[-1:])])
            remote = SimpleNamespace(names=["t"], lookup=lookup, problem="")
            parts = parts_of(bare_tables({"t": T}, {"f": ("t", "sum")})).with_remote(remote)
            return build_engine(parts, "m", "1"), servers

        yield start


def run(engine, *requests, **parameters):
    """As one batch. Gives each one's first column, or its error."""
    stores, queue = _native.Stores(0, 0, 0, 0, 0, False), engine.executor.new_queue()
    with ExitStack() as guards:
        calls = []
        for ids in requests:
            guard = guards.enter_context(_native.ContextGuard(stores, engine.stats, b""))
            text = json.dumps(body({"f": ids}, **parameters)).encode()
            calls.append(engine.decoder.decode(guard, text, len(text)))
            queue.push(calls[-1], 0)
        engine.executor.run(queue.take())
        return [outcome(call) for call in calls]


def outcome(call):
    try:
        return call.take_outputs()[0][:, 0].tolist()
    except RequestError as error:
        return error.status


def test_a_batch_is_one_call_to_each_shard_on_a_kept_connection(front):
    engine, servers = front()
    before = [len(server.calls) for server in servers]
    assert run(engine, [[0, 3], [0, 1]], [[2, 1]]) == [[2, 1], [2]]
    for server, earlier in zip(servers, before, strict=True):
        assert len(server.calls) == earlier + 1
        assert len({address for address, _ in server.calls}) == 1


def test_a_deadline_is_passed_on_and_ends_the_wait(front):
    engine, (server, _) = front(timeout=600)
    server.fault = "silent"
    assert run(engine, [0], timeout=500_000) == [504]
    assert 0 < server.calls[-1][1]["parameters"]["timeout"] <= 500_000
    server.fault = None
    assert run(engine, [0]) == [[1]]


@pytest.mark.parametrize("fault", ["short", "cut", "stranger", "silent"])
def test_a_bad_reply_fails_only_the_requests_that_needed_it(front, fault):
    engine, (server, _) = front(timeout=1)
    server.fault = fault
    assert run(engine, [0], [3], [1]) == [503, [1], 503]
    assert not engine.health.suspect


@pytest.mark.parametrize("fault", ["short", "cut", "stranger", "silent"])
def test_another_replica_stands_in(front, fault):
    engine, (faulty, *_) = front(replicas=2)
    faulty.fault, before = fault, len(faulty.calls)
    assert [run(engine, [0]) for _ in range(6)] == [[[1]]] * 6
    assert before < len(faulty.calls) <= before + 2


def test_a_connection_that_was_closed_while_idle_is_made_again(front):
    engine, (server, _) = front()
    server.fault = "hangs up"
    assert [run(engine, [0]) for _ in range(3)] == [[[1]]] * 3
