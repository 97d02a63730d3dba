"""Compares the whole server with Triton, mosec and FastAPI: `python -m loadtest.server`."""

import argparse
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import fields
from functools import cache, partial
from pathlib import Path

import torch

from loadtest import charts
from loadtest.harness import wrk
from loadtest.harness.contest import SLA_MS, Case, Contest, Effort, Figures
from loadtest.harness.timing import describe_cpu
from loadtest.peers import environments, export
from loadtest.peers.engines import Spec
from loadtest.peers.launch import LAUNCHERS, Contender, route
from loadtest.workloads import deployments
from loadtest.workloads.deployments import Deployment, Sample

CASES = {
    "small": (
        Case("Batch 1, 32 connections, requests/s", 1, 32),
        Case("Batch 1, one connection, median µs", 1, 1, "latency"),
        Case("Batch 128, 4 connections, requests/s", 128, 4),
    ),
    "ranking": (Case("Ranking, 4 connections, requests/s", 500, 4),),
    "v2": (Case(f"DLRM-v2, batch 16, requests/s at a p99 of {SLA_MS} ms", 16, 4, "sla"),),
}
OURS = {"embserve, JSON": False, "embserve, binary": True}
INT8 = "embserve, int8"
PEERS = "Triton", "mosec", "FastAPI"
REPEATED = ", rows repeated"
VERSIONS = (
    ("triton", "nvidia_pytriton"),
    ("mosec", "mosec"),
    ("mosec", "onnxruntime"),
    ("fastapi", "fastapi"),
    ("fastapi", "fbgemm_gpu_cpu"),
)
BEGIN, END = "<!-- loadtest.server -->", "<!-- /loadtest.server -->"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=CASES, default=list(CASES), help="what to measure")
    add("--peers", nargs="*", choices=LAUNCHERS, default=list(LAUNCHERS), help="against whom")
    add("--rounds", type=int, default=3, help="each figure is the median of these")
    add("--seconds", type=int, default=2, help="for each server in a round")
    add("--trial-seconds", type=int, default=1, help="for each setting, to find the best")
    add("--sla-rounds", type=int, default=1, help="searches for the rate that holds the p99")
    add("--sla-seconds", type=float, default=3, help="for each step of a search")
    add("--rows", type=int, help="in each table, for a quick trial")
    add("--environments", type=Path, default=environments.USUAL_HOME, help="the peers' folder")
    add(
        "--page",
        type=Path,
        default=Path("build/benchmarks/server.md"),
        help=f"the results replace what this has between {BEGIN} and {END}",
    )
    return parser.parse_args()


def embserve(stack: ExitStack, deployment: Deployment) -> Iterator[Contender]:
    def start(*flags: str) -> wrk.Server:
        command = ["-m", "embserve", "serve", deployment.stored, *flags, "--port"]
        return stack.enter_context(wrk.running(command, route(deployment.stored.name)))

    exact, rounded = start(), start("--dense-dtype", "int8")
    for column, binary in (OURS | {INT8: False}).items():
        server = rounded if column == INT8 else exact
        encode = partial(Sample.for_embserve, binary=binary)
        yield Contender(column, "default flags", server, encode, server is exact)
        if deployment.shared_features:
            repeated = partial(lambda encode, sample: encode(sample.repeated()), encode)
            yield Contender(column + REPEATED, "default flags", server, repeated, server is exact)


def rows_of(case: Case, figures: Figures) -> Iterator[list[str]]:
    by_column = {contender.column: figure for contender, figure in figures.items()}
    peers = [by_column[peer] for peer in PEERS if peer in by_column]

    def lead(ours: float) -> str:
        if not (ours and any(peers)):
            return ""
        return f"{min(peers) / ours if case.measures == 'latency' else ours / max(peers):.2f}x"

    for suffix in "", REPEATED:
        columns = [column + suffix for column in (*OURS, INT8)] + list(PEERS)
        if columns[0] in by_column:
            cells = [_number(by_column[own]) if own in by_column else "" for own in columns]
            leads = lead(by_column[columns[0]]), lead(by_column[INT8 + suffix])
            yield [case.title.replace(",", suffix + ",", 1), *cells, *leads]


def settings_of(case: Case, figures: Figures) -> list[str]:
    settings = {contender.column: contender.setting for contender in figures}
    return [case.title.rpartition(",")[0], *(settings.get(peer, "") for peer in PEERS[:2])]


def compare(options: argparse.Namespace, scratch: Path) -> str:
    pythons = {peer: environments.prepare(options.environments, peer) for peer in options.peers}
    effort = Effort(*(getattr(options, field.name) for field in fields(Effort)))
    small = cache(partial(deployments.small, scratch, options.rows))
    builders = {
        "small": small,
        "ranking": lambda: deployments.ranking(small()),
        "v2": partial(deployments.v2, scratch, options.rows),
    }
    results, settings, memory = [], [], []
    for name in options.models:
        deployment = builders[name]()
        with ExitStack() as stack:
            contenders = list(embserve(stack, deployment))
            spec = Spec.read(export.write(deployment, scratch)) if pythons else None
            for peer, python in pythons.items():
                contenders += LAUNCHERS[peer](stack, python, spec)
            contest = cache(partial(Contest, deployment, effort=effort, scratch=scratch))
            for case in CASES[name]:
                print(case.title, file=sys.stderr)
                figures = contest(case.batch).run(case, contenders)
                results += rows_of(case, figures)
                settings.append(settings_of(case, figures))
                print(_line(results[-1]), file=sys.stderr)
            tables = sum(table.nbytes for table in deployment.tables)
            beyond = contenders[0].server.peak_memory() - tables
            memory.append(f"{deployment.name}, {tables >> 20} MiB of tables + {beyond >> 20} MiB")
    versions = [
        f"{package} {environments.version(pythons[peer], package)}"
        for peer, package in VERSIONS
        if peer in pythons
    ]
    return "\n\n".join(
        [
            "![The servers compared](charts/server.svg)",
            _table(["", *OURS, INT8, *PEERS, "JSON's lead", "int8's lead"], results),
            _table(["Best setting", *PEERS[:2]], settings),
            f"embserve's peak resident memory, loading included: {'; '.join(memory)}.",
            f"{', '.join([describe_cpu(), *versions])}. `{_command(options)}`",
        ]
    )


def _command(options: argparse.Namespace) -> str:
    names = [field.name for field in fields(Effort)] + ["rows"] * bool(options.rows)
    flags = (f"--{name.replace('_', '-')} {getattr(options, name)}" for name in names)
    return " ".join(["python -m loadtest.server", *flags])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(map(_line, [header, ["---"] * len(header), *rows]))


def main(options: argparse.Namespace) -> None:
    page, place = options.page, re.compile(f"{BEGIN}.*{END}", re.DOTALL)
    if not page.exists():
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(f"{BEGIN}\n{END}\n")
    if not place.search(page.read_text()):
        sys.exit(f"{page} needs the lines {BEGIN} and {END}, to put the results between")
    torch.set_num_threads(1)
    wrk.become_client()  # This process sends the open loop's load, so it needs wrk's core.
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        results = compare(options, Path(scratch))
    print(results)
    page.write_text(place.sub(lambda _: f"{BEGIN}\n{results}\n{END}", page.read_text()))
    charts.draw_all(page)


if __name__ == "__main__":
    main(arguments())
