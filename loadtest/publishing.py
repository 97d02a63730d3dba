"""Measures a trainer's pushes and their compaction, and checks that pushes survive `kill -9`.

Run it with `python -m loadtest.publishing`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch import nn

import embserve
from embserve.model.manifest import Feature, Input, Manifest, Output, TableInfo
from embserve.storage.table_file import write_tables
from embserve.storage.version_folder import read_manifest, write_version
from embserve.updates.file_format import Update
from embserve.updates.log import UpdateLog
from embserve.updates.rows import Rows
from loadtest.harness import live, wrk
from loadtest.harness.pacing import paced
from loadtest.harness.timing import describe_cpu, interleaved, print_header, print_row
from loadtest.killed_pushes import kill_rounds
from loadtest.workloads import dlrm_small

PUSHES = 30
# With 26 features and four ids in a bag, a batch of this size touches just over 10,000 rows.
BATCH = 97
MEASURED_COMMAND = """
from embserve.cli.main import app
app(standalone_mode=False)
print(open("/proc/self/status").read())
"""


class Trainable(nn.Module):
    """`dlrm-small`, with a matrix of ids for each feature."""

    def __init__(self, rows: int, sparse: bool) -> None:
        super().__init__()
        self.rows, self.dlrm = rows, dlrm_small.build(rows).train().requires_grad_(True)
        for table in self.dlrm.embedding_bags.values():
            table.sparse = sparse

    def forward(self, dense: torch.Tensor, **ids: torch.Tensor) -> dict[str, torch.Tensor]:
        pooled = [table(ids[name]) for name, table in self.dlrm.embedding_bags.items()]
        return {"probability": self.dlrm.interact(dense, torch.stack(pooled, 1)).sigmoid()}

    def batch(self, size: int) -> dict[str, torch.Tensor]:
        ids = {name: torch.randint(self.rows, (size, dlrm_small.BAG)) for name in dlrm_small.NAMES}
        return {"dense": torch.rand(size, dlrm_small.DENSE), **ids}


class Trainer:
    def __init__(self, folder: Path, rows: int = dlrm_small.ROWS, sparse: bool = True) -> None:
        self.model = Trainable(rows, sparse)
        embserve.save(self.model, folder, self.model.batch(4))
        self.publisher = embserve.Publisher(self.model, folder)
        self._optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)

    def step(self, size: int = BATCH) -> None:
        scores = self.model(**self.model.batch(size))["probability"]
        self._optimizer.zero_grad()
        (scores - torch.rand(())).square().mean().backward()
        self._optimizer.step()

    def timed_push(self) -> float:
        began = time.perf_counter()
        self.publisher.push()
        return (time.perf_counter() - began) * 1e3


@contextmanager
def served(folder: Path) -> Iterator[wrk.Server]:
    with wrk.running(["-m", "embserve", "serve", folder, "--port"], dlrm_small.INFER) as server:
        yield server


def until_served(trainer: Trainer, client: live.Client) -> tuple[float, float]:
    """Returns the milliseconds until `push` returns, and until a reply has the new scores."""
    probe = trainer.model.batch(1)
    headers, body = dlrm_small.request(probe, binary=False)

    def score() -> float:
        return json.loads(client.expect(dlrm_small.INFER, body, headers))["outputs"][0]["data"][0]

    old = score()
    trainer.step()
    expected = trainer.model(**probe)["probability"].item()
    time.sleep(np.random.uniform(0, 0.1))  # The push must not keep in step with the server's polls.
    began, stored = time.perf_counter(), trainer.timed_push()
    while (found := score()) == old:
        time.sleep(0.001)
    if abs(found - expected) > 1e-5:
        raise SystemExit(f"the server gives {found}, and the trainer {expected}")
    return stored, (time.perf_counter() - began) * 1e3


def delay(scratch: Path) -> None:
    print_header(["Gradients", "Stored, ms", "Served, median ms", "Served, slowest ms"])
    for sparse in True, False:
        folder = scratch / f"delay-{sparse}" / "dlrm-small"
        trainer = Trainer(folder, sparse=sparse)
        with served(folder) as server:
            client = live.Client(server.port)
            stored, seen = zip(*(until_served(trainer, client) for _ in range(PUSHES)), strict=True)
        print_row(["Sparse" if sparse else "Dense", median(stored), median(seen), max(seen)])


def throughput(scratch: Path, seconds: int) -> None:
    trainer = Trainer(folder := scratch / "throughput" / "dlrm-small")
    print_header(["Requests", "Requests/s with pushes", "Alone", "Kept"])
    with served(folder) as server:
        client = live.Client(server.port)

        def alone(requests: Path, connections: int) -> float:
            return server.load(requests, connections, seconds)[0]

        def beside_pushes(requests: Path, connections: int) -> float:
            before = client.metric("last_update{")
            with paced(lambda _: (trainer.step(), trainer.publisher.push()), period=1, delay=0.3):
                rate = alone(requests, connections)
            if client.metric("last_update{") - before < seconds:
                raise SystemExit("the server hasn't applied a push in each second")
            return rate

        for batch, connections in (1, 32), (128, 4):
            inputs = (trainer.model.batch(batch) for _ in range(8192 // batch))
            encoded = (dlrm_small.request(each, binary=False) for each in inputs)
            load = server.write_requests(encoded, scratch / "requests"), connections
            runs = {"pushes": partial(beside_pushes, *load), "alone": partial(alone, *load)}
            with_pushes, without = interleaved(runs, rounds=9).values()
            print_row([f"Batch {batch}", with_pushes, without, f"{with_pushes / without:.0%}"])


def scaling(scratch: Path) -> None:
    sizes = 10, BATCH, 10 * BATCH
    print_header(["Tables", *(f"{round(size * 104, -3):,} rows, ms" for size in sizes)])
    for rows in 10**4, 10**5, 10**6:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            trainer = Trainer(Path(folder, "m"), rows)

            def timed(size: int, trainer: Trainer = trainer) -> float:
                trainer.step(size)
                return trainer.timed_push()

            found = interleaved({str(size): partial(timed, size) for size in sizes}, rounds=11)
            total = sum(table.bytes for table in read_manifest(Path(folder, "m/1")).tables)
            print_row([f"{total / 2**20:,.0f} MiB", *found.values()])
            del trainer, timed


def compaction(scratch: Path, gibibytes: float) -> None:
    """Every row of a table of this size is updated once, in a random order."""
    table = TableInfo("t", int(gibibytes * 2**30) // 256, 64, "fp32")
    manifest = Manifest(
        inputs=(Input("f", "bag"),),
        features=(Feature("f", "t", "sum", "f", bag="f"),),
        tables=(table,),
        outputs=(Output("f", shape=(table.dim,)),),
    )
    (version := scratch / "compaction" / "1").mkdir(parents=True)
    write_tables(version, [table], lambda _: ())
    write_version(version, manifest, None)
    log = UpdateLog(version, read_manifest(version).id)
    for ids in np.array_split(np.random.permutation(table.rows), table.rows // 10_000):
        log.append(Update([Rows(table, ids, ids.astype(np.float32)[:, None].repeat(table.dim, 1))]))
    files, began = len(log.numbers()), time.perf_counter()
    status = subprocess.check_output(
        [sys.executable, "-c", MEASURED_COMMAND, "compact", version], text=True
    )
    seconds, peak = time.perf_counter() - began, int(status.partition("VmHWM:")[2].split()[0])
    ids = torch.randint(table.rows, (1000,))
    found = embserve.load(version, table_memory="mmap").infer({"f": ids})["f"]
    if len(log.numbers()) != 1 or not torch.equal(found[:, -1], ids.float()):
        raise SystemExit("compaction has lost rows")
    print_header(["Updates", "Size", "Seconds", "Peak memory of the process, MiB"])
    print_row([f"{files:,}", f"{gibibytes:g} GiB", seconds, peak / 1024])


def main() -> None:
    parts = "delay", "throughput", "scaling", "compaction", "kills"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--seconds", type=int, default=4, help="of each throughput timing")
    parser.add_argument("--gibibytes", type=float, default=4, help="of updates to compact")
    parser.add_argument("--rounds", type=int, default=60, help="of kill -9")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(describe_cpu())
    for part in arguments.only:
        print()
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            if part == "kills":
                pushes, replies = kill_rounds(scratch, arguments.rounds)
                print(
                    f"{arguments.rounds} rounds of kill -9: none of {pushes:,} acknowledged pushes "
                    f"was lost, and none of {replies:,} replies mixed two"
                )
            else:
                {
                    "delay": delay,
                    "throughput": partial(throughput, seconds=arguments.seconds),
                    "scaling": scaling,
                    "compaction": partial(compaction, gibibytes=arguments.gibibytes),
                }[part](scratch)


if __name__ == "__main__":
    main()
