"""Times int8 imports of ever larger safetensors checkpoints: `python -m loadtest.importing`.

Each figure covers the whole command, until the version is durably stored. The checkpoint is dropped
from the page cache first. If the time is linear in the size, the rate of the added bytes is the
same from one size to the next.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from embserve.model.manifest import TableInfo
from embserve.storage.table_file import write_tables
from loadtest.harness.timing import describe_cpu, print_header, print_row

TABLES, DIM, CHUNK_ROWS = 4, 128, 32_768
SAMPLE_SECONDS = 0.005


def make_checkpoint(folder: Path, size: int) -> tuple[Path, Path]:
    rows = size // (TABLES * DIM * 4)
    checkpoint, spec = folder / "model.safetensors", folder / "spec.toml"
    tables = [TableInfo(f"t{index}", rows, DIM, "fp32", checkpoint.name) for index in range(TABLES)]
    values = torch.randn(CHUNK_ROWS, DIM)

    def chunks(_: TableInfo) -> Iterator[torch.Tensor]:
        for start in range(0, rows, CHUNK_ROWS):
            yield values[: rows - start].add_(1e-3)

    write_tables(folder, tables, chunks)
    with checkpoint.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    sections = (f'[[features]]\nname="{t.name}"\ntable="{t.name}"\npooling="sum"\n' for t in tables)
    spec.write_text('architecture="tables"\n' + "".join(sections))
    return checkpoint, spec


def measure(checkpoint: Path, spec: Path, out: Path) -> tuple[float, int]:
    """Returns the seconds that the import takes, and its peak anonymous memory in bytes."""
    flags = "--spec", spec, "--out", out, "--dtype", "int8"
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "embserve", "import", checkpoint, *flags], stdout=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(
                peak, 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))
            )
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        raise SystemExit("the import failed")
    return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, nargs="+", default=[2, 4, 8])
    parser.add_argument(
        "--folder", type=Path, help="on a disk with 1.3 times the largest size free"
    )
    options = parser.parse_args()

    print(describe_cpu(), end="\n\n")
    print_header(["GiB", "Seconds", "MB/s", "MB/s of the added bytes", "Peak anonymous MiB"])
    before = None
    for gib in sorted(set(options.gib)):
        size = int(gib * 2**30)
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            seconds, peak = measure(*make_checkpoint(Path(folder), size), Path(folder) / "model")
        added = (size - before[0]) / (seconds - before[1]) / 1e6 if before else ""
        print_row([f"{gib:g}", seconds, size / seconds / 1e6, added, peak / 2**20])
        before = size, seconds


if __name__ == "__main__":
    main()
