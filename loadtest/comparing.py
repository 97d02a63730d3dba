"""Measures `embserve compare`: `python -m loadtest.comparing`.

The first table is the share of experiments with no real difference in which a 95% interval excludes
zero. It should be 5%, and over 1,000 experiments chance alone moves it by up to 1.4 points. The
second table is the time and the peak memory of the whole command on a large log.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from embserve.experiments.compare.comparison import compare
from embserve.experiments.compare.question import Question
from embserve.experiments.compare.results import METRICS
from loadtest.harness.timing import describe_cpu, print_header, print_row
from loadtest.workloads.experiments import MODEL, Traffic, simulate, write

SHAPES = {
    "200 users, 50/50": Traffic(200),
    "200 users, 50/50, heavy tail": Traffic(200, visits_sigma=1.5),
    "400 users, 90/10": Traffic(400, percent=10),
    "400 users, 90/10, heavy tail": Traffic(400, percent=10, visits_sigma=1.5),
    "2,000 users, 50/50, heavy tail": Traffic(2000, visits_sigma=1.5),
    "2,000 users, 90/10": Traffic(2000, percent=10),
    "2,000 users, 90/10, 1% clicks": Traffic(2000, percent=10, click_rate=0.01),
}
USERS_PER_LOG, USERS_PER_FILE = 200_000, 20_000
SAMPLE_SECONDS = 0.05


def false_alarms(traffic: Traffic, experiments: int, parent: Path | None) -> list[float]:
    """Returns the percentage for each metric. Many experiments share a log, to save time."""
    differences = []
    while left := experiments - len(differences):
        count, done = min(left, USERS_PER_LOG // traffic.users), len(differences)
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            log = write(Path(folder), *simulate(traffic, done, count, done * traffic.users))
            differences += compare(Question(log, MODEL)).differences.values()
    return [
        100 * sum(d.intervals[metric].excludes_zero for d in differences) / experiments
        for metric in METRICS
    ]


def write_large_log(folder: Path, rows: int) -> int:
    """Writes a ramp from 10% to 20%, which is the most work to compare. Returns its rows."""
    written = files = 0
    while written < rows:
        week = files % 2
        traffic = Traffic(USERS_PER_FILE, percent=10 + 10 * week, rows=4, first_day=7 * week)
        predictions, feedback = simulate(traffic, files, first_user=files // 2 * USERS_PER_FILE)
        write(folder, predictions, feedback)
        written, files = written + len(predictions), files + 1
    return written


def measure(log: Path) -> tuple[dict, float, int]:
    """Returns the command's results, its seconds, and its peak resident memory in bytes."""
    flags = "--model", MODEL, "--json", log / "out.json", "--report", log / "out.html"
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [sys.executable, "-m", "embserve", "compare", log, *flags], stdout=subprocess.DEVNULL
    ) as process:
        # The kernel's figure for a child that has ended would include this process's memory.
        while process.poll() is None:
            time.sleep(SAMPLE_SECONDS)
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(kib) << 10 for kib in re.findall(r"VmHWM:\s+(\d+)", status))])
    if process.returncode:
        raise SystemExit("the comparison failed")
    return json.loads((log / "out.json").read_text()), time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", type=int, default=1000, help="0 skips the first table")
    parser.add_argument("--rows", type=int, default=50_000_000, help="0 skips the second table")
    parser.add_argument("--folder", type=Path, help="where to write the logs")
    options = parser.parse_args()

    print(describe_cpu())
    if options.experiments:
        print()
        print_header(["Traffic", *(f"{name}, %" for name in METRICS.values())])
        for name, traffic in SHAPES.items():
            print_row([name, *false_alarms(traffic, options.experiments, options.folder)])
    if options.rows:
        print()
        print_header(["Rows", "Users", "Feedback events", "Seconds", "Peak resident MiB"])
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            rows = write_large_log(Path(folder), options.rows)
            results, seconds, peak = measure(Path(folder))
        users = sum(arm["users"] for arm in next(iter(results["splits"].values()))["arms"].values())
        counts = rows, users, results["feedback"]["events"]
        print_row([*(f"{count:,}" for count in counts), seconds, peak / 2**20])


if __name__ == "__main__":
    main()
