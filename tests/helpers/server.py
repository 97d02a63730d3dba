"""A real server on loopback, and a plain client for it."""

import ctypes
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

DATATYPES = {"i": "INT64", "f": "FP32", "b": "BOOL", "U": "BYTES"}
ADMIN_TOKEN = "admin-secret"
ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}


def die_with_parent():
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def tensor(name, data, datatype=None, shape=None):
    array = np.asarray(data)
    return {
        "name": name,
        "datatype": datatype or DATATYPES[array.dtype.kind],
        "shape": list(array.shape) if shape is None else shape,
        "data": array.ravel().tolist(),
    }


def body(inputs, **parameters):
    return {
        "inputs": [tensor(name, data) for name, data in inputs.items()],
        "parameters": parameters,
    }


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        # Fail on NaN and Infinity, which aren't valid JSON.
        return json.loads(self.body, parse_constant=lambda word: 1 / 0)

    @property
    def id(self):
        return self.headers["x-request-id"]

    @property
    def outputs(self):
        assert self.status == 200, self.body
        return {
            out["name"]: np.reshape(out["data"], out["shape"]) for out in self.json()["outputs"]
        }

    def assert_refused(self, status, *words):
        assert (self.status, list(self.json())) == (status, ["error"]), self.body
        assert self.headers["content-type"] == "application/json"
        assert len(self.id) == 32
        for word in words:
            assert word in self.json()["error"]


class Client:
    """The requests that tests send. A subclass's `request` method delivers them to its server."""

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, model, content, headers=None, route="infer", over=None):
        return self.request("POST", f"/v2/models/{model}/{route}", content, headers, over)

    def predict(self, model, content):
        return self.request("POST", f"/v1/models/{model}:predict", content)

    def recommend(self, model, content):
        return self.request("POST", f"/v1/models/{model}:recommend", content)

    def infer(self, model, inputs, **parameters):
        return self.post(model, body(inputs, **parameters))

    def control(self, model, action, content=None, headers=ADMIN):
        return self.request("POST", f"/v2/repository/models/{model}/{action}", content, headers)

    def put_rows(self, model, ids, rows, table="t"):
        return self.post(model, {"ids": ids, "rows": rows}, ADMIN, f"tables/{table}/rows")

    def put_keys(self, model, keys, rows, table):
        return self.post(model, {"keys": keys, "rows": rows}, ADMIN, f"tables/{table}/rows")

    def put_items(self, model, items=(), remove=()):
        return self.post(model, {"items": items, "remove": remove}, ADMIN, "items")

    def await_update(self, number):
        wait_until(lambda: self.metric("embserve_last_update") == number)

    def index(self, model):
        """Returns the state and reason of each of the model's versions."""
        entries = self.request("POST", "/v2/repository/index").json()
        return {e["version"]: (e["state"], e["reason"]) for e in entries if e["name"] == model}

    def metric(self, name, **labels):
        """Returns the sum of the metric's series that have these labels."""
        lines = re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.get("/metrics").body.decode(), re.M)
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(
            float(value) for found, value in lines if all(label in found for label in wanted)
        )


class Server(Client):
    def __init__(
        self, *flags, env=None, stderr=None, command=(sys.executable, "-m", "embserve"), cwd=None
    ):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "serve", "--port", "0", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=stderr or self._log,
            env=os.environ | (env or {}),
            cwd=cwd,
            text=True,
            preexec_fn=die_with_parent,
        )
        announced = re.findall(r"127\.0\.0\.1:(\d+)", self.process.stdout.readline())
        assert announced, Path(self._log.name).read_text()
        self.port, self.grpc_port = int(announced[0]), int(announced[-1])
        self.address, self.grpc_address = (f"127.0.0.1:{p}" for p in (self.port, self.grpc_port))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.process.stdout.close()

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(40)
        finally:
            self.process.kill()

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def request(self, method, path, content=None, headers=None, over=None):
        connection = over or self.connect()
        payload = json.dumps(content).encode() if isinstance(content, dict) else content
        connection.request(method, path, payload, headers or {})
        response = connection.getresponse()
        reply = Reply(response.status, response.headers, response.read())
        if not over:
            connection.close()
        return reply

    def send_raw(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(data)
        return connection

    def log(self):
        lines = Path(self._log.name).read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def http_workers(self):
        """Returns the ids of the server's child processes."""
        import psutil  # The GPU check imports this module, and has only torch and NumPy.

        return sorted(child.pid for child in psutil.Process(self.process.pid).children())

    @contextmanager
    def stopped(self):
        """Freezes the server's processes, so that all that is sent meanwhile arrives at once."""
        processes = [self.process.pid, *self.http_workers()]
        try:
            for pid in processes:
                os.kill(pid, signal.SIGSTOP)
            yield
        finally:
            for pid in processes:
                os.kill(pid, signal.SIGCONT)

    def memory(self, field="VmRSS", pid=None):
        status = Path(f"/proc/{pid or self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


def raw_request(model, content, headers=""):
    payload = json.dumps(content).encode() if isinstance(content, dict) else content
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: test\r\n{headers}"
    return f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload
