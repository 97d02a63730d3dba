"""Measures the server at three times its capacity: `python -m loadtest.overload`.

wrk first finds the peak throughput. Requests then go out on a fixed schedule, regardless of the
replies. Each request's latency counts from when it was due. A health check, on a new connection
each time as Kubernetes makes it, runs beside them.
"""

import argparse
import os
import select
import socket
import tempfile
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import numpy as np

from embserve.machine import raise_open_files_limit
from loadtest.harness import live, wrk
from loadtest.harness.timing import describe_cpu, print_header, print_row
from loadtest.workloads import dlrm_small

# Time for the server's queue to fill, so that only the steady state is measured.
SETTLING_SECONDS = 3
OVERLOAD = 3


@dataclass
class Outcome:
    latencies: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    unsent: int = 0  # Requests that fell due while every connection was waiting for a reply.


def offer(
    port: int, requests: Sequence[bytes], rate: float, seconds: float, connections: int
) -> Outcome:
    """Sends requests at `rate`. After settling, records latencies by status for `seconds`."""
    sockets = [socket.create_connection(("127.0.0.1", port)) for _ in range(connections)]
    by_number, idle, poll = {s.fileno(): s for s in sockets}, deque(sockets), select.epoll()
    for connection in sockets:
        poll.register(connection, select.EPOLLIN)
    time.sleep(1)  # Let the server accept all the connections.
    waiting: dict[int, tuple[float, bytearray]] = {}
    outcome, turn, began = Outcome(), 0, time.monotonic()
    while (now := time.monotonic() - began) < SETTLING_SECONDS + seconds:
        counted = now >= SETTLING_SECONDS
        while (due := turn / rate) <= now:
            turn += 1
            if idle:
                connection = idle.popleft()
                connection.sendall(requests[turn % len(requests)])
                waiting[connection.fileno()] = due, bytearray()
            else:
                outcome.unsent += counted
        for number, _ in poll.poll(0.001):
            if not (data := by_number[number].recv(1 << 16)):
                raise SystemExit("the server closed a connection")
            due, reply = waiting[number]
            reply += data
            if _is_whole(reply):
                idle.append(by_number[number])
                if counted:
                    outcome.latencies[int(reply[9:12])].append(time.monotonic() - began - due)
    for connection in sockets:
        connection.close()
    return outcome


def _is_whole(reply: bytearray) -> bool:
    head, blank, body = reply.partition(b"\r\n\r\n")
    return bool(blank) and len(body) >= int(head.partition(b"content-length: ")[2].split()[0])


def observe(server: wrk.Server, seconds: float) -> tuple[list[float], int]:
    """Returns the seconds of each health check, and the server's peak resident bytes."""
    checks, most, end = [], 0, time.monotonic() + seconds
    while (began := time.monotonic()) < end:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(b"GET /v2/health/ready HTTP/1.1\r\nHost: localhost\r\n\r\n")
            if not connection.recv(1 << 16).startswith(b"HTTP/1.1 200"):
                raise SystemExit("a health check failed")
        checks.append(time.monotonic() - began)
        most = max(most, live.resident_bytes(server.process.pid))
        time.sleep(0.1)
    return checks, most


def raw_requests(file: Path) -> list[bytes]:
    with file.open("rb") as stored:
        return [stored.read(int(length)) for length in iter(stored.readline, b"")]


def p99(seconds: list[float]) -> float | str:
    return float(np.quantile(seconds, 0.99)) * 1000 if seconds else "-"


def main(scratch: Path, seconds: int, connections: int, flags: list[str]) -> None:
    raise_open_files_limit()
    stored = dlrm_small.store(dlrm_small.build(dlrm_small.ROWS), scratch)
    cpus = os.sched_getaffinity(0)
    with wrk.running(
        ["-m", "embserve", "serve", stored, *flags, "--port"], dlrm_small.INFER
    ) as server:
        print(describe_cpu())
        rates = ["Peak/s", "Offered/s", "Answered/s", "Of peak", "503/s", "Unsent/s"]
        print_header(["", *rates, "p99 ms", "p99 of 503s", "p99 of health", "MiB more"])
        for batch, callers in (128, 4), (16, 16), (1, 32):
            inputs = (dlrm_small.random_inputs(batch) for _ in range(8192 // batch))
            encoded = (dlrm_small.request(each, binary=False) for each in inputs)
            file = server.write_requests(encoded, scratch / "requests")
            peak = median(server.load(file, callers, min(seconds, 4))[0] for _ in range(3))
            before = live.resident_bytes(server.process.pid)
            os.sched_setaffinity(0, [max(cpus)])  # Stay off the server's core.
            with ThreadPoolExecutor(1) as thread:
                observed = thread.submit(observe, server, SETTLING_SECONDS + seconds)
                outcome = offer(
                    server.port, raw_requests(file), OVERLOAD * peak, seconds, connections
                )
            os.sched_setaffinity(0, cpus)
            checks, most = observed.result()
            answered, refused = (outcome.latencies.pop(status, []) for status in (200, 503))
            if outcome.latencies:
                raise SystemExit(f"some requests ended in {sorted(outcome.latencies)}")
            done = len(answered) / seconds
            print_row(
                [
                    *(f"Batch {batch}", peak, OVERLOAD * peak, done, f"{done / peak:.0%}"),
                    *(len(refused) / seconds, outcome.unsent / seconds),
                    *(p99(answered), p99(refused), p99(checks), (most - before) / 2**20),
                ]
            )
            time.sleep(1)  # Let the server drop the requests that are still queued.


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.")
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--connections", type=int, default=2000)
    arguments, server_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), arguments.seconds, arguments.connections, server_flags)
