"""Measures the cost of logging, traces and metrics: `python -m loadtest.telemetry`."""

import gc
import json
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median, quantiles

import torch

from embserve._native import ContextGuard
from embserve.launch import build_service
from embserve.runtime.loader import Loader
from embserve.settings import Settings
from embserve.telemetry.quality import QualityMetrics, count_labels
from loadtest.harness import wrk
from loadtest.harness.build import build_native
from loadtest.harness.contest import DISTINCT_ROWS
from loadtest.harness.timing import describe_cpu, in_turns, interleaved, print_header, print_row
from loadtest.workloads import dlrm_small
from models.dlrm import Dlrm

ROUNDS = 45  # Each round takes a second. Short rounds spread the machine's noise more evenly.
VARIANTS = {
    "As shipped": [],
    "No trace or prediction kept, log off": [
        "--trace-count=0",
        "--feedback-bytes=0",
        "--log-level=critical",
    ],
    "With `--access-log`": ["--access-log"],
}


def bookkeeping_microseconds(scratch: Path, batch: int) -> float:
    """Returns an upper bound on a request's fixed costs: its context, its trace and the metrics.

    It times whole requests, without HTTP. The model has `dlrm-small`'s inputs and kernels, but only
    one feature and almost no arithmetic. One feature is enough, because each table's ids are
    counted once for a batch and not for each request.
    """
    tiny = Dlrm({"f0": (1, "sum")}, bottom=[dlrm_small.DENSE, 1, 1, 1], top=[1, 1])
    stored = dlrm_small.store(tiny, Path(tempfile.mkdtemp(dir=scratch)))
    with build_service(Settings(repository=stored)) as service:
        stores = service.stores
    engine, quality = Loader().open(stored / "1", stored.name).engine, QualityMetrics()
    inputs = dlrm_small.random_inputs(1)
    inputs |= {"sparse.values": torch.tensor([0]), "sparse.lengths": torch.tensor([1])}
    headers, body = dlrm_small.request(inputs, binary=True)
    (json_bytes,), queue = headers.values(), engine.executor.new_queue()

    gc.freeze()  # The server also freezes the garbage collector.

    def timed(batches: int = 200) -> float:
        started = time.perf_counter()
        for _ in range(batches):
            guards = [ContextGuard(stores, engine.stats, b"") for _ in range(batch)]
            calls = [engine.decoder.decode(guard, body, json_bytes) for guard in guards]
            for call in calls:
                queue.push(call, 0)
            engine.executor.run(queue.take())
            for guard, call in zip(guards, calls, strict=True):
                call.reply()
                count_labels(quality, call)
                guard.close(200, "")
        return (time.perf_counter() - started) * 1e6 / (batches * batch)

    return interleaved({"requests": timed}, ROUNDS)["requests"]


def rate_of(server: wrk.Server, requests: Path) -> float:
    return server.load(requests, connections=32, seconds=1)[0]


def mean_batch(server: wrk.Server) -> int:
    (stats,) = json.loads(server.get("/v2/models/stats"))["model_stats"]
    return stats["inference_count"] // stats["execution_count"]


def main(scratch: Path) -> None:
    print(describe_cpu(), flush=True)
    subprocess.run([build_native("log_benchmark") / "log_benchmark"], check=True)

    stored = dlrm_small.store(dlrm_small.build(), scratch)
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                wrk.running(["-m", "embserve", "serve", stored, *flags, "--port"], dlrm_small.INFER)
            )
            for name, flags in VARIANTS.items()
        }
        shipped = servers["As shipped"]
        bodies = (
            dlrm_small.request(dlrm_small.random_inputs(1), binary=False)
            for _ in range(DISTINCT_ROWS)
        )
        requests = shipped.write_requests(bodies, scratch / "requests")
        rates = in_turns(
            {name: partial(rate_of, own, requests) for name, own in servers.items()}, ROUNDS
        )
        batch = mean_batch(shipped)
    print_header(["Batch 1, 32 connections", "Requests/s", "Of as shipped", "Quartiles"])
    for name, own in rates.items():
        # Compare within each round, because the machine's speed drifts more than variants differ.
        low, middle, high = quantiles(map(truediv, own, rates["As shipped"]))
        print_row([name, median(own), f"{middle:.1%}", f"{low:.0%} to {high:.0%}"])
    bound = bookkeeping_microseconds(scratch, batch)
    share = bound * median(rates["As shipped"]) / 1e6
    print(
        f"All bookkeeping, in batches of {batch}: at most {bound:.1f} µs a request, or {share:.1%}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
