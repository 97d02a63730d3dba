"""Compares `embserve loadtest`'s closed loop with wrk: `python -m loadtest.against_wrk`.

Each case must be within 15% of wrk's throughput. A slower case passes only if the tester reported
that it was the bottleneck.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from loadtest.harness import wrk
from loadtest.harness.contest import DISTINCT_ROWS
from loadtest.harness.timing import describe_cpu, print_header, print_row
from loadtest.workloads import deployments, dlrm_small

CASES = (1, 1), (1, 32), (128, 4)  # Each is a batch size and a number of connections.
TOLERANCE = 0.15


def tester(server: wrk.Server, requests: Path, connections: int, seconds: int) -> Any:
    command = [sys.executable, "-m", "embserve", "loadtest", f"127.0.0.1:{server.port}"]
    command += ["--model=dlrm-small", f"--requests={requests}", f"--concurrency={connections}"]
    command += [f"--duration={seconds}", "--warmup=0.2", "--max-error-rate=0", "--json=-"]
    done = subprocess.run(command, preexec_fn=wrk.become_client, capture_output=True, text=True)
    return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout)


def main(options: argparse.Namespace, scratch: Path) -> None:
    deployment, agrees = deployments.small(scratch, options.rows), True
    command = ["-m", "embserve", "serve", deployment.stored, "--port"]
    print(describe_cpu())
    print_header(["Batch", "Connections", "Tester, requests/s", "wrk", "Of wrk", "Busy", "Limit"])
    with wrk.running(command, dlrm_small.INFER) as server:
        for batch, connections in CASES:
            samples = deployment.samples(batch, DISTINCT_ROWS // batch)
            requests = [sample.for_embserve(binary=False) for sample in samples]
            raw, lines = server.write_requests(requests, scratch / "raw"), scratch / "lines"
            lines.write_bytes(b"\n".join(body for _, body in requests))
            runs, rates = [], []
            for _ in range(options.rounds):
                runs.append(tester(server, lines, connections, options.seconds))
                rates.append(server.load(raw, connections, options.seconds)[0])
            ours, theirs = median(run["throughput"] for run in runs), median(rates)
            busy = median(run["generator"]["busy"] for run in runs)
            limited = 2 * sum(run["generator"]["limited"] for run in runs) > len(runs)
            agrees &= abs(ours / theirs - 1) <= TOLERANCE or (limited and ours < theirs)
            shares = (
                f"{ours / theirs:.0%}",
                f"{busy:.0%}",
                "the tester" if limited else "the server",
            )
            print_row([batch, connections, ours, theirs, *shares])
    if not agrees:
        sys.exit(f"the tester is more than {TOLERANCE:.0%} from wrk, and didn't say so")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rows", type=int, help="in each table, for a quick trial")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
