"""Checks that row updates survive `kill -9`, and measures how much they slow lookups.

Run it with `python -m loadtest.updates`.
"""

import argparse
import http.client
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np
import torch

import embserve
from embserve.updates.compaction import compact
from loadtest.harness import live, wrk
from loadtest.harness.pacing import paced
from loadtest.harness.timing import describe_cpu, interleaved, print_header, print_row
from loadtest.workloads import dlrm_small

# Update V writes the value V into two blocks of rows: block V, which no other update touches, and
# block 0, which every update touches.
BLOCK = WIDTH = 4
VALUES_IN_A_ROUND = 900

ROWS_PER_SECOND, ROWS_PER_UPDATE = 50_000, 1000


def ids_of(value: int) -> list[int]:
    return [*range(BLOCK), *range(value * BLOCK, (value + 1) * BLOCK)]


def values_of(round_: int) -> range:
    return range(1 + round_ * VALUES_IN_A_ROUND, 1 + (round_ + 1) * VALUES_IN_A_ROUND)


def train(pipe: Connection, version: Path, values: range) -> None:
    for value in values:
        rows = np.full((2 * BLOCK, WIDTH), value)
        pipe.send((embserve.update_rows(version, "t", ids_of(value), rows), value))


def keep_compacting(_: Connection, version: Path) -> None:
    while True:
        compact(version)
        time.sleep(0.01)


def post(port: int, values: range, acknowledged: list[tuple[int, int]], stop: threading.Event):
    client = live.Client(port)
    with suppress(OSError, http.client.HTTPException):  # The server was killed.
        for value in values:
            receipt = client.replace_rows("m", ids_of(value), value, WIDTH)
            acknowledged.append((receipt["update"], value))
            if stop.is_set():
                return


def write_and_kill(
    version: Path, servers: list[live.Server], victims: list[int], values: range, seconds: float
) -> list[tuple[int, int]]:
    """Returns the number and value of each update that was acknowledged."""
    acknowledged: list[tuple[int, int]] = []
    stop = threading.Event()
    with (
        live.Forked(train, version, values[2::3]) as trainer,
        live.Forked(keep_compacting, version) as compactor,
        ThreadPoolExecutor(2) as threads,
    ):
        trained = [trainer.pipe.recv()]
        posters = [
            threads.submit(post, server.port, values[index::3], acknowledged, stop)
            for index, server in enumerate(servers)
        ]
        while not acknowledged and not all(poster.done() for poster in posters):
            time.sleep(0.001)
        time.sleep(seconds)
        if compactor.process.exitcode or trainer.process.exitcode:
            raise SystemExit("a compaction or a trainer's update failed")
        for victim in *(servers[index] for index in victims), trainer, compactor:
            victim.kill()
        stop.set()
        for poster in posters:
            poster.result()
        with suppress(EOFError):
            while True:
                trained.append(trainer.pipe.recv())
    return acknowledged + trained


def check(servers: list[live.Server], values: range, acknowledged: dict[int, int]) -> None:
    """Exits if an update was lost or misapplied. `acknowledged` maps update numbers to values."""
    clients = [live.Client(server.port) for server in servers]
    ids = [*range(BLOCK), *range(values.start * BLOCK, values.stop * BLOCK)]
    for client in clients:  # A server acknowledges an update only after applying all earlier ones.
        client.replace_rows("m", [], 0, WIDTH)
    first, second = (
        live.rows_in(client.expect("/v2/models/m/infer", live.lookup_body(ids))).reshape(
            -1, BLOCK * WIDTH
        )
        for client in clients
    )
    if (first != second).any():
        raise SystemExit("the two servers hold different rows")
    if (first != first[:, :1]).any():
        raise SystemExit("an update was applied in part")
    shared, *own = first[:, 0]
    promised = set(acknowledged.values())
    for value, found in zip(values, own, strict=True):
        if found != value and (found or value in promised):
            raise SystemExit(f"the rows of an acknowledged update hold {found}, not {value}")
    if shared in promised and shared != acknowledged[max(acknowledged)]:
        raise SystemExit("updates were applied out of order")


def kill_rounds(scratch: Path, rounds: int) -> int:
    """Returns how many updates were acknowledged. Ends the program if one was lost."""
    table = torch.zeros(values_of(rounds).start * BLOCK, WIDTH)
    version = live.import_table(table, scratch / "m")
    starts = [partial(live.Server, version.parent, table_memory=kind) for kind in ("copy", "mmap")]
    acknowledged: dict[int, int] = {}
    chance = random.Random(0)
    with ExitStack() as running:
        servers = [running.enter_context(start()) for start in starts]
        for round_ in range(rounds):
            victims, values = [[0], [1], [0, 1]][round_ % 3], values_of(round_)
            seconds = chance.uniform(0, 0.15)
            for number, value in write_and_kill(version, servers, victims, values, seconds):
                if acknowledged.setdefault(number, value) != value:
                    raise SystemExit(f"the number {number} was used twice")
            for index in victims:
                servers[index] = running.enter_context(starts[index]())
            check(servers, values, acknowledged)
        for round_ in range(rounds):
            check(servers, values_of(round_), acknowledged)
    return len(acknowledged)


@contextmanager
def updating(write: Callable[[int], object], client: live.Client, rates: list[float]) -> Iterator:
    """Calls `write` at a fixed rate, and appends the rows applied per second to `rates`."""
    before, began = client.metric("updated_rows_total"), time.monotonic()
    with paced(write, period=ROWS_PER_UPDATE / ROWS_PER_SECOND):
        yield
        seconds = time.monotonic() - began
    time.sleep(0.2)  # Let the server poll the folder of updates once more.
    rates.append((client.metric("updated_rows_total") - before) / seconds)


def beside_lookups(scratch: Path, seconds: int) -> None:
    stored = dlrm_small.store(dlrm_small.build(dlrm_small.ROWS), scratch)
    updates = [
        {
            "ids": torch.randperm(dlrm_small.ROWS)[:ROWS_PER_UPDATE],
            "rows": torch.randn(ROWS_PER_UPDATE, dlrm_small.DIM) / 100,
        }
        for _ in dlrm_small.NAMES
    ]
    bodies = [dlrm_small.request(update, binary=True) for update in updates]
    serve = ["-m", "embserve", "serve", stored, "--admin-token", live.TOKEN, "--port"]
    torch.set_num_threads(1)
    with wrk.running(serve, dlrm_small.INFER) as server:
        poster, observer = live.Client(server.port), live.Client(server.port)

        def by_post(turn: int) -> None:
            index = turn % len(updates)
            headers, body = bodies[index]
            path = f"/v2/models/dlrm-small/tables/{dlrm_small.NAMES[index]}/rows"
            poster.expect(path, body, live.ADMIN | headers)

        def by_file(turn: int) -> None:
            index = turn % len(updates)
            embserve.update_rows(stored, dlrm_small.NAMES[index], **updates[index])

        def rate(requests: Path, connections: int) -> float:
            return server.load(requests, connections, seconds)[0]

        def rate_beside(write: Callable[[int], None], rates: list[float], *load) -> float:
            with updating(write, observer, rates):
                return rate(*load)

        print(describe_cpu())
        print_header(["Lookups", "Writer", "Rows/s applied", "Requests/s", "Alone", "Kept"])
        for batch, connections in (1, 32), (128, 4):
            inputs = (dlrm_small.random_inputs(batch) for _ in range(8192 // batch))
            encoded = (dlrm_small.request(each, binary=False) for each in inputs)
            load = server.write_requests(encoded, scratch / "requests"), connections
            writers = {"POST, binary": by_post, "update_rows": by_file}
            applied: dict[str, list[float]] = {name: [] for name in writers}
            runs = {n: partial(rate_beside, w, applied[n], *load) for n, w in writers.items()}
            found = interleaved({"alone": partial(rate, *load)} | runs, rounds=11)
            for name in writers:
                figures = median(applied[name][1:]), found[name], found["alone"]
                print_row([f"Batch {batch}", name, *figures, f"{found[name] / found['alone']:.0%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="of kill -9; 0 skips them")
    parser.add_argument("--seconds", type=int, default=2, help="of each timing; 0 skips them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.rounds:
            updates = kill_rounds(Path(scratch), arguments.rounds)
            print(
                f"{arguments.rounds} rounds of kill -9: none of {updates:,} acknowledged updates "
                "was lost, and both servers hold the same rows"
            )
        if arguments.seconds:
            beside_lookups(Path(scratch), arguments.seconds)


if __name__ == "__main__":
    main()
