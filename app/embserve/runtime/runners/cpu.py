"""Runs batches on the CPU, each as one native call."""

from collections import deque
from typing import Self

import torch

from embserve import _native
from embserve.compiler.dense.compiler import DenseCompiler, Feed
from embserve.compiler.dense.lowering.foreign import ShapeSurprise
from embserve.compiler.dense.precision import FP32, Precision
from embserve.model.parts import Parts
from embserve.tables.lookup import Lookup

# Callers choose their lengths and shared inputs, so only the latest programs are compiled ahead.
_MOST_RENEWED_PROGRAMS = 16


class CpuRunner:
    repeats_shared_rows = False

    def __init__(self, parts: Parts, threads: int, precision: Precision = FP32) -> None:
        self._threads, self.precision = threads, precision
        self._compiled = deque[tuple[list[Feed], bool]](maxlen=_MOST_RENEWED_PROGRAMS)
        self._lookup = Lookup(parts.features, torch.device("cpu"))
        usual = None
        self.int8_layers = frozenset[str]()
        if parts.graph:
            self._compiler = DenseCompiler.of_dense_stage(parts, precision)
            usual = self._compiler.compile(self._compiler.usual_feeds)
            self.int8_layers = frozenset(self._compiler.packer.int8_layers)
        remote = parts.remote.lookup if parts.remote else None
        self._pipeline = _native.Pipeline(self._lookup.plan, usual, remote)
        # A batch that fails there runs again here, which would double the wait for a lost shard.
        self.native = None if remote else self._pipeline

    def run(self, batch: _native.Batch) -> list[int]:
        try:
            ended = self._pipeline.run(batch, self._threads)
            if ended is None:
                ended = self._pipeline.run(batch, self._threads, self._compile(batch, exact=False))
        except ShapeSurprise:
            ended = self._pipeline.run(batch, self._threads, self._compile(batch, exact=True))
        assert ended is not None
        return ended

    def renewed(self, parts: Parts, precision: Precision | None = None) -> Self:
        runner = type(self)(parts, self._threads, precision or self.precision)
        for feeds, exact in self._compiled.copy():
            runner._add_program(feeds, exact)
        return runner

    def _compile(self, batch: _native.Batch, exact: bool) -> _native.DenseProgram:
        """Serves the first batch with other shared inputs, or with lengths that no program fits."""
        return self._add_program([Feed(*feed) for feed in batch.feeds()], exact)

    def _add_program(self, feeds: list[Feed], exact: bool) -> _native.DenseProgram:
        program = self._compiler.compile(feeds, exact=exact)
        self._pipeline.add(program)
        self._compiled.append((feeds, exact))
        return program
