"""Measures what a split and the prediction log cost a server: `python -m loadtest.experiments`.

The differences are smaller than a shared machine's drift from one second to the next. So all the
servers are under load at once, and signals let one run at a time, for a twentieth of a second.
"""

import argparse
import json
import random
import shutil
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import cycle
from operator import truediv
from pathlib import Path
from statistics import mean

from embserve.storage.split import Split, write_split
from loadtest.harness import wrk
from loadtest.harness.timing import describe_cpu, print_header, print_row
from loadtest.workloads import dlrm_small

SECONDS, TURN_SECONDS = 15, 0.05
# A stopped server's requests wait, which it must not take for overload.
SERVE = "-m", "embserve", "serve", "--max-queue-seconds=600"
LOGGED = "Logging every request"


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    requests: list[wrk.Request]


def cases() -> Iterator[Case]:
    for batch, binary in (1, False), (128, False), (128, True):
        bodies = [
            dlrm_small.request(dlrm_small.random_inputs(batch), binary)
            for _ in range(8192 // batch)
        ]
        name = f"`dlrm-small`, batch {batch}, {'binary' if binary else 'JSON'}"
        yield Case(name, dlrm_small.INFER, bodies)
    draw = random.Random(0)

    def context() -> dict[str, object]:
        history = [f"m{draw.randint(1, 200)}" for _ in range(10)]
        return {"user": f"u{draw.randint(1, 10**6)}", "history": history}

    instances = [{"item": f"m{number}"} for number in range(1, 101)]
    for name, route, more in [
        ("The demo, the best 10 of 100 candidates", "predict", {"instances": instances}),
        ("The demo, a recommendation of 10", "recommend", {}),
    ]:
        bodies = [{"context": context(), "top_k": 10} | more for _ in range(1024)]
        requests = [({}, json.dumps(body).encode()) for body in bodies]
        yield Case(name, f"/v1/models/demo:{route}", requests)


def repositories(scratch: Path) -> tuple[Path, Path, Path]:
    """Returns a plain repository, and two whose models are split by an input of ids.

    In the first split, one arm's share is too small to get any user. So every request pays for the
    split, but none for a second copy of the weights in the caches, or for batches of half the size.
    """
    plain = dlrm_small.store(dlrm_small.build(), scratch).parent
    shutil.copytree(str(files("embserve") / "demo_repository" / "demo"), plain / "demo")
    split, even = (shutil.copytree(plain, scratch / name) for name in ("split", "even"))
    for root, share in (split, 1e-6), (even, 50):
        for model, by in ("dlrm-small", dlrm_small.NAMES[-1]), ("demo", "user"):
            shutil.copytree(root / model / "1", root / model / "2")
            write_split(root / model, Split.new(model, {1: 100 - share, 2: share}, by))
    return plain, split, even


def total_of(server: wrk.Server, metric: str) -> float:
    lines = [line for line in server.get("/metrics").splitlines() if line.startswith(metric)]
    assert lines, metric
    return sum(float(line.split()[-1]) for line in lines)


def rates_in_turns(servers: list[wrk.Server], requests: Path) -> list[float]:
    """Returns each server's requests for a second of its own turns."""
    with ThreadPoolExecutor(len(servers)) as pool, ExitStack() as later:
        for server in servers:
            server.process.send_signal(signal.SIGSTOP)
            later.callback(server.process.send_signal, signal.SIGCONT)
        loads = [pool.submit(server.load, requests, 32, SECONDS) for server in servers]
        for server in cycle(servers):
            if all(load.done() for load in loads):
                break
            server.process.send_signal(signal.SIGCONT)
            time.sleep(TURN_SECONDS)
            server.process.send_signal(signal.SIGSTOP)
    return [load.result()[0] * len(servers) for load in loads]


def measure(case: Case, servers: dict[str, wrk.Server], scratch: Path) -> list[float]:
    at = [replace(server, path=case.path) for server in servers.values()]
    answers = [server.ask(case.requests[0]) for server in at]
    results = [own.get("outputs") or own.get("predictions") or own["items"] for own in answers]
    assert all(own == results[0] for own in results)
    rates = rates_in_turns(at, at[0].write_requests(case.requests, scratch / "requests"))
    assert total_of(servers[LOGGED], "embserve_prediction_log_rows_total") > 0
    assert total_of(servers[LOGGED], "embserve_prediction_log_dropped_total") == 0
    return rates


def main(scratch: Path, rounds: int, only: str) -> None:
    print(describe_cpu(), flush=True)
    plain, split, even = repositories(scratch)
    variants = {
        "Plain": [plain],
        "Plain again": [plain],
        "Split, one arm": [split],
        "Split in halves": [even],
        LOGGED: [plain, "--log-flush-seconds=5", "--log-predictions", scratch / "logs"],
    }
    wanted, rates = [case for case in cases() if only in case.name], defaultdict(list)
    for _ in range(rounds):
        # Each round has new servers, because where a process's pages lie changes its speed.
        with ExitStack() as stack:
            servers = {
                name: stack.enter_context(wrk.running([*SERVE, *flags, "--port"], ""))
                for name, flags in variants.items()
            }
            for case in wanted:
                rates[case.name].append(measure(case, servers, scratch))
    print_header(["Workload", "Requests/s", *list(variants)[1:]])
    for name, own in rates.items():
        base, *others = zip(*own, strict=True)
        shares = (list(map(truediv, other, base)) for other in others)
        print_row(
            [name, mean(base), *(f"{mean(s):.1%} ({min(s):.0%} to {max(s):.0%})" for s in shares)]
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--only", default="", help="Run only workloads with this in their name.")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
