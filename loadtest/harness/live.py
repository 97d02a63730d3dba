"""Starts servers and writers quickly, by forking a process that has already imported embserve."""

import http.client
import json
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from embserve import launch
from embserve.convert.importer import import_checkpoint
from embserve.settings import Settings
from embserve.telemetry import log

TOKEN = "loadtest"
ADMIN = {"Authorization": f"Bearer {TOKEN}"}
_SPEC = 'architecture = "tables"\n[[features]]\nname = "f"\ntable = "t"\npooling = "sum"\n'

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["embserve.launch", "embserve.convert.importer"])


def import_table(table: torch.Tensor, model: Path) -> Path:
    """Imports the next version of a model whose feature `f` sums rows of the table `t`."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint, spec = Path(scratch, "table.safetensors"), Path(scratch, "spec.toml")
        safetensors.torch.save_file({"t": table}, checkpoint)
        spec.write_text(_SPEC)
        return import_checkpoint(checkpoint, model, spec).version


def lookup_body(ids: Iterable[int], **parameters: object) -> bytes:
    data = [int(id_) for id_ in ids]
    tensor = {"name": "f", "datatype": "INT64", "shape": [len(data)], "data": data}
    return json.dumps({"inputs": [tensor], "parameters": parameters}).encode()


def rows_in(reply: bytes) -> NDArray[np.float64]:
    (output,) = json.loads(reply)["outputs"]
    return np.reshape(output["data"], output["shape"])


def resident_bytes(pid: int | None) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024


class Forked:
    """Runs `work(pipe, *arguments)` in a child process, which never outlives this process."""

    def __init__(self, work: Callable[..., None], *arguments: object) -> None:
        self.pipe, other_end = _FORKS.Pipe(duplex=False)
        self.process = _FORKS.Process(target=_run, args=(work, other_end, *arguments))
        self.process.start()
        other_end.close()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.pipe.close()


class Client:
    """One connection to a server on loopback."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)

    def send(
        self, path: str, body: bytes | None = None, headers: dict[str, Any] | None = None
    ) -> tuple[int, bytes]:
        self._connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = self._connection.getresponse()
        return response.status, response.read()

    def expect(
        self, path: str, body: bytes | None = None, headers: dict[str, Any] | None = None
    ) -> bytes:
        status, reply = self.send(path, body, headers)
        if status != 200:
            raise SystemExit(f"{path} gave {status}: {reply.decode()}")
        return reply

    def replace_rows(self, model: str, ids: list[int], value: float, width: int) -> Any:
        body = json.dumps({"ids": ids, "rows": [[value] * width] * len(ids)}).encode()
        return json.loads(self.expect(f"/v2/models/{model}/tables/t/rows", body, ADMIN))

    def metric(self, name: str) -> float:
        """Returns the sum of all series of the metric `embserve_NAME`."""
        lines = self.expect("/metrics").decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"embserve_{name}"))


class Server(Forked):
    def __init__(self, repository: Path, **settings: object) -> None:
        usual = {"repository": repository, "port": 0, "admin_token": TOKEN, "threads": 1}
        super().__init__(_serve, usual | settings)
        self.port: int = self.pipe.recv()


def _run(work: Callable[..., None], *arguments: object) -> None:
    def leave_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    work(*arguments)


def _serve(pipe: Connection, settings: dict[str, Any]) -> None:
    log.start("critical", "text")
    launch.serve(Settings(**settings), lambda url, *_: pipe.send(int(url.rpartition(":")[2])))
