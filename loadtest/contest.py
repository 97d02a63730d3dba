"""One case of the comparison: check the answers, find each server's best setting, and measure."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from pathlib import Path
from statistics import median

import torch

from embserve.loadtest.bodies import Body
from embserve.loadtest.measure import measure
from embserve.loadtest.results import Load
from embserve.loadtest.scenario import Scenario
from embserve.loadtest.search import RateSearch
from loadtest import wrk
from loadtest.deployments import Deployment, Sample
from loadtest.peers.launch import Contender

SLA_MS = 60
# Their embeddings add up to 200 MB or more, which no cache holds.
_DISTINCT_ROWS = 8192
_TOLERANCE = 2e-6
Figures = dict[Contender, float]


@dataclass(frozen=True)
class Case:
    title: str
    batch: int
    connections: int
    measures: str = "rate"  # Or "latency", or "sla".

    @property
    def best(self) -> Callable[..., Contender]:
        return min if self.measures == "latency" else max


@dataclass(frozen=True)
class Effort:
    rounds: int
    seconds: int
    trial_seconds: int
    sla_rounds: int
    sla_seconds: float


class Contest:
    def __init__(self, deployment: Deployment, case: Case, effort: Effort, scratch: Path) -> None:
        self._deployment, self._case, self._effort = deployment, case, effort
        self._samples = list(deployment.samples(case.batch, _DISTINCT_ROWS // case.batch))
        self._file = scratch / "requests"
        self._requests = cache(lambda encode: [encode(sample) for sample in self._samples])

    def run(self, contenders: Sequence[Contender]) -> Figures:
        """The figure of the best setting in each column."""
        for contender in contenders:
            self._check(contender)
        trials = {c: self._closed_loop(c, self._effort.trial_seconds) for c in contenders}
        for contender, figure in trials.items():
            print(f"  {contender.column}, {contender.setting}: {figure:,.0f}", file=sys.stderr)
        if self._case.measures == "sla":
            rounds = [self._search(self._best(trials, 1)) for _ in range(self._effort.sla_rounds)]
        else:
            # Two settings of each go on, so that one unlucky trial doesn't weaken a peer.
            finalists, seconds = self._best(trials, 2), self._effort.seconds
            rounds = [
                {c: self._closed_loop(c, seconds) for c in finalists}
                for _ in range(self._effort.rounds)
            ]
        return self._best({c: median(round_[c] for round_ in rounds) for c in rounds[0]}, 1)

    def _check(self, contender: Contender) -> None:
        for sample in self._samples[:3]:
            reply = contender.server.ask(contender.encode(sample))
            outputs = {output["name"]: output["data"] for output in reply.get("outputs", ())}
            if problem := _mistake(outputs or reply, self._deployment, sample):
                sys.exit(f"{contender.column}, {contender.setting} gives other answers: {problem}")

    def _best(self, figures: Figures, count: int) -> Figures:
        columns = defaultdict(list)
        for contender in sorted(figures, key=figures.get, reverse=self._case.best is max):
            columns[contender.column].append(contender)
        return {c: figures[c] for ranked in columns.values() for c in ranked[:count]}

    def _closed_loop(self, contender: Contender, seconds: int) -> float:
        server, requests = contender.server, self._requests(contender.encode)
        server.write_requests(requests, self._file)
        rate, latency = server.load(self._file, self._case.connections, seconds)
        server.ask(requests[0])  # It has then done what wrk left behind, and frees the core.
        return latency if self._case.measures == "latency" else rate

    def _search(self, capacities: Figures) -> Figures:
        """The searches take their steps in turns, and all see the same pattern of arrivals."""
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
                print(f"warning: the generator limited {contender.column}", file=sys.stderr)
        return {c: float(search.outcome().rate or 0) for c, search in searches.items()}


def _bodies(requests: Iterable[wrk.Request]) -> Iterable[Body]:
    return (Body(content, headers) for headers, content in requests)


def _mistake(outputs: Mapping[str, list], deployment: Deployment, sample: Sample) -> str | None:
    if "probability" not in outputs:
        return str(outputs)[:500]
    found, expected = (
        torch.tensor(outputs["probability"]).flatten(),
        deployment.probabilities(sample),
    )
    rights = [expected]
    if sample.top_k:  # By their scores, since rounding may swap two rows that nearly tie.
        index = torch.tensor(outputs["index"]).flatten()
        rights = [expected.topk(sample.top_k).values, expected[index]]
    for right in rights:
        if found.shape != right.shape or not (found - right).abs().max() <= _TOLERANCE:
            return f"{found[:4].tolist()} in place of {right[:4].tolist()}"
    return None
