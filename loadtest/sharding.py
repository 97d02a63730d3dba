"""Serves from shards on a Ray cluster on loopback, whose nodes all share this machine's cores.

python -m loadtest.sharding speed     dlrm-small on two shards, against a single process
python -m loadtest.sharding memory    a 6 GiB model on three shards
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from embserve.cluster.plan import bytes_of, plan_shards
from embserve.model.manifest import Feature, Input, Manifest, Output, TableInfo
from embserve.storage.table_file import write_tables
from embserve.storage.version_folder import write_version
from loadtest.harness.ray_nodes import Nodes, ray_nodes
from loadtest.harness.timing import describe_cpu, interleaved, print_header, print_row
from loadtest.harness.wrk import Server
from loadtest.workloads import dlrm_small

_MIB = 1 << 20
_DISTINCT_ROWS = 8192
# The relative sizes of the large model's tables. The first is too large for one shard.
_PARTS = [8, 3, 2, 2, 1]
_WIDTH = 128
_CHUNK_ROWS = 1 << 16


@contextmanager
def _serving(model: Path, nodes: Nodes | None = None, shards: int = 0) -> Iterator[Server]:
    """Runs a server that may use every core, as the shards may."""
    flags = ["--ray", nodes.address, f"--shards={shards}", "--shard-min-bytes=0"] if nodes else []
    with subprocess.Popen(
        [sys.executable, "-m", "embserve", "serve", model, "--port=0", "--log-level=error", *flags],
        env=os.environ | (nodes.variables if nodes else {}),
        stdout=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout
            port = re.search(rb":(\d+)$", process.stdout.readline()) or sys.exit("no server")
            yield Server(int(port[1]), f"/v2/models/{model.name}/infer", process)
        finally:
            process.terminate()


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def _require_close(found: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.allclose(found.flatten(), expected.flatten(), rtol=1e-5, atol=1e-5):
        sys.exit("the shards give other answers")


def speed(scratch: Path, options: argparse.Namespace) -> None:
    model = dlrm_small.store(dlrm_small.build(), scratch)
    requests = {
        batch: [
            dlrm_small.request(dlrm_small.random_inputs(batch), binary=True)
            for _ in range(_DISTINCT_ROWS // batch)
        ]
        for batch in (1, 128)
    }
    with ray_nodes(2) as nodes, _serving(model) as single, _serving(model, nodes, 2) as sharded:
        answers = (server.ask(requests[128][0])["outputs"][0] for server in (sharded, single))
        _require_close(*(torch.tensor(answer["data"]) for answer in answers))
        servers = {"single": single, "sharded": sharded}
        files = {b: single.write_requests(own, scratch / str(b)) for b, own in requests.items()}

        def measure(server: Server, batch: int, connections: int, figure: int) -> float:
            return server.load(files[batch], connections, options.seconds)[figure]

        def compare(*case: int) -> tuple[float, ...]:
            contenders = {name: partial(measure, own, *case) for name, own in servers.items()}
            return tuple(interleaved(contenders, options.rounds).values())

        print_header(["", "One process", "Two shards", "", "Target"])
        alone, spread = compare(1, 1, 1)
        added = f"{spread - alone:+,.0f} µs"
        print_row(["Batch 1, one connection, median µs", alone, spread, added, "+1,000 µs"])
        alone, spread = compare(128, 4, 0)
        kept = f"{spread / alone:.0%}"
        print_row(["Batch 128, 4 connections, requests/s", alone, spread, kept, "50%"])

        shards = [actor["pid"] for actor in nodes.actors()]
        print("\nCPU µs for a request of batch 128:")
        for name, server, pids in (
            ("one process", single, [single.process.pid]),
            ("the front end", sharded, [sharded.process.pid]),
            ("both shards", sharded, shards),
        ):
            before = sum(map(_cpu_seconds, pids))
            answered = measure(server, 128, 4, 0) * options.seconds
            print(f"  {name}: {(sum(map(_cpu_seconds, pids)) - before) / answered * 1e6:,.0f}")


def _rows_of(table: int, ids: torch.Tensor) -> torch.Tensor:
    """Computes rows from their ids, so that answers can be checked without holding a table."""
    return ((ids[..., None] * 31 + torch.arange(_WIDTH) * 7 + table) % 1009).float() / 1009


def _store_large_model(model: Path, size: int) -> Manifest:
    unit = size // sum(_PARTS) // (4 * _WIDTH)
    tables = [TableInfo(f"t{i}", part * unit, _WIDTH, "fp32") for i, part in enumerate(_PARTS)]
    manifest = Manifest(
        inputs=tuple(Input(t.name, "bag") for t in tables),
        features=tuple(Feature(t.name, t.name, "sum", t.name, bag=t.name) for t in tables),
        tables=tuple(tables),
        outputs=tuple(Output(t.name, shape=(_WIDTH,)) for t in tables),
    )

    def chunks(table: TableInfo) -> Iterator[torch.Tensor]:
        for ids in torch.arange(table.rows).split(_CHUNK_ROWS):
            yield _rows_of(tables.index(table), ids)

    (model / "1").mkdir(parents=True)
    write_tables(model / "1", tables, chunks)
    write_version(model / "1", manifest, None)
    return manifest


def memory(scratch: Path, options: argparse.Namespace) -> None:
    model = scratch / "large"
    manifest = _store_large_model(model, int(options.gib * 2**30))
    names = [table.name for table in manifest.tables]
    with ray_nodes(3) as nodes, _serving(model, nodes, 3) as server:
        for _ in range(options.rounds * 4):
            ids = {table.name: torch.randint(table.rows, (128, 8)) for table in manifest.tables}
            reply = server.ask(dlrm_small.request(ids, binary=True, outputs=names))
            for index, output in enumerate(reply.get("outputs") or sys.exit(json.dumps(reply))):
                expected = _rows_of(index, ids[output["name"]]).sum(1)
                _require_close(torch.tensor(output["data"]), expected)

        # Ray doesn't say which process is which shard, so match them by sorting both by size.
        shares = sorted(map(bytes_of, plan_shards(manifest, 3, 0)))
        peaks = sorted(_peak_bytes(actor["pid"]) for actor in nodes.actors())
        print_header(["Process", "Its rows, MiB", "Peak resident, MiB", "Over (at most 600)"])
        processes = [("Front end", 0, server.peak_memory())]
        processes += [("Shard", *sizes) for sizes in zip(shares, peaks, strict=True)]
        for name, share, peak in processes:
            print_row([name, share / _MIB, peak / _MIB, (peak - share) / _MIB])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=["speed", "memory"], help="or else both")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="of each measurement")
    parser.add_argument("--gib", type=float, default=6, help="the large model's size")
    options = parser.parse_args()
    print(f"{describe_cpu()}, {len(os.sched_getaffinity(0))} cores\n")
    for benchmark in speed, memory:
        if options.benchmark in (None, benchmark.__name__):
            with tempfile.TemporaryDirectory() as scratch:
                benchmark(Path(scratch), options)
            print()


if __name__ == "__main__":
    main()
