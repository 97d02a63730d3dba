"""Reads what a server says of itself: its hardware, its stages' times, and how busy it was.

Every source is optional, because the Open Inference Protocol requires none of them.
"""

import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from embserve.errors import EmbserveError
from embserve.loadgen.results import Host
from embserve.loadgen.scenario import Route
from embserve.loadgen.target import Target

# The keys are those of `_COUNTERS`' values, and `STAGE.count` and `STAGE.sum` for each stage.
Totals = dict[str, float]

_UNREADABLE = EmbserveError, ValueError, LookupError, TypeError
_HISTOGRAM = "embserve_request_duration_seconds_"
_COUNTERS = {
    "embserve_event_loop_busy_seconds_total": "http",
    "embserve_worker_busy_seconds_total": "batches",
    "embserve_workers": "workers",
    "embserve_batch_rows_sum": "rows",
    "embserve_items_searched_total": "searched",
    "process_cpu_seconds_total": "cpu",
}
_BATCH_STAGES = "merge", "lookup", "dense"
_RECOMMEND_STAGES = "query", "filter", "search", "join", "rank", "select"
_TRITON_STAGES = {
    "queue": "queue",
    "compute_input": "input",
    "compute_infer": "infer",
    "compute_output": "output",
    "success": "total",
}
# The stages that a worker runs for a batch or a recommendation, or that Triton's backend runs.
MODEL_STAGES = *_BATCH_STAGES, *_RECOMMEND_STAGES, "input", "infer", "output"


def read_host(target: Target) -> tuple[str | None, Host | None]:
    """Returns the version of the model that answers, and the server's hardware."""
    with suppress(*_UNREADABLE):
        found = json.loads(target.ask(f"{target.model_path}/host")[1])
        return str(found["model_version"]), TypeAdapter(Host).validate_python(found)
    with suppress(*_UNREADABLE):
        if not target.version:
            (only,) = json.loads(target.ask(target.model_path)[1])["versions"]
            return str(only), None
    return target.version, None


def read_totals(target: Target) -> Totals:
    for source in _from_metrics, _from_statistics:
        with suppress(*_UNREADABLE):
            if "total.count" in (totals := source(target)):
                return totals
    return {}


class Gains:
    """What the server did between two readings, for all of the model's callers."""

    def __init__(self, before: Totals, after: Totals) -> None:
        self._workers = after.get("workers")
        gains = {key: value - before.get(key, 0) for key, value in after.items()}
        # A total falls if the server restarts, or if a load balancer picks another replica.
        self._gains = defaultdict(float, gains if min(gains.values(), default=0) >= 0 else {})
        self._answered = self._gains["total.count"]

    def stages_ms(self, routes: Collection[Route]) -> dict[str, float]:
        """Averages over all answered requests, so a request that skips a stage counts as 0."""
        # A recommendation's `query` and `rank` include its time in the stages of a batch.
        left_out: tuple[str, ...] = _BATCH_STAGES if set(routes) == {"recommend"} else ()
        left_out += () if "recommend" in routes else _RECOMMEND_STAGES
        return {
            stage: round(self._gains[f"{stage}.sum"] / self._answered * 1e3, 6)
            for stage in ("receive", "decode", "queue", *MODEL_STAGES, "encode", "total")
            if self._answered and self._gains[f"{stage}.count"] and stage not in left_out
        }

    def busy(self, seconds: float, host: Host | None) -> dict[str, float]:
        """Returns the fraction of its capacity that each part of the server used."""
        if not (self._answered and self._workers and seconds):
            return {}
        used = {
            "http": self._gains["http"],
            "workers": self._gains["batches"] / self._workers,
            "decode": self._gains["decode.sum"] / self._workers,
        }
        if host:
            # HTTP workers are processes of their own, unless there is only one.
            others = self._gains["http"] * host.http_workers * (host.http_workers > 1)
            used["cores"] = (self._gains["cpu"] + others) / host.cores
        return {part: round(min(1, spent / seconds), 3) for part, spent in used.items()}

    def candidates(self) -> float | None:
        """Returns the rows that the model scored for a request, or else the items searched."""
        if not (self._answered and self._workers):
            return None
        gains = self._gains
        scored = gains["rows"] - gains["query.count"]  # A query is a row of a batch too.
        is_only_search = gains["search.count"] and not gains["rank.count"]
        return max(0, gains["searched"] if is_only_search else scored) / self._answered


def _from_metrics(target: Target) -> Totals:
    wanted = _HISTOGRAM + "count", _HISTOGRAM + "sum", *_COUNTERS
    lines = target.ask("/metrics")[1].decode().split("\n")
    totals: Totals = defaultdict(float)
    text = "\n".join(line for line in lines if line.startswith(wanted))
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            is_ours = labels.get("model", target.model) == target.model
            if is_ours and target.version in (None, labels.get("version", target.version)):
                key = _COUNTERS.get(name) or f"{labels['stage']}.{name.removeprefix(_HISTOGRAM)}"
                # Versions share their workers, so those counts don't add up.
                totals[key] = value if key == "workers" else totals[key] + value
    return totals


def _from_statistics(target: Target) -> Totals:
    versions = json.loads(target.ask(f"{target.model_path}/stats")[1])["model_stats"]
    return {
        f"{stage}.{part}": sum(own["inference_stats"][key][field] for own in versions) / unit
        for key, stage in _TRITON_STAGES.items()
        for part, field, unit in (("count", "count", 1), ("sum", "ns", 1e9))
    }
