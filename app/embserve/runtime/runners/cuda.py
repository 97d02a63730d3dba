"""Runs batches on a GPU. A usual batch takes one copy to the device, one lookup kernel for all
tables, one CUDA graph replay and one synchronization."""

import gc
import queue
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Self

import torch

from embserve import _native
from embserve.compiler.dry_run import sample_dense_inputs
from embserve.compiler.interpreter import Interpreter, Kernel, Values
from embserve.compiler.simplify import simplify
from embserve.limits import Limits
from embserve.model.parts import Parts
from embserve.model.tensors import describe_rows
from embserve.runtime.runners.batch_views import BatchViews, split_features
from embserve.runtime.runners.placement import refuse_unchecked_indices
from embserve.tables import cuda
from embserve.tables.lookup import Lookup

_SMALLEST_GRAPH_ROWS = 8
_GRAPH_GROWTH = 4
_LARGEST_GRAPH_ROWS = 8192


@dataclass(frozen=True)
class _Memory:
    """Buffers for a merged batch on the host and on the device, and for the lookup's result."""

    host: torch.Tensor
    device: torch.Tensor
    pooled: torch.Tensor

    @staticmethod
    def allocate(merged_bytes: int, pooled_floats: int, device: torch.device) -> "_Memory":
        return _Memory(
            torch.zeros(merged_bytes, dtype=torch.uint8, device="cpu", pin_memory=True),
            torch.zeros(merged_bytes, dtype=torch.uint8, device=device),
            torch.zeros(pooled_floats, dtype=torch.float32, device=device),
        )


@dataclass(frozen=True)
class _Replay:
    """A CUDA graph of the dense stage at one padded batch size. It copies outputs to the host."""

    graph: torch.cuda.CUDAGraph
    outputs: list[torch.Tensor]
    kernels: list[Kernel]


@dataclass(frozen=True)
class _Lane:
    """One worker's stream, buffers and graphs. Lanes share nothing, so batches can overlap."""

    stream: torch.cuda.Stream
    memory: _Memory
    replays: dict[int, _Replay]


class CudaRunner:
    native: _native.Pipeline | None = None
    repeats_shared_rows = True

    def __init__(self, parts: Parts, device: torch.device, threads: int) -> None:
        """Each table in `parts` must already be on its final device, the GPU or the host."""
        self._device = device
        self._threads = threads
        self._views = BatchViews(parts)
        self._on_device = Lookup(parts.features, device)
        self._on_host = Lookup(parts.features, torch.device("cpu"))
        self._host_features = [i for i, f in enumerate(parts.features) if f.table.data.is_cpu]
        isa = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        row_types = dict.fromkeys(f.table.dtype for f in parts.features if f.table.data.is_cuda)
        self._lookup_kernels = [
            Kernel("lookup", str(device), isa, "int64", rows, "fp32", "fp32") for rows in row_types
        ]
        self._dense: Interpreter | None = None
        if parts.graph:
            sample = sample_dense_inputs(parts, rows=3, length=4)
            stage, constants = simplify(parts.graph.dense, parts.graph.constants, sample)
            refuse_unchecked_indices(stage)
            self._dense = Interpreter(stage, constants, device)
        self._lanes: queue.SimpleQueue[_Lane] = queue.SimpleQueue()
        self._shapes: object = None
        self._streams: list[torch.cuda.Stream] = []
        self._spare_streams: list[torch.cuda.Stream] = []

    def prepare(self, sample: Callable[[], _native.Batch], limits: Limits, workers: int) -> None:
        """Creates the lanes. Only batches that are shaped like the sample use CUDA graphs."""
        self._prepared_with = sample, limits, workers
        self._streams = self._streams or [cuda.private_stream(self._device) for _ in range(workers)]
        batch = sample()
        self._shapes = batch.dense_shapes(), batch.feature_shapes()
        most_rows = min(limits.max_batch_rows, _LARGEST_GRAPH_ROWS)
        sizes = [_SMALLEST_GRAPH_ROWS * _GRAPH_GROWTH**step for step in range(8)]
        sizes = [size for size in sizes if size < most_rows] + [most_rows]
        bags = len(self._on_device.features) * most_rows
        merged_bytes = batch.lay_out(most_rows).bytes + 8 * bags + 12 * limits.max_batch_ids + 256
        merged_bytes += 4 * most_rows * self._host_width(batch)
        torch.cuda.synchronize(self._device)  # Other streams don't wait for the tables' upload.
        gc.collect()  # Free an older model's graphs first: that is not allowed during a capture.
        for stream in self._streams:
            # Tensors made in a caller's inference mode couldn't be written outside that mode.
            with torch.inference_mode(False), torch.cuda.stream(stream):
                memory = _Memory.allocate(merged_bytes, most_rows * batch.width, self._device)
                pool = torch.cuda.graph_pool_handle()
                replays = {
                    rows: self._capture(sample(), rows, memory, pool)
                    for rows in reversed(sizes)
                    if self._dense
                }
                stream.synchronize()
            self._lanes.put(_Lane(stream, memory, dict(sorted(replays.items()))))

    def renewed(self, parts: Parts) -> Self:
        runner = type(self)(parts, self._device, self._threads)
        # A stream is never destroyed, and can't capture while it runs, so two sets take turns.
        runner._streams, runner._spare_streams = self._spare_streams, self._streams
        runner.prepare(*self._prepared_with)
        return runner

    def run(self, batch: _native.Batch) -> list[int]:
        lane = self._lanes.get()
        try:
            with torch.cuda.stream(lane.stream):
                try:
                    outputs = self._enqueue(batch, lane)
                finally:
                    # Wait even after a failure, because the next batch reuses the lane's memory.
                    lane.stream.synchronize()
            size = sum(output.numel() * output.element_size() for output in outputs)
            batch.moved("outputs", str(self._device), "cpu", size)
            batch.end_dense()
            return batch.finish([describe_rows(output) for output in outputs])
        finally:
            self._lanes.put(lane)

    def _enqueue(self, batch: _native.Batch, lane: _Lane) -> list[torch.Tensor]:
        """Returns the host tensors that will hold the outputs once the stream is done."""
        rows, memory = batch.rows, lane.memory
        usual = (batch.dense_shapes(), batch.feature_shapes()) == self._shapes
        padded = next((size for size in lane.replays if usual and size >= rows), None)
        layout = batch.lay_out(padded or rows)
        needed = layout.bytes + 4 * rows * self._host_width(batch)
        if needed > len(memory.host) or rows * batch.width > len(memory.pooled):
            padded, layout = None, batch.lay_out(rows)
            memory = _Memory.allocate(needed, rows * batch.width, self._device)

        pooled = self._look_up(batch, layout, memory)
        if padded:
            replay = lane.replays[padded]
            replay.graph.replay()
            batch.ran(replay.kernels)
            return replay.outputs
        if not self._dense:
            return list(split_features(batch, _to_host(pooled)))
        ran: list[Kernel] = []
        values = self._views.dense_inputs(batch, layout, memory.device, pooled)
        outputs = [_to_host(output) for output in self._run_dense(values, rows, ran)]
        batch.ran(ran)
        return outputs

    def _look_up(
        self, batch: _native.Batch, layout: _native.BatchLayout, memory: _Memory
    ) -> torch.Tensor:
        rows, width = batch.rows, batch.width
        host, device = memory.host.data_ptr(), memory.device.data_ptr()
        batch.merge(layout, host)
        # Results from host tables follow the batch in the buffer, so one copy uploads both.
        size = layout.bytes + 4 * rows * self._host_width(batch)
        if self._host_features:
            batch.look_up(self._on_host.plan, layout, host, host + layout.bytes, self._threads)
        memory.device[:size].copy_(memory.host[:size], non_blocking=True)
        what = "inputs and host tables' results" if self._host_features else "inputs"
        batch.moved(what, "cpu", str(self._device), size)

        pooled = memory.pooled[: layout.dense_rows * width].view(layout.dense_rows, width)
        if self._lookup_kernels:
            self._on_device.device_plan.lookup(
                rows,
                device + layout.slots,
                device + layout.ids,
                True,
                batch.id_count,
                device + layout.offsets,
                True,
                0 if layout.weights < 0 else device + layout.weights,
                pooled.data_ptr(),
                width,
                torch.cuda.current_stream().cuda_stream,
                False,
                0,
            )
            batch.ran(self._lookup_kernels)
        if self._host_features:
            features = split_features(batch, pooled[:rows])
            targets = [features[index].flatten(1) for index in self._host_features]
            widths = [target.shape[1] for target in targets]
            crossed = memory.device[layout.bytes : size].view(torch.float32).view(rows, sum(widths))
            for target, part in zip(targets, crossed.split_with_sizes(widths, dim=1), strict=True):
                target.copy_(part)
        for begin, end in batch.shared_columns():
            pooled[1:rows, begin:end] = pooled[0, begin:end]
        batch.end_lookup()
        return pooled

    def _host_width(self, batch: _native.Batch) -> int:
        shapes = batch.feature_shapes() if self._host_features else []
        return sum(prod(shapes[index]) for index in self._host_features)

    def _run_dense(self, values: Values, rows: int, ran: list[Kernel]) -> list[torch.Tensor]:
        assert self._dense
        return self._views.outputs(self._dense(values, ran), rows)

    def _capture(
        self, batch: _native.Batch, rows: int, memory: _Memory, pool: "torch.cuda._POOL_HANDLE"
    ) -> _Replay:
        layout = batch.lay_out(rows)
        pooled = self._look_up(batch, layout, memory)
        values = self._views.dense_inputs(batch, layout, memory.device, pooled)
        # Run once first, because libraries such as cuBLAS can't initialize during a capture.
        outputs = [_to_host(output) for output in self._run_dense(values, rows, [])]
        torch.cuda.current_stream().synchronize()

        graph, kernels = torch.cuda.CUDAGraph(), list[Kernel]()
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            for host, result in zip(outputs, self._run_dense(values, rows, kernels), strict=True):
                host.copy_(result, non_blocking=True)
        finally:
            graph.capture_end()
        return _Replay(
            graph,
            outputs,
            [Kernel("cuda_graph", str(self._device), "", "", "", "", "fp32"), *kernels],
        )


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return host.copy_(tensor, non_blocking=True)
