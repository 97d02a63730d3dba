"""Runs batches on the CPU, in one native call if the whole dense stage could be fused."""

from functools import lru_cache, partial

import torch

from embserve import _native
from embserve.compiler.dense.fusion import fuse
from embserve.compiler.dense.native_step import NativeStep
from embserve.compiler.dense.precision import DenseDtype
from embserve.compiler.dense.shared_rows import with_shared_rows
from embserve.compiler.dry_run import SAMPLE_SIZES, sample_dense_inputs
from embserve.compiler.interpreter import Interpreter, Kernel
from embserve.compiler.shapes import find_shapes
from embserve.compiler.simplify import simplify
from embserve.model.graph import Ref
from embserve.model.parts import Parts
from embserve.model.tensors import describe_rows
from embserve.runtime.runners.base import BatchViews
from embserve.tables.lookup import Lookup

# Each set of shared inputs needs its own interpreter. Callers choose the sets, so limit the cache.
_MOST_WAYS_OF_SHARING = 32


class CpuRunner:
    def __init__(self, parts: Parts, threads: int, dense_dtype: DenseDtype = "fp32") -> None:
        self._threads = threads
        self._lookup = Lookup(parts.features, torch.device("cpu"))
        self._remote = parts.remote.lookup if parts.remote else None
        self._views = BatchViews(parts)
        self.dense: Interpreter | None = None
        if parts.graph:
            samples = [sample_dense_inputs(parts, rows, length) for rows, length in SAMPLE_SIZES]
            stage, constants = simplify(parts.graph.dense, parts.graph.constants, samples[0])
            shapes = find_shapes(stage, constants, samples)
            self.dense = fuse(stage, constants, shapes, dense_dtype, threads)
            self._dense_sharing = lru_cache(_MOST_WAYS_OF_SHARING)(
                partial(with_shared_rows, self.dense, shapes)
            )
        self._pipeline = self._as_one_call(parts)
        self.brief_work = self._pipeline.brief_work() if self._pipeline else (0, 0)

    def run(self, batch: _native.Batch) -> list[int]:
        if self._pipeline:
            return self._pipeline.run(batch, self._threads)
        assert self.dense
        layout = batch.lay_out(batch.rows, repeat_shared=False)
        merged = torch.empty(layout.bytes, dtype=torch.uint8, device="cpu")
        pooled = torch.empty(batch.rows, batch.width, dtype=torch.float32, device="cpu")
        batch.merge(layout, merged.data_ptr())
        memory = merged.data_ptr(), pooled.data_ptr()
        batch.look_up(self._lookup.plan, layout, *memory, self._threads, self._remote)
        ran: list[Kernel] = []
        shared = self._views.shared(batch)
        dense = self._dense_sharing(shared) if shared else self.dense
        results = dense(self._views.dense_inputs(batch, layout, merged, pooled, shared), ran)
        outputs = self._views.outputs(results, batch.rows)
        batch.ran(ran)
        batch.end_dense()
        return batch.finish([describe_rows(output) for output in outputs])

    def _as_one_call(self, parts: Parts) -> _native.Pipeline | None:
        """Returns a pipeline that runs a batch without the GIL, or None if torch is needed."""
        if not self.dense:
            return _native.Pipeline(self._lookup.plan, None, [], self._remote)
        match self.dense.steps:
            case [NativeStep(fused=fused)] if fused.outputs == list(self.dense.outputs.values()):
                feeds = {Ref("input", i.name): (False, n) for n, i in enumerate(parts.dense_inputs)}
                for index, feature in enumerate(parts.manifest.features):
                    feeds[Ref("feature", feature.name)] = True, index
                return _native.Pipeline(
                    self._lookup.plan, fused.graph, [feeds[r] for r in fused.inputs], self._remote
                )
        return None
