"""Prometheus metrics, read from the stores at each scrape. No label comes from a caller."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from embserve import _native
from embserve.telemetry.quality import QualityMetrics

_FAMILIES = {
    "requests": ("counter", "Inference requests, by HTTP status; 499 is a caller that left."),
    "request_duration_seconds": ("histogram", "Time that answered requests spent in each stage."),
    "loading": ("gauge", "1 while the server loads its first models."),
    "ready": ("gauge", "1 while the server passes its readiness check."),
    "request_contexts_open": ("gauge", "Inference requests that have begun and not ended."),
    "batch_rows": ("histogram", "Rows in each batch."),
    "score": ("histogram", "The probabilities that replies gave."),
    "queue_depth": ("gauge", "Requests that wait for a worker."),
    "workers": ("gauge", "Worker threads."),
    "worker_busy_seconds": ("counter", "Time that workers spent on batches."),
    "event_loop_busy_seconds": ("counter", "CPU time of the thread that serves HTTP."),
    "ids": ("counter", "Ids looked up."),
    "unknown_ids": ("counter", "Ids that lay outside their table."),
    "kernel_calls": ("counter", "Kernels run; a lookup's dtype is that of its rows."),
    "table_bytes": ("gauge", "The size of each table, and where it is."),
    "model_age_seconds": ("gauge", "Time since the served version was imported."),
    "model_load_failures": ("counter", "Loads that were refused."),
    "model_ready": ("gauge", "1 for a loaded version, or 0 while all its batches fail."),
    "last_update": ("gauge", "The number of the last row update that was applied or rejected."),
    "updated_rows": ("counter", "Rows that updates replaced."),
    "updates_rejected": ("counter", "Update files passed over for a bad id, width or value."),
    "updates_stalled": ("gauge", "1 while a missing or unreadable update holds back later ones."),
    "log_dropped_records": ("counter", "Log records lost to a full ring or a closed stream."),
    "feedback_waiting_bytes": ("gauge", "Memory of the predictions that wait for feedback."),
    "quality_auc": ("gauge", "Area under the ROC curve."),
    "quality_normalized_entropy": ("gauge", "Log loss over that of predicting the click rate."),
    "quality_calibration": ("gauge", "Predicted clicks over observed clicks."),
    "quality_click_rate": ("gauge", "The weighted mean of the labels."),
    "quality_labels": ("counter", "Labels that were counted."),
    "quality_dropped_updates": ("counter", "Updates of quality lost to a full queue."),
}


@dataclass(frozen=True)
class ModelReading:
    stats: _native.ModelStats
    quality: QualityMetrics
    tables: list[tuple[str, int]]  # The device and bytes of each, in the order of `stats.tables`.
    imported_at: float
    queue_depth: int
    workers: int
    ready: bool
    last_update: int
    updated_rows: int
    updates_rejected: int
    updates_stalled: bool


@dataclass(frozen=True)
class ServerReading:
    models: list[ModelReading]
    # By model and version. A version that is no longer served may still be getting feedback.
    quality: dict[tuple[str, str], QualityMetrics]
    loading: bool
    ready: bool
    load_failures: dict[str, int]
    unrouted: _native.ModelStats  # Requests that named no served model.
    stores: _native.Stores
    event_loop_seconds: float


def registry(read: Callable[[], ServerReading]) -> CollectorRegistry:
    collectors = CollectorRegistry()
    collectors.register(_StoresCollector(read))
    ProcessCollector(registry=collectors)
    return collectors


class _Scrape:
    def __init__(self) -> None:
        self.families = {
            name: Metric(f"embserve_{name}", description, kind)
            for name, (kind, description) in _FAMILIES.items()
        }

    def add(self, name: str, value: float, **labels: str) -> None:
        family = self.families[name]
        family.add_sample(family.name + "_total" * (family.type == "counter"), labels, value)

    def add_histogram(self, name: str, histogram: _native.Histogram, **labels: str) -> None:
        family = self.families[name]
        bounds = [*histogram.bounds, float("inf")]
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
            family.add_sample(
                f"{family.name}_bucket", {**labels, "le": floatToGoString(bound)}, count
            )
        family.add_sample(f"{family.name}_count", labels, sum(histogram.counts))
        family.add_sample(f"{family.name}_sum", labels, histogram.sum)


class _StoresCollector(Collector):
    def __init__(self, read: Callable[[], ServerReading]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        server, scrape = self._read(), _Scrape()
        scrape.add("loading", int(server.loading))
        scrape.add("ready", int(server.ready))
        scrape.add("request_contexts_open", server.stores.open_contexts())
        scrape.add("feedback_waiting_bytes", server.stores.prediction_bytes())
        scrape.add("event_loop_busy_seconds", server.event_loop_seconds)
        scrape.add("log_dropped_records", _native.dropped_log_records())
        for status, count in server.unrouted.totals().requests_by_status.items():
            scrape.add("requests", count, model="", version="", status=str(status))
        for name, count in server.load_failures.items():
            scrape.add("model_load_failures", count, model=name)
        for model in server.models:
            _add_serving(
                scrape, model, {"model": model.stats.model, "version": model.stats.version}
            )
        for (name, version), quality in server.quality.items():
            _add_quality(scrape, quality, {"model": name, "version": version})
        yield from scrape.families.values()


def _add_serving(scrape: _Scrape, model: ModelReading, own: dict[str, str]) -> None:
    totals = model.stats.totals()
    for status, count in ({200: 0} | totals.requests_by_status).items():
        scrape.add("requests", count, **own, status=str(status))
    for stage, histogram in totals.stage_seconds.items():
        scrape.add_histogram("request_duration_seconds", histogram, **own, stage=stage)
    scrape.add_histogram("batch_rows", totals.batch_rows, **own)
    scrape.add_histogram("score", totals.scores, **own)
    scrape.add("queue_depth", model.queue_depth, **own)
    scrape.add("workers", model.workers, **own)
    scrape.add("worker_busy_seconds", totals.busy_ns / 1e9, **own)
    scrape.add("model_age_seconds", time.time() - model.imported_at, **own)
    scrape.add("model_ready", int(model.ready), **own)
    scrape.add("last_update", model.last_update, **own)
    scrape.add("updated_rows", model.updated_rows, **own)
    scrape.add("updates_rejected", model.updates_rejected, **own)
    scrape.add("updates_stalled", int(model.updates_stalled), **own)
    for (op, device, dtype), calls in _merged(totals.kernel_calls).items():
        scrape.add("kernel_calls", calls, **own, op=op, device=device, dtype=dtype)
    tables = model.stats.tables, totals.ids_by_table, model.stats.unknown_ids(), model.tables
    for table, ids, unknown, (device, size) in zip(*tables, strict=True):
        scrape.add("ids", ids, **own, table=table)
        scrape.add("unknown_ids", unknown, **own, table=table)
        scrape.add("table_bytes", size, **own, table=table, device=device)


def _merged(calls: Iterable[tuple[str, str, str, int]]) -> dict[tuple[str, str, str], int]:
    """Kernels can differ in what the labels leave out."""
    merged: dict[tuple[str, str, str], int] = {}
    for op, device, dtype, count in calls:
        merged[op, device, dtype] = merged.get((op, device, dtype), 0) + count
    return merged


def _add_quality(scrape: _Scrape, quality: QualityMetrics, own: dict[str, str]) -> None:
    spans = {"total": quality.compute(), "window": quality.compute(window=True)}
    scrape.add("quality_labels", spans["total"]["count"], **own)
    scrape.add("quality_dropped_updates", quality.dropped, **own)
    for span, metrics in spans.items():
        for name in ("auc", "normalized_entropy", "calibration", "click_rate"):
            if metrics[name] is not None:
                scrape.add(f"quality_{name}", metrics[name], **own, span=span)
