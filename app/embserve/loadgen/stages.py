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
    means = {}
    for stage in filter(before.__contains__, after):
        count, seconds = (after[stage][part] - before[stage][part] for part in ("count", "sum"))
        if count > 0 and seconds >= 0:
            means[stage] = round(seconds / count * 1e3, 6)
    return means


def _from_metrics(target: Target) -> Totals:
    wanted = _HISTOGRAM + "count", _HISTOGRAM + "sum"
    lines = target.ask("/metrics")[1].decode().split("\n")
    totals: Totals = defaultdict(lambda: {"count": 0, "sum": 0})
    text = "\n".join(line for line in lines if line.startswith(wanted))
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            if labels["model"] == target.model and target.version in (None, labels["version"]):
                totals[labels["stage"]][name.removeprefix(_HISTOGRAM)] += value
    return dict(totals)


def _from_statistics(target: Target) -> Totals:
    versions = json.loads(target.ask(f"{target.model_path}/stats")[1])["model_stats"]
    return {
        stage: {
            "count": sum(version["inference_stats"][key]["count"] for version in versions),
            "sum": sum(version["inference_stats"][key]["ns"] for version in versions) / 1e9,
        }
        for key, stage in _TRITON_STAGES.items()
    }
