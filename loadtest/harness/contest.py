"""Runs one case of the server comparison: checks answers, tunes each server, and measures."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Literal

import torch

from embserve.loadgen.bodies import Body
from embserve.loadgen.measure import measure
from embserve.loadgen.results import Load
from embserve.loadgen.scenario import Scenario
from embserve.loadgen.search import RateSearch
from loadtest.harness import wrk
from loadtest.peers.launch import Contender
from loadtest.workloads.deployments import Deployment, Sample

SLA_MS = 60
# The embeddings of this many request rows take 200 MB or more, which no CPU cache holds.
DISTINCT_ROWS = 8192
_TOLERANCE = 2e-6
# In int8, the largest error may be this share of the range of the scores.
_ROUNDED_TOLERANCE = 0.06
Figures = dict[Contender, float]


@dataclass(frozen=True)
class Case:
    title: str
    batch: int
    connections: int
    measures: Literal["rate", "latency", "sla"] = "rate"

    def best(self, figures: Figures, count: int = 1) -> Figures:
        """Returns the figures of each server's `count` best settings."""
        columns = defaultdict(list)
        for contender in sorted(figures, key=figures.get, reverse=self.measures != "latency"):
            columns[contender.column].append(contender)
        return {c: figures[c] for ranked in columns.values() for c in ranked[:count]}


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: int
    trial_seconds: int
    sla_rounds: int
    sla_seconds: float


class Contest:
    def __init__(self, deployment: Deployment, batch: int, effort: Effort, scratch: Path) -> None:
        self._deployment, self._effort = deployment, effort
        self._samples = list(deployment.samples(batch, DISTINCT_ROWS // batch))
        self._file = scratch / "requests"
        self._requests = cache(lambda encode: [encode(sample) for sample in self._samples])

    def run(self, case: Case, contenders: Sequence[Contender]) -> Figures:
        """Returns the figure of each server's best setting."""
        effort = self._effort
        for contender in contenders:
            self._check(contender)
        trials = self._closed_loops(case, contenders, effort.trial_seconds)
        for contender, figure in trials.items():
            print(f"  {contender.column}, {contender.setting}: {figure:,.0f}", file=sys.stderr)
        if case.measures == "sla":
            rounds = [self._search(case.best(trials)) for _ in range(effort.sla_rounds)]
        else:
            # Each server's two best settings go on, so that one unlucky trial can't weaken a peer.
            finalists = case.best(trials, 2)
            rounds = [
                self._closed_loops(case, finalists, effort.seconds) for _ in range(effort.rounds)
            ]
        return case.best({c: median(round_[c] for round_ in rounds) for c in rounds[0]})

    def _check(self, contender: Contender) -> None:
        tolerance = _TOLERANCE
        if not contender.is_exact:
            scores = self._deployment.probabilities(next(self._deployment.samples(256, 1)))
            tolerance = _ROUNDED_TOLERANCE * float(scores.max() - scores.min())
        for sample in self._samples[:3]:
            reply = contender.server.ask(contender.encode(sample))
            outputs = {output["name"]: output["data"] for output in reply.get("outputs", ())}
            if problem := _mistake(outputs or reply, self._deployment, sample, tolerance):
                sys.exit(f"{contender.column}, {contender.setting} gives other answers: {problem}")

    def _closed_loops(self, case: Case, contenders: Iterable[Contender], seconds: int) -> Figures:
        figures = {}
        for contender in contenders:
            server, requests = contender.server, self._requests(contender.encode)
            server.write_requests(requests, self._file)
            rate, latency = server.load(self._file, case.connections, seconds)
            # Wait until the server has finished wrk's leftover requests, and left the core free.
            server.ask(requests[0])
            figures[contender] = latency if case.measures == "latency" else rate
        return figures

    def _search(self, capacities: Figures) -> Figures:
        """Finds each server's highest rate within the SLA, taking turns with the same arrivals."""
        searches = {
            c: RateSearch(SLA_MS, first=Load(rate=max(1, capacity / 2)))
            for c, capacity in capacities.items()
        }
        scenario = Scenario(model="-", duration=self._effort.sla_seconds, warmup=0.25)
        while waiting := [c for c, search in searches.items() if search.next]:
            for contender in waiting:
                target, search = contender.target, searches[contender]
                raw = map(target.as_bytes, _bodies(self._requests(contender.encode)))
                search.record(measure(target, cycle(list(raw)), search.next, scenario))
        for contender, search in searches.items():
            if search.outcome().limited:
                print(f"warning: the load tester limited {contender.column}", file=sys.stderr)
        return {c: float(search.outcome().rate or 0) for c, search in searches.items()}


def _bodies(requests: Iterable[wrk.Request]) -> Iterable[Body]:
    return (Body(content, headers) for headers, content in requests)


def _mistake(
    outputs: Mapping[str, list], deployment: Deployment, sample: Sample, tolerance: float
) -> str | None:
    if "probability" not in outputs:
        return str(outputs)[:500]
    found, expected = (
        torch.tensor(outputs["probability"]).flatten(),
        deployment.probabilities(sample),
    )
    rights = [expected]
    # Compare scores and not indices, because rounding may swap two rows that nearly tie.
    if sample.top_k:
        index = torch.tensor(outputs["index"]).flatten()
        rights = [expected.topk(sample.top_k).values, expected[index]]
    for right in rights:
        if found.shape != right.shape or not (found - right).abs().max() <= tolerance:
            return f"{found[:4].tolist()} in place of {right[:4].tolist()}"
    return None
