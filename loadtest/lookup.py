"""Compares the CPU lookup with its peers on one thread: `python -m loadtest.lookup`.

The "floor" is the time that it takes only to read the rows from memory.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import torch
from torch.nn.functional import embedding_bag

from embserve.tables.rows import FLOAT_TYPES, RowType, Table
from loadtest.harness.build import build_native
from loadtest.harness.timing import (
    describe_cpu,
    interleaved,
    print_header,
    print_row,
    require_equal,
)
from loadtest.workloads import lookups
from loadtest.workloads.lookups import Shape

ROUNDS = 9
IDS_PER_ROUND = 1_000_000
FLOOR_DISTANCES = (16, 32, 64)

Prepare = Callable[[torch.Tensor], Callable[[], object]]  # Takes ids, and returns the call to time.


def microseconds(shape: Shape, prepare: Prepare) -> float:
    count = min(IDS_PER_ROUND // (shape.batch * sum(shape.lengths)), 1000)
    calls = [prepare(ids) for ids in shape.fresh_ids(count, "cpu")]
    started = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - started) * 1e6 / count


def floor(library: ctypes.CDLL, tables: list[Table], shape: Shape, ahead: int) -> Prepare:
    counts = torch.tensor(shape.lengths) * shape.batch
    starts = torch.tensor([table.data.data_ptr() for table in tables]).repeat_interleave(counts)
    row_bytes = tables[0].data.shape[1]

    def prepare(ids: torch.Tensor) -> Callable[[], object]:
        rows = (starts + ids.long() * row_bytes).numpy().ctypes.data_as(ctypes.c_void_p)
        sizes = map(ctypes.c_int64, (len(ids), row_bytes, ahead))
        return partial(library.touch_rows, rows, *sizes)

    return prepare


def compare(shape: Shape, dtype: RowType, library: ctypes.CDLL) -> dict[str, float]:
    tables, offsets = lookups.random_tables(shape, dtype, "cpu"), shape.offsets("cpu")
    ours, fbgemm = lookups.as_embserve(tables), lookups.as_fbgemm(tables)
    contenders: dict[str, Prepare] = {
        "embserve": lambda ids: partial(ours, ids, offsets),
        "FBGEMM": lambda ids: partial(fbgemm, ids, offsets),
    }
    (sample,) = shape.fresh_ids(1, "cpu")
    expected = ours(sample, offsets)
    require_equal("FBGEMM", fbgemm(sample, offsets), expected, 1e-5)
    if dtype in FLOAT_TYPES:
        whole, first_rows = lookups.concatenated(tables), shape.first_rows("cpu")
        contenders["torch"] = lambda ids: partial(
            embedding_bag, ids + first_rows, whole, offsets[:-1], mode="sum"
        )
        require_equal("torch", lookups.by_row(contenders["torch"](sample)(), shape), expected, 2e-3)
    contenders |= {f"floor {n}": floor(library, tables, shape, n) for n in FLOOR_DISTANCES}

    times = interleaved(
        {name: partial(microseconds, shape, own) for name, own in contenders.items()}, ROUNDS
    )
    return times | {"floor": min(times[f"floor {n}"] for n in FLOOR_DISTANCES)}


def main(only: list[str]) -> None:
    torch.set_num_threads(1)
    library = ctypes.CDLL(str(build_native("memory_floor") / "libmemory_floor.so"))
    print(describe_cpu())
    print_header(
        [
            "Shape",
            "Rows",
            "embserve, µs",
            "FBGEMM",
            "`embedding_bag`",
            "Floor",
            "Lead over FBGEMM",
            "Over the floor",
        ]
    )
    larger = []
    for shape in (shape for shape in lookups.SHAPES if not only or shape.name in only):
        for dtype in lookups.DTYPES:
            times = compare(shape, dtype, library)
            ratios = times["FBGEMM"] / times["embserve"], times["embserve"] / times["floor"]
            cells = (times.get(name, "") for name in ("embserve", "FBGEMM", "torch", "floor"))
            print_row([shape.name, dtype, *cells, *(f"{ratio:.2f}x" for ratio in ratios)])
            larger += [ratios] * (shape.batch > 1)
    if larger:
        lead, over = map(geometric_mean, zip(*larger, strict=True))
        print(f"Larger cases, geometric mean: {lead:.2f}x FBGEMM, {over:.2f}x the floor")


if __name__ == "__main__":
    with torch.inference_mode():
        main(sys.argv[1:])
