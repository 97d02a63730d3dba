"""Defines the server's Prometheus metrics. `serving/service.py` fills them in at each scrape.

No label's value comes from a client, so clients can't make the number of series grow.
"""

from collections import Counter
from itertools import accumulate

from prometheus_client import Metric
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
    "workers": ("gauge", "How many of the shared workers the version may use at once."),
    "worker_busy_seconds": ("counter", "Time that workers spent on batches."),
    "event_loop_busy_seconds": ("counter", "CPU time of an HTTP worker's loop, on average."),
    "http_workers": ("gauge", "HTTP workers that are running."),
    "http_worker_restarts": ("counter", "HTTP workers that have exited and were replaced."),
    "inflight_bytes": ("gauge", "Memory of bodies, outputs and unsent replies."),
    "ids": ("counter", "Ids looked up."),
    "unknown_ids": ("counter", "Ids that lay outside their table."),
    "kernel_calls": ("counter", "Kernels run; a lookup's dtype is that of its rows."),
    "table_bytes": ("gauge", "The size of each table, and where it is."),
    "model_age_seconds": ("gauge", "Time since the served version was imported."),
    "model_load_failures": ("counter", "Loads that were refused."),
    "model_ready": ("gauge", "1 for a loaded version; 0 if all its batches fail, or none loads."),
    "last_update": ("gauge", "The number of the last update that was applied or rejected."),
    "last_update_age_seconds": ("gauge", "Time since that update was written, if there is one."),
    "updated_rows": ("counter", "Rows that updates replaced."),
    "updates_rejected": ("counter", "Update files passed over for a bad id, width or value."),
    "updates_stalled": ("gauge", "1 while a missing or unreadable update holds back later ones."),
    "catalog_items": ("gauge", "Items that :recommend chooses from."),
    "last_item_update": ("gauge", "The number of the last file of the catalog that was applied."),
    "recommendations": ("counter", "Answered :recommend requests."),
    "items_searched": ("counter", "Items whose codes or vectors a search read."),
    "short_results": ("counter", "Recommendations with fewer items than top_k."),
    "unknown_keys": ("counter", "Keys in requests that no item of the catalog has."),
    "items_left_out": ("counter", "Allowed items that had no vector, or that the ranker refused."),
    "index_recall": ("gauge", "Recall of the best 100, as measured when the index was built."),
    "log_dropped_records": ("counter", "Log records lost to a full ring or a closed stream."),
    "feedback_waiting_bytes": ("gauge", "Memory of the predictions that wait for feedback."),
    "feedback_refused": ("counter", "Feedback that couldn't be kept, and was answered with 503."),
    "prediction_log_rows": ("counter", "Rows in the files that the prediction log has written."),
    "prediction_log_dropped": ("counter", "Requests that a full queue or disk kept out of it."),
    "split_percent": ("gauge", "The version's share of the traffic, during a split."),
    "split_arm_failed": ("gauge", "1 while another version takes that share in its place."),
    "input_values": ("counter", "An input's values by kind, from a sample of requests under load."),
    # It can fall, so it is no counter, and Prometheus reserves a gauge's `_sum` for histograms.
    "input_sum": ("unknown", "The sum of those values that were not missing, before scaling."),
    "quality_auc": ("gauge", "Area under the ROC curve."),
    "quality_normalized_entropy": ("gauge", "Log loss over that of predicting the click rate."),
    "quality_calibration": ("gauge", "Predicted clicks over observed clicks."),
    "quality_click_rate": ("gauge", "The weighted mean of the labels."),
    "quality_labels": ("counter", "Labels that were counted."),
    "quality_dropped_updates": ("counter", "Updates of quality lost to a full queue."),
}


class Scrape:
    """Collects the samples of one scrape. Metrics are named by their keys in `_FAMILIES`."""

    def __init__(self) -> None:
        self.families = {
            name: Metric(f"embserve_{name}", description, kind)
            for name, (kind, description) in _FAMILIES.items()
        }

    def add(self, name: str, value: float, **labels: str) -> None:
        family = self.families[name]
        family.add_sample(family.name + "_total" * (family.type == "counter"), labels, value)

    def add_stats(self, stats: _native.ModelStats) -> None:
        """Adds the counters and histograms that native code keeps for one loaded version."""
        own, totals = {"model": stats.model, "version": stats.version}, stats.totals()
        for status, count in ({200: 0} | totals.requests_by_status).items():
            self.add("requests", count, **own, status=str(status))
        for stage, histogram in totals.stage_seconds.items():
            self._add_histogram("request_duration_seconds", histogram, **own, stage=stage)
        self._add_histogram("batch_rows", totals.batch_rows, **own)
        self._add_histogram("score", totals.scores, **own)
        self.add("worker_busy_seconds", totals.busy_ns / 1e9, **own)
        calls = Counter[tuple[str, str, str]]()  # Different kernels can have the same labels.
        for op, device, dtype, count in totals.kernel_calls:
            calls[op, device, dtype] += count
        for (op, device, dtype), count in calls.items():
            self.add("kernel_calls", count, **own, op=op, device=device, dtype=dtype)
        tables = zip(stats.tables, totals.ids_by_table, stats.unknown_ids(), strict=True)
        for table, ids, unknown in tables:
            self.add("ids", ids, **own, table=table)
            self.add("unknown_ids", unknown, **own, table=table)
        for name, column, counts, total in stats.input_counts():
            for kind, count in counts.items():
                self.add("input_values", count, **own, input=name, column=column, kind=kind)
            if total is not None:
                self.add("input_sum", total, **own, input=name, column=column)

    def add_quality(self, quality: QualityMetrics, **own: str) -> None:
        spans = {"total": quality.compute(), "window": quality.compute(window=True)}
        self.add("quality_labels", spans["total"]["count"], **own)
        self.add("quality_dropped_updates", quality.dropped, **own)
        for span, metrics in spans.items():
            for name in ("auc", "normalized_entropy", "calibration", "click_rate"):
                if metrics[name] is not None:
                    self.add(f"quality_{name}", metrics[name], **own, span=span)

    def _add_histogram(self, name: str, histogram: _native.Histogram, **labels: str) -> None:
        family = self.families[name]
        bounds = map(floatToGoString, [*histogram.bounds, float("inf")])
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
            family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{family.name}_count", labels, sum(histogram.counts))
        family.add_sample(f"{family.name}_sum", labels, histogram.sum)
