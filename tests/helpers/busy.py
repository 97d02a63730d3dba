"""Keeps the `slow` model's only worker busy, so that a test can act on requests in its queue."""

import http.client
from contextlib import contextmanager

from tests.helpers.server import Reply, body, raw_request, wait_until


def slow_body(ids, ballast=0, **parameters):
    return body({"f": ids, "ballast": [[0] * ballast or [0]] * len(ids)}, **parameters) | {
        "outputs": [{"name": "f"}]
    }


def read_reply(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return Reply(response.status, response.headers, response.read())


def queued(server):
    return server.metric("embserve_queue_depth", model="slow")


def open_contexts(server):
    return server.metric("embserve_request_contexts_open")


@contextmanager
def worker_busy(server):
    """Yields the connection of a request that runs for a second or more."""
    wait_until(lambda: open_contexts(server) == 0)
    with server.send_raw(raw_request("slow", slow_body([0], ballast=80_000))) as connection:
        wait_until(lambda: open_contexts(server) == 1 and queued(server) == 0)
        yield connection
