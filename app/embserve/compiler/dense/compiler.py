"""Compiles a model's dense stage, for one choice of shared inputs and a range of lengths."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch

from embserve import _native
from embserve.compiler.dense.backend import program
from embserve.compiler.dense.backend.packing import Packer
from embserve.compiler.dense.backend.steps import Steps
from embserve.compiler.dense.backend.tiles import plan_phases
from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.values import Scope
from embserve.compiler.dense.lowering.foreign import Samples
from embserve.compiler.dense.lowering.graph import as_output, input_tensor, lower
from embserve.compiler.dense.passes.demand import compute_on_demand
from embserve.compiler.dense.passes.fuse import fuse
from embserve.compiler.dense.passes.hoist import hoist
from embserve.compiler.dense.passes.masks import skip_masked
from embserve.compiler.dense.precision import FP32, Precision
from embserve.compiler.dry_run import SAMPLE_SIZES, sample_dense_inputs
from embserve.compiler.interpreter import Values
from embserve.compiler.simplify import Constants, simplify
from embserve.model.graph import Ref, Stage
from embserve.model.parts import Parts
from embserve.model.tensors import DATATYPES


class Feed(NamedTuple):
    """What a batch holds for one of a program's inputs."""

    row_shape: Sequence[int]
    shared: bool


class DenseCompiler:
    """Any thread may use a compiler. Its programs share their weights."""

    def __init__(
        self,
        stage: Stage,
        constants: Constants,
        inputs: Sequence[Ref],
        sample: Callable[[int, int], Values],
        packer: Packer,
    ) -> None:
        """`sample(rows, length)` returns the stage's inputs, with all the rows alike."""
        self.inputs, self.packer = inputs, packer
        short, long = (sample(*sizes) for sizes in SAMPLE_SIZES)
        self.usual_feeds = [Feed(long[ref].shape[1:], False) for ref in self.inputs]
        self._dtypes = [long[ref].dtype for ref in self.inputs]
        self._short_shapes = [short[ref].shape[1:] for ref in self.inputs]
        self.stage, self.constants = simplify(stage, constants, short)
        self._samples = Samples(self.stage, self.constants, sample)

    @classmethod
    def of_dense_stage(cls, parts: Parts, precision: Precision = FP32) -> Self:
        """The inputs are in the order in which a batch holds them."""
        assert parts.graph
        inputs = [Ref("input", spec.name) for spec in parts.dense_inputs]
        inputs += [Ref("feature", feature.name) for feature in parts.manifest.features]
        sample = partial(sample_dense_inputs, parts)
        return cls(parts.graph.dense, parts.graph.constants, inputs, sample, Packer(precision))

    def compile(self, feeds: Sequence[Feed], *, exact: bool = False) -> _native.DenseProgram:
        return _native.DenseProgram(self.plan(feeds, exact=exact))

    @torch.inference_mode()
    def plan(self, feeds: Sequence[Feed], *, exact: bool = False) -> program.Program:
        """Returns a program for these feeds. Unless it is `exact`, it also serves other lengths."""
        build, inputs = Builder(), {}
        for index, (ref, feed) in enumerate(zip(self.inputs, feeds, strict=True)):
            seen = self._short_shapes[index], self.usual_feeds[index].row_shape
            shape = tuple(
                size if exact or not size or size == short == long else build.symbols.length(size)
                for size, short, long in zip(feed.row_shape, *seen, strict=True)
            )
            scope = Scope.REQUEST if feed.shared else Scope.ROW
            inputs[ref] = input_tensor(build, index, shape, self._dtypes[index], scope)
        outputs = lower(build, self.stage, self.constants, self._samples, inputs)

        roots = [as_output(index, tensor) for index, tensor in enumerate(outputs)]
        roots = hoist(build, compute_on_demand(build, roots), self.packer.precision)
        roots = fuse(build, skip_masked(build, roots))
        steps = Steps(roots, build.symbols, self.packer)
        return program.Program(
            inputs=[
                (inputs[r].shape[1:], f.shared) for r, f in zip(self.inputs, feeds, strict=True)
            ],
            outputs=[(DATATYPES[tensor.dtype], tensor.shape[1:]) for tensor in outputs],
            weights=steps.weights,
            buffers=steps.buffers,
            phases=plan_phases(steps.steps, build.symbols),
            symbol_count=len(build.symbols.hints),
            guards=list(build.symbols.guards),
            calls_torch=any(isinstance(step.operation, program.Foreign) for step in steps.steps),
        )
