"""Reads the time spent in each server stage, from embserve's metrics or Triton's statistics."""

import json
from collections import defaultdict
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families

from embserve.errors import EmbserveError
from embserve.loadgen.target import Target

# For each stage, `count` requests have spent `sum` seconds in it since the server started.
Totals = dict[str, dict[str, float]]

_HISTOGRAM = "embserve_request_duration_seconds_"
# These stages don't overlap. A recommendation's `query` and `rank` include its time in `merge`,
# `lookup` and `dense`.
_STAGES = {
    "infer": ("receive", "decode", "queue", "merge", "lookup", "dense", "encode", "total"),
    "recommend": (
        *("receive", "decode", "queue", "query", "filter", "search", "join", "rank", "select"),
        *("encode", "total"),
    ),
}
_TRITON_STAGES = {
    "queue": "queue",
    "compute_input": "input",
    "compute_infer": "infer",
    "compute_output": "output",
    "success": "total",
}


def read_totals(target: Target) -> Totals:
    """Returns no totals if the server offers neither source. The protocol doesn't require them."""
    for source in _from_metrics, _from_statistics:
        with suppress(EmbserveError, ValueError, LookupError, TypeError):
            if totals := source(target):
                return totals
    return {}


def mean_milliseconds(before: Totals, after: Totals) -> dict[str, float]:
    """Averages over all answered requests, so a request that skips a stage counts as 0 for it."""

    def gain(stage: str, part: str) -> float:
        return after.get(stage, {}).get(part, 0) - before.get(stage, {}).get(part, 0)

    answered = gain("total", "count")
    return {
        stage: round(gain(stage, "sum") / answered * 1e3, 6)
        for stage in after
        if answered > 0 and gain(stage, "count") > 0 and gain(stage, "sum") >= 0
    }


def _from_metrics(target: Target) -> Totals:
    wanted = _HISTOGRAM + "count", _HISTOGRAM + "sum"
    lines = target.ask("/metrics")[1].decode().split("\n")
    totals: Totals = defaultdict(lambda: {"count": 0, "sum": 0})
    text = "\n".join(line for line in lines if line.startswith(wanted))
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            if labels["model"] == target.model and target.version in (None, labels["version"]):
                totals[labels["stage"]][name.removeprefix(_HISTOGRAM)] += value
    return {stage: totals[stage] for stage in _STAGES[target.route] if stage in totals}


def _from_statistics(target: Target) -> Totals:
    versions = json.loads(target.ask(f"{target.model_path}/stats")[1])["model_stats"]
    return {
        stage: {
            "count": sum(version["inference_stats"][key]["count"] for version in versions),
            "sum": sum(version["inference_stats"][key]["ns"] for version in versions) / 1e9,
        }
        for key, stage in _TRITON_STAGES.items()
    }
