"""Holds the `slow` model's only worker, so that a test can act on requests in its queue."""

import http.client
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.helpers.server import Reply, Server, body, raw_request, wait_until


class GatedServer(Server):
    """A server whose threads a test can stop at the gates that `gated_server.py` defines."""

    def __init__(self, *flags):
        self._gates = tempfile.TemporaryDirectory()
        command = sys.executable, "-P", Path(__file__).with_name("gated_server.py")
        super().__init__(*flags, command=command, env={"GATES": self._gates.name})

    @contextmanager
    def gate(self, name):
        """Closes a gate until the block ends. The yielded file exists while a thread is held."""
        armed, held = (Path(self._gates.name, f"{name}.{state}") for state in ("armed", "held"))
        armed.touch()
        try:
            yield held
        finally:
            armed.unlink(missing_ok=True)
            held.unlink(missing_ok=True)

    @contextmanager
    def holding_the_gil(self, seconds):
        """The engine holds its GIL from the block's start. The block ends once it has let go."""
        (asked := Path(self._gates.name, "gil")).write_text(str(seconds))
        self.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: not asked.exists())
        time.sleep(0.2)
        yield
        wait_until(asked.with_suffix(".released").exists)


def slow_body(ids, ballast=1, **parameters):
    inputs = {"f": ids, "ballast": [[0] * ballast] * len(ids)}
    return body(inputs, **parameters) | {"outputs": [{"name": "f"}]}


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
    """Keeps the worker busy with a request until the block ends.

    Yields that request's connection, which the caller must close.
    """
    wait_until(lambda: open_contexts(server) == 0)
    with server.gate("batch") as held:
        # With this much ballast, the batch is too large for the event loop to run it itself.
        connection = server.send_raw(raw_request("slow", slow_body([0], ballast=100)))
        wait_until(held.exists)
        yield connection
