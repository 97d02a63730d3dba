"""Runs a server on cores of its own, and loads it over loopback with wrk on another core."""

import ctypes
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

Request = tuple[Mapping[str, object], bytes]  # Headers and body.
CORES = sorted(os.sched_getaffinity(0))
_PR_SET_PDEATHSIG = 1
_SECONDS_TO_STOP = 30


@dataclass(frozen=True)
class Server:
    port: int
    path: str
    process: subprocess.Popen[bytes]

    def ask(self, request: Request) -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {"Content-Type": "application/json"} | {k: str(v) for k, v in request[0].items()}
        connection.request("POST", self.path, request[1], headers)
        return json.load(connection.getresponse())

    def get(self, path: str) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def write_requests(self, requests: Iterable[Request], file: Path) -> Path:
        with file.open("wb") as out:
            for headers, body in requests:
                fields = {
                    "Host": "localhost",
                    "Content-Type": "application/json",
                    "Content-Length": len(body),
                    **headers,
                }
                lines = [f"POST {self.path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items())]
                raw = "\r\n".join([*lines, "", ""]).encode() + body
                out.write(b"%d\n" % len(raw) + raw)
        return file

    def load(
        self, requests: Path, connections: int, seconds: int = 4, pinned: bool = True
    ) -> tuple[float, float]:
        """Runs wrk. Returns the requests per second, and the median latency in microseconds."""
        wrk = shutil.which("wrk") or sys.exit("this benchmark needs wrk")
        script = Path(__file__).with_name("replay.lua")
        command = [
            wrk,
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout=30s",
            "-s",
            script,
            f"http://127.0.0.1:{self.port}",
            "--",
            requests,
        ]
        printed = subprocess.check_output(
            command, preexec_fn=become_client if pinned else None, text=True
        )
        rate, median, failed = printed.split()[-3:]
        if int(failed):
            sys.exit(f"{failed} requests failed")
        return float(rate), float(median)

    def peak_memory(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@contextmanager
def running(
    arguments: Iterable[object],
    path: str,
    variables: Mapping[str, str] | None = None,
    cores: int = 1,
) -> Iterator[Server]:
    """Starts embserve as `python ARGUMENTS PORT`, and waits until its models have loaded."""
    with launched([sys.executable, *arguments], path, variables, cores) as server:
        # The port opens before the models load. A metadata request waits until they have loaded.
        server.get("/v2")
        yield server


@contextmanager
def launched(
    arguments: Iterable[object],
    path: str,
    variables: Mapping[str, str] | None = None,
    cores: int = 1,
) -> Iterator[Server]:
    """Starts `ARGUMENTS PORT` with more environment variables, and waits until it listens."""
    port = free_port()
    command = [*map(str, arguments), str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command,
            env={**os.environ, **(variables or {})},
            preexec_fn=partial(become_server, cores),
            process_group=0,
            stdout=log,
            stderr=log,
        ) as process,
    ):
        try:
            while not _listens(port):
                if process.poll() is not None:
                    log.seek(0)
                    said = log.read().decode(errors="replace")
                    sys.exit(f"the server ended early: {' '.join(command)}\n{said}")
                time.sleep(0.2)
            yield Server(port, path, process)
        finally:
            process.terminate()
            try:
                process.wait(_SECONDS_TO_STOP)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def become_client() -> None:
    os.sched_setaffinity(0, CORES[-1:])


def become_server(cores: int) -> None:
    os.sched_setaffinity(0, CORES[:cores])
    stop_with_parent()  # Even if the benchmark's process is killed.


def stop_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


def _listens(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
