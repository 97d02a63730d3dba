"""Compares `embserve score` on a Parquet file with `Model.infer` on the same rows in memory.

Run it with `python -m loadtest.scoring [ROWS]`. Neither side's time includes loading the model.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import embserve
from embserve.experiments.scoring.run import Scoring
from embserve.experiments.scoring.task import Task
from embserve.machine import usable_cpus
from loadtest.harness import timing
from loadtest.workloads import dlrm_small

BATCH, ROUNDS, GROWTH = 16_384, 5, 8
VOCABULARY, HISTORY = 100_000, 10
# A child's own high-water mark is read, since `ru_maxrss` starts from that of its parent.
_WITH_PEAK = """
from embserve.cli.main import app
app(standalone_mode=False)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@dataclass
class Workload:
    name: str
    model: Path
    table: pa.Table


def lists(values: pa.Array, length: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, length, np.int32), values)


def dlrm(folder: Path, rows: int) -> Workload:
    random, bag = np.random.default_rng(0), dlrm_small.BAG
    dense = pa.array(random.random(rows * dlrm_small.DENSE, np.float32))
    columns = {"dense": lists(dense, dlrm_small.DENSE)}
    for name in dlrm_small.NAMES:
        columns[name] = lists(pa.array(random.integers(dlrm_small.ROWS, size=rows * bag)), bag)
    return Workload("dlrm-small", dlrm_small.store(dlrm_small.build(), folder), pa.table(columns))


class Ranker(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = (torch.nn.Embedding(VOCABULARY, 64) for _ in range(2))
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.top = torch.nn.Sequential(linear(192, 256), relu(), linear(256, 128), relu())
        self.last = linear(128, 1)

    def forward(self, user: torch.Tensor, item: torch.Tensor, history: torch.Tensor) -> Any:
        parts = [self.users(user), self.items(item), self.items(history).mean(1)]
        return {"probability": self.last(self.top(torch.cat(parts, 1))).sigmoid()}


def strings(folder: Path, rows: int) -> Workload:
    users, items = ([f"{kind}-{n:07}" for n in range(VOCABULARY)] for kind in ("user", "item"))
    example = torch.arange(3), torch.arange(3), torch.arange(3 * HISTORY).view(3, -1)
    vocabularies = {"user": users, "item": items, "history": items}
    version = embserve.save(Ranker(), folder / "strings", example, vocabularies=vocabularies)
    random = np.random.default_rng(0)

    def drawn(values: list[str], count: int) -> pa.Array:
        return pa.array(values).take(random.integers(VOCABULARY, size=count))

    history = lists(drawn(items, rows * HISTORY), HISTORY)
    table = pa.table({"user": drawn(users, rows), "item": drawn(items, rows), "history": history})
    return Workload("String vocabularies", version.parent, table)


def as_arrays(batch: pa.RecordBatch) -> dict[str, Any]:
    """Numbers become tensors, and text becomes NumPy arrays, since a tensor can't hold it."""
    arrays = {}
    for name, cells in zip(batch.schema.names, batch.columns, strict=True):
        is_list = pa.types.is_list(cells.type)
        values = np.array(cells.flatten() if is_list else cells)
        values = values.reshape(len(batch), -1) if is_list else values
        arrays[name] = values.astype(str) if values.dtype == object else torch.from_numpy(values)
    return arrays


def rate(rows: int, work: Callable[[], object]) -> Callable[[], float]:
    def measure() -> float:
        started = time.perf_counter()
        work()
        return rows / (time.perf_counter() - started)

    return measure


def peak_mebibytes(workload: Workload, file: Path, copies: int) -> Iterator[float]:
    """Each file is one row group, which is the worst case for a reader."""
    for table in workload.table, pa.concat_tables([workload.table] * copies):
        pq.write_table(table, file, row_group_size=len(table))
        flags = ["score", workload.model, file, "--out", file.with_name("peak.parquet")]
        printed = subprocess.check_output([sys.executable, "-c", _WITH_PEAK, *flags], text=True)
        yield int(printed.split()[-1]) / 1024


def compare(workload: Workload, folder: Path) -> list[object]:
    file, out, rows = folder / "rows.parquet", folder / "scores.parquet", len(workload.table)
    pq.write_table(workload.table, file)
    model, scoring = embserve.load(workload.model), Scoring(Task(workload.model, file, out))
    batches = workload.table.to_batches(BATCH)
    arrays = [as_arrays(batch) for batch in batches]

    def infer(inputs: list[Any]) -> torch.Tensor:
        return torch.cat([model.infer(own)["probability"] for own in inputs]).flatten()

    scoring.run()
    expected, scored = infer(arrays), torch.tensor(pq.read_table(out)["probability"].to_numpy())
    timing.require_equal("score", scored, expected, 1e-6)
    timing.require_equal("infer on Arrow", infer(batches), expected, 1e-6)
    work = {"arrays": lambda: infer(arrays), "arrow": lambda: infer(batches), "score": scoring.run}
    rates = timing.interleaved({name: rate(rows, own) for name, own in work.items()}, ROUNDS)
    shares = [f"{rates['score'] / rates[name]:.0%}" for name in ("arrays", "arrow")]
    return [workload.name, *rates.values(), *shares, *peak_mebibytes(workload, file, GROWTH)]


def main(rows: int) -> None:
    print(f"{timing.describe_cpu()}, {usable_cpus()} cores. `infer` takes {BATCH:,} rows a call.\n")
    rates = [f"{way}, rows/s" for way in ("`infer` on arrays", "`infer` on Arrow", "`score`")]
    peaks = [f"Peak MiB, {count:,} rows" for count in (rows, GROWTH * rows)]
    timing.print_header(["Model", *rates, "Against arrays", "Against Arrow", *peaks])
    for make in dlrm, strings:
        with tempfile.TemporaryDirectory() as folder:
            timing.print_row(compare(make(Path(folder), rows), Path(folder)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 250_000)
