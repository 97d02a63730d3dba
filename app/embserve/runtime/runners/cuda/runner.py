"""Runs batches on a GPU. A usual batch takes one copy to the device, one lookup kernel for all
tables, one CUDA graph replay and one synchronization, and calls nothing in torch."""

import logging
import queue
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Literal, Self

import torch

from embserve import _native
from embserve.compiler.dry_run import sample_dense_inputs
from embserve.compiler.interpreter import Kernel
from embserve.compiler.simplify import simplify
from embserve.errors import first_line
from embserve.limits import Limits
from embserve.model.parts import Parts
from embserve.model.tensors import describe_rows
from embserve.runtime.runners.cuda.batch_views import BatchViews, split_features
from embserve.runtime.runners.cuda.graph_cache import GraphCache
from embserve.runtime.runners.cuda.lane import Buffers, Lane
from embserve.runtime.runners.cuda.steps import Check, CheckedStage
from embserve.tables.lookup import Lookup

if TYPE_CHECKING:
    from embserve import _cuda

_log = logging.getLogger("embserve.model")
_SMALLEST_GRAPH_ROWS = 8
# In a larger batch the kernels outlast their launches, and a graph would only hold memory.
_LARGEST_GRAPH_ROWS = 8192
_MOST_GRAPH_INPUT_BYTES = 32 << 20


class _Result:
    """The host memory that holds a batch's outputs and checks once its lane's stream is done."""

    def __init__(
        self, lane: Lane, outputs: list[torch.Tensor], checks: list[Check], ran: list[Kernel]
    ) -> None:
        flags = [torch.stack([check.failed for check in checks])] if checks else []
        self._copies = lane.download(outputs + flags)
        self._failed = self._copies[-1].numpy() if checks else None
        self._errors = [check.error for check in checks]
        self.outputs = [describe_rows(copy) for copy in self._copies[: len(outputs)]]
        self.bytes = sum(output.nbytes for output in outputs)
        self.kernels = _native.KernelList(ran)

    def error(self) -> Exception | None:
        if self._failed is None or not self._failed.any():
            return None
        return self._errors[self._failed.argmax()]()


@dataclass(frozen=True)
class _Placed:
    """Where a batch lies in its buffers.

    Host tables' results come first, and the merged batch follows from `start`, so that one copy
    uploads both.
    """

    buffers: Buffers
    layout: _native.BatchLayout
    start: int
    suits_a_graph: bool


@dataclass
class _Worker:
    """A lane with its lasting buffers, and the graphs that read those buffers."""

    lane: Lane
    buffers: Buffers
    graphs: GraphCache[tuple["_cuda.Graph", _Result]] = field(default_factory=GraphCache)


class CudaRunner:
    native: _native.Pipeline | None = None
    repeats_shared_rows = True

    def __init__(self, parts: Parts, device: torch.device, threads: int) -> None:
        """Each table in `parts` must already be on its final device, the GPU or the host."""
        self._device, self._device_name = device, str(device)
        self._threads = threads
        self._views = BatchViews(parts)
        self._on_device = Lookup(parts.features, device)
        self._on_host = Lookup(parts.features, torch.device("cpu"))
        self._host_features = [i for i, f in enumerate(parts.features) if f.table.data.is_cpu]
        isa = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        row_types = dict.fromkeys(f.table.dtype for f in parts.features if f.table.data.is_cuda)
        lookups = [
            Kernel("lookup", str(device), isa, "int64", t, "fp32", "fp32") for t in row_types
        ]
        self._lookup_kernels = _native.KernelList(lookups) if lookups else None
        self._dense: CheckedStage | None = None
        if parts.graph:
            sample = sample_dense_inputs(parts, rows=3, length=4)
            stage, constants = simplify(parts.graph.dense, parts.graph.constants, sample)
            self._dense = CheckedStage(stage, constants, device)
        # Light traffic keeps to one lane, so that only that lane captures graphs.
        self._workers: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._most_rows = 0
        self._capture_has_failed = False

    def prepare(self, sample: Callable[[], _native.Batch], limits: Limits, workers: int) -> None:
        """Creates the lanes, and captures a graph for each size of batch like the sample."""
        self._prepared_with = sample, limits, workers
        batch, self._most_rows = sample(), limits.max_batch_rows
        padded = {self._padded(1 << bits) for bits in range(_LARGEST_GRAPH_ROWS.bit_length())}
        sizes = [size for size in sorted(padded) if self._suits_a_graph(batch, size)]
        rows = max(sizes, default=1)
        bags = len(self._on_device.features) * rows
        merged_bytes = self._host_bytes(batch, rows) + batch.lay_out(rows).bytes
        merged_bytes += 8 * bags + 12 * limits.max_batch_ids
        # The lanes' streams don't wait for the upload of the tables and weights.
        torch.cuda.current_stream(self._device).synchronize()
        for _ in range(workers):
            lane = Lane(self._device)
            worker = _Worker(lane, lane.allocate(merged_bytes, rows * batch.width))
            # The largest graph comes first, so that the others fit in the memory that it takes.
            for size in reversed(sizes) if self._dense else ():
                self._compute(sample(), worker, size, captures="now")
            self._workers.put(worker)

    def renewed(self, parts: Parts) -> Self:
        runner = type(self)(parts, self._device, self._threads)
        runner.prepare(*self._prepared_with)
        return runner

    def run(self, batch: _native.Batch) -> list[int]:
        worker = self._workers.get()
        try:
            padded = self._padded(batch.rows) if self._dense else batch.rows
            result = self._compute(batch, worker, padded, captures="if common")
            if result.error() and padded > batch.rows:
                # The padding holds an earlier batch's embeddings, which may be what failed a check.
                result = self._compute(batch, worker, batch.rows, captures="never")
            if error := result.error():
                raise error
            batch.ran(result.kernels)
            batch.moved("outputs", self._device_name, "cpu", result.bytes)
            batch.end_dense()
            return batch.finish(result.outputs)
        finally:
            self._workers.put(worker)

    def _padded(self, rows: int) -> int:
        return min(max(1 << (rows - 1).bit_length(), _SMALLEST_GRAPH_ROWS), self._most_rows)

    def _compute(
        self,
        batch: _native.Batch,
        worker: _Worker,
        rows: int,
        captures: Literal["now", "if common", "never"],
    ) -> _Result:
        """Runs the batch, padded to `rows` rows if a graph could run it, and waits for the GPU."""
        lane = worker.lane
        try:
            placed = self._place(batch, worker, rows)
            self._look_up(batch, placed, lane)
            shape = (rows, batch.signature()) if self._dense and placed.suits_a_graph else None
            if shape and (replay := worker.graphs.get(shape)):
                graph, result = replay
                graph.enqueue(lane.stream)
                return result
            with lane.current():
                result = self._enqueue_dense(batch, placed, lane, [])
                may_count = captures == "if common" and lane.has_room_for_graphs
                if shape and (captures == "now" or (may_count and worker.graphs.count_run(shape))):
                    worker.graphs.put(shape, self._capture(batch, placed, lane))
            return result
        finally:
            # Wait even after a failure, because the next batch reuses the lane's memory.
            lane.stream.synchronize()

    def _place(self, batch: _native.Batch, worker: _Worker, rows: int) -> _Placed:
        is_small = self._suits_a_graph(batch, rows)
        rows = rows if is_small else batch.rows
        layout, start = batch.lay_out(rows), self._host_bytes(batch, rows)
        needed = start + layout.bytes, rows * batch.width
        if not worker.buffers.holds(*needed):
            if not is_small:
                return _Placed(worker.lane.allocate(*needed), layout, start, False)
            held = worker.buffers.host.numel(), worker.buffers.pooled.numel()
            worker.graphs.clear()
            worker.lane.renew_pool()
            grown = (old if new <= old else 2 * new for old, new in zip(held, needed, strict=True))
            worker.buffers = worker.lane.allocate(*grown)
        return _Placed(worker.buffers, layout, start, is_small)

    def _suits_a_graph(self, batch: _native.Batch, rows: int) -> bool:
        input_bytes = batch.lay_out(rows).bytes + 4 * rows * batch.width
        return rows <= _LARGEST_GRAPH_ROWS and input_bytes <= _MOST_GRAPH_INPUT_BYTES

    def _host_bytes(self, batch: _native.Batch, rows: int) -> int:
        """Returns the room for the results of host tables, rounded up to keep the batch aligned."""
        shapes = batch.feature_shapes() if self._host_features else []
        return -(-4 * rows * sum(prod(shapes[i]) for i in self._host_features) // 64) * 64

    def _look_up(self, batch: _native.Batch, placed: _Placed, lane: Lane) -> None:
        buffers, layout, start = placed.buffers, placed.layout, placed.start
        host, device = buffers.host.data_ptr(), buffers.device.data_ptr()
        batch.merge(layout, host + start)
        if self._host_features:
            batch.look_up(self._on_host.plan, layout, host + start, host, self._threads)
        lane.stream.copy(device, host, start + layout.bytes)
        what = "inputs and host tables' results" if self._host_features else "inputs"
        batch.moved(what, "cpu", self._device_name, start + layout.bytes)
        if self._lookup_kernels:
            merged = device + start
            self._on_device.device_plan.lookup(
                batch.rows,
                merged + layout.slots,
                merged + layout.ids,
                True,
                batch.id_count,
                merged + layout.offsets,
                True,
                0 if layout.weights < 0 else merged + layout.weights,
                buffers.pooled.data_ptr(),
                batch.width,
                lane.stream.handle,
                False,
                0,
            )
            batch.ran(self._lookup_kernels)
        batch.end_lookup()

    def _enqueue_dense(
        self, batch: _native.Batch, placed: _Placed, lane: Lane, ran: list[Kernel]
    ) -> _Result:
        """Queues all that follows the lookup. That depends only on the batch's padded shape."""
        buffers, rows = placed.buffers, placed.layout.dense_rows
        pooled = buffers.pooled[: rows * batch.width].view(rows, batch.width)
        features = split_features(batch, pooled)
        if self._host_features:
            targets = [features[index].flatten(1) for index in self._host_features]
            widths = [target.shape[1] for target in targets]
            crossed = buffers.device[: 4 * rows * sum(widths)].view(torch.float32)
            parts = crossed.view(rows, sum(widths)).split_with_sizes(widths, dim=1)
            for target, part in zip(targets, parts, strict=True):
                target.copy_(part)
        for begin, end in batch.shared_columns():
            pooled[1:, begin:end] = pooled[0, begin:end]
        if not self._dense:
            return _Result(lane, [feature.contiguous() for feature in features], [], ran)
        merged = buffers.device[placed.start :]
        outputs, checks = self._dense(
            self._views.dense_inputs(batch, placed.layout, merged, features), ran
        )
        return _Result(lane, self._views.outputs(outputs, rows), checks, ran)

    def _capture(
        self, batch: _native.Batch, placed: _Placed, lane: Lane
    ) -> tuple["_cuda.Graph", _Result] | None:
        ran = [Kernel("cuda_graph", self._device_name, "", "", "", "", "fp32")]
        try:
            return lane.capture(lambda: self._enqueue_dense(batch, placed, lane, ran))
        except RuntimeError as error:
            if not self._capture_has_failed:
                self._capture_has_failed = True
                reason = {"reason": first_line(error.__context__ or error)}
                _log.warning("the dense stage runs without a CUDA graph", extra=reason)
            return None
