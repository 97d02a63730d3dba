"""Measures what a split and the prediction log cost a server: `python -m loadtest.experiments`."""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from operator import truediv
from pathlib import Path
from statistics import median, quantiles

from embserve.storage.split import Split, write_split
from loadtest.harness import wrk
from loadtest.harness.timing import describe_cpu, in_turns, print_header, print_row
from loadtest.workloads import dlrm_small

# Under this limit, the log's files are removed before they can fill the disk.
LOGGING = "--log-flush-seconds=0.5", "--log-max-bytes=1GB", "--log-predictions"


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


def total_of(server: wrk.Server, metric: str, label: str = "") -> float:
    lines = [line for line in server.get("/metrics").splitlines() if line.startswith(metric)]
    assert lines, metric
    return sum(float(line.split()[-1]) for line in lines if label in line)


def main(scratch: Path, rounds: int, only: str) -> None:
    print(describe_cpu(), flush=True)
    plain, split, even = repositories(scratch)
    variants = {
        "Plain": [plain],
        "Split, one arm": [split],
        "Split in halves": [even],
        "Logging every request": [plain, *LOGGING, scratch / "logs"],
    }
    print_header(["Workload", "Requests/s", *list(variants)[1:]])
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(wrk.running(["-m", "embserve", "serve", *own, "--port"], ""))
            for name, own in variants.items()
        }
        for case in (case for case in cases() if only in case.name):
            at = {name: replace(own, path=case.path) for name, own in servers.items()}
            answers = [own.ask(case.requests[0]) for own in at.values()]
            results = [
                own.get("outputs") or own.get("predictions") or own["items"] for own in answers
            ]
            assert all(own == results[0] for own in results)
            requests = at["Plain"].write_requests(case.requests, scratch / "requests")
            rates = in_turns(
                {name: partial(rate_of, own, requests) for name, own in at.items()}, rounds
            )
            logging = at["Logging every request"]
            assert total_of(logging, "embserve_prediction_log_rows_total") > 0
            assert total_of(logging, "embserve_prediction_log_dropped_total") == 0
            cells = []
            for own in list(rates.values())[1:]:
                # Compare within each round, because the machine's speed drifts.
                low, middle, high = quantiles(map(truediv, own, rates["Plain"]))
                cells.append(f"{middle:.1%} ({low:.0%} to {high:.0%})")
            print_row([case.name, median(rates["Plain"]), *cells])


def rate_of(server: wrk.Server, requests: Path) -> float:
    """Returns the requests for each second of the server's CPU time. That includes what the log
    writes after the load has ended, for which the next server's turn would otherwise pay."""
    answered = partial(total_of, server, "embserve_requests_total", 'status="200"')
    earlier, before = answered(), server.cpu_seconds()
    server.load(requests, connections=32, seconds=1)
    time.sleep(0.5)
    seconds = server.cpu_seconds() - before
    return (answered() - earlier) / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument(
        "--only", default="", help="Run only the workloads with this in their name."
    )
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
