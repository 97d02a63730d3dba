"""Measures a vocabulary's load time, memory and lookup speed.

Run it with `python -m loadtest.vocabulary [ENTRIES]`.
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from embserve import _native
from embserve.model.preprocessing import Vocabulary
from embserve.model.tensors import Strings, describe
from embserve.storage.vocabulary_file import read_vocabulary, write_vocabulary
from loadtest.harness.timing import describe_cpu

BATCH, ROUNDS = 500, 4000


def entry(row: int) -> str:
    return f"user-{row * 0x9E3779B97F4A7C15 % 2**64:x}"


def write(path: Path, count: int) -> None:
    write_vocabulary(path, {entry(row): row for row in range(count)})


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def nanoseconds_per_value(mapping: _native.IdMapping, count: int) -> float:
    """Times fresh batches in which a tenth of the values are unknown, including Python's call."""
    times, ids = [], np.empty(BATCH, np.int64)
    for rows in np.random.default_rng(0).integers(count * 10 // 9, size=(ROUNDS, BATCH)):
        values = Strings((BATCH,), (entry(row).encode() for row in rows.tolist()))
        (described,) = describe({"values": values})
        address, started = ids.ctypes.data, time.perf_counter_ns()
        _native.map_ids(mapping, described, address)
        times.append((time.perf_counter_ns() - started) / BATCH)
        if not np.array_equal(ids, np.where(rows < count, rows, -1)):
            raise SystemExit("the vocabulary gave wrong rows")
    return sum(times) / ROUNDS


def main(count: int) -> None:
    about = Vocabulary(file="v.safetensors", entries=count, whole_numbers=False, examples=("a",))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / about.file
        # Write in another process, so that the writer's memory isn't counted as the vocabulary's.
        writer = multiprocessing.Process(target=write, args=(path, count))
        writer.start()
        writer.join()
        text_bytes = path.stat().st_size - 12 * count
        before, seconds = resident_bytes(), []
        for _ in range(3):
            mapping, started = None, time.perf_counter()
            mapping = read_vocabulary(path, about)
            seconds.append(time.perf_counter() - started)
        overhead = (resident_bytes() - before - text_bytes) / count
    print(describe_cpu())
    print(
        f"{count:,} strings of {text_bytes / count:.0f} bytes load in {median(seconds):.2f} s, "
        f"take {overhead:.1f} bytes each beyond their text, and resolve in "
        f"{nanoseconds_per_value(mapping, count):.0f} ns each, in batches of {BATCH}."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000_000)
