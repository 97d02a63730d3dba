"""Measures what limits a server on many cores: `python -m loadtest.cores`.

The server and wrk share all of the machine's cores. It compares one HTTP worker with several, finds
the part of a request that only one thread at a time can do, and measures an idle server.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from loadtest.harness import live, wrk
from loadtest.harness.build import build_native
from loadtest.harness.timing import describe_cpu, print_header, print_row, require_equal
from loadtest.workloads import deployments, dlrm_small

CONNECTIONS = {1: (32, 256), 128: (12,)}  # By the rows in a request.
IDLE_MODELS = 200
_LOCK_SLOTS = 1 << 20


@dataclass(frozen=True)
class Usage:
    rate: float
    microseconds: float  # The CPU time of all the server's threads, for each request.
    busiest_share: float
    python_microseconds: float  # That of the engine's main thread.


def thread_times(server: wrk.Server) -> dict[int, int]:
    """Returns the CPU nanoseconds of each thread of the server's processes."""
    engine, times = psutil.Process(server.process.pid), {}
    for process in engine, *engine.children():
        for task in Path(f"/proc/{process.pid}/task").iterdir():
            with suppress(OSError):
                times[int(task.name)] = int((task / "schedstat").read_text().split()[0])
    return times


def usage_of(server: wrk.Server, requests: Path, connections: int, seconds: int) -> Usage:
    before = thread_times(server)
    rate, _ = server.load(requests, connections, seconds, pinned=False)
    spent = {own: (now - before.get(own, 0)) / 1e3 for own, now in thread_times(server).items()}
    total, count = sum(spent.values()), rate * seconds
    return Usage(
        rate, total / count, max(spent.values()) / total, spent[server.process.pid] / count
    )


@contextmanager
def serving(models: Path, workers: int, *flags: object, **variables: str) -> Iterator[wrk.Server]:
    command = ["-m", "embserve", "serve", models, "--http-workers", workers, *flags, "--port"]
    with wrk.running(command, dlrm_small.INFER, variables, len(wrk.CORES)) as server:
        yield server


def write_requests(server: wrk.Server, model: deployments.Deployment, batch: int) -> Path:
    samples = list(model.samples(batch, 8192 // batch))
    (output,) = server.ask(samples[0].for_embserve(binary=False))["outputs"]
    require_equal("the server", torch.tensor(output["data"]), model.probabilities(samples[0]), 1e-5)
    encoded = (sample.for_embserve(binary=False) for sample in samples)
    return server.write_requests(encoded, model.stored.parents[1] / "requests")


def compare(model: deployments.Deployment, workers: int, rounds: int, seconds: int) -> None:
    columns = ["Requests/s", "CPU µs a request", "Busiest thread"]
    print_header(["", *(f"{c}, {n}" for c in columns for n in (1, workers)), "Ratio of CPU time"])
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(model.stored, count)) for count in (1, workers)]
        for batch, connections in ((b, c) for b, counts in CONNECTIONS.items() for c in counts):
            requests = write_requests(servers[1], model, batch)
            runs = [
                [usage_of(server, requests, connections, seconds) for server in servers]
                for _ in range(rounds)
            ]
            sides = list(zip(*runs, strict=True))
            print_row(
                [
                    f"Batch {batch}, {connections} connections",
                    *(median(own.rate for own in side) for side in sides),
                    *(median(own.microseconds for own in side) for side in sides),
                    *(f"{median(own.busiest_share for own in side):.0%}" for side in sides),
                    f"{median(many.microseconds / one.microseconds for one, many in runs):.2f}x",
                ]
            )


def serial_part(model: deployments.Deployment, workers: int, seconds: int, scratch: Path) -> None:
    (file := scratch / "locks").write_bytes(bytes(24 * _LOCK_SLOTS))
    slots = np.memmap(file, np.int64).reshape(-1, 3)
    timer = {"LD_PRELOAD": str(build_native("lock_times") / "liblock_times.so")}
    flags = "--grpc-port", 0
    with serving(model.stored, workers, *flags, LOCK_TIMES=str(file), **timer) as server:
        requests = write_requests(server, model, batch=1)
        slots[:] = 0
        usage = usage_of(server, requests, CONNECTIONS[1][-1], seconds)
        times, counts = (slots[:, column] / (usage.rate * seconds) for column in (1, 2))
        engine = psutil.Process(server.process.pid)
        largest = max(child.memory_info().rss for child in engine.children())
        summary = Path(f"/proc/{engine.pid}/smaps_rollup").read_text()
    # A request's own locks are at ever new addresses, and no other request waits for them.
    is_shared = counts > 0.02
    print(f"\nThe engine's Python thread: {usage.python_microseconds:.2f} µs a request")
    print(f"The most held lock: {times.max() / 1e3:.2f} µs a request")
    print(f"All {is_shared.sum()} shared locks: {times[is_shared].sum() / 1e3:.2f} µs a request")
    huge = int(summary.partition("AnonHugePages:")[2].split()[0]) >> 10
    tables = sum(table.nbytes for table in model.tables) >> 20
    print(f"The engine has {huge} MiB in huge pages, for {tables} MiB of tables")
    print(f"The largest HTTP worker, with gRPC on: {largest >> 20} MiB")


def idle(scratch: Path, seconds: int) -> None:
    first = live.import_table(torch.rand(100, 4), scratch / "idle" / "m0").parent
    for number in range(1, IDLE_MODELS):
        shutil.copytree(first, first.with_name(f"m{number}"))
    for flags in [], ["--watch"]:
        with serving(first.parent, 1, *flags) as server:
            time.sleep(3)
            before = sum(thread_times(server).values())
            time.sleep(seconds)
            after = thread_times(server)
        share = (sum(after.values()) - before) / 1e9 / seconds
        print(f"{IDLE_MODELS} idle models {flags}: {len(after)} threads, {share:.1%} of a core")


def main(scratch: Path, workers: int, rounds: int, seconds: int) -> None:
    print(f"{describe_cpu()}, {len(os.sched_getaffinity(0))} cores")
    model = deployments.small(scratch, None)
    compare(model, workers, rounds, seconds)
    serial_part(model, workers, seconds, scratch)
    idle(scratch, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        main(Path(folder), **vars(parser.parse_args()))
