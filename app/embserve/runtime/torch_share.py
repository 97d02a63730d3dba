"""Measures which of a graph's operations a CPU leaves to torch, and what they cost.

It runs the ids stage and the dense stage on a sample batch. It reads no table, so lookups are not
part of the time.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from embserve import _native
from embserve.compiler.dense.backend.program import Foreign
from embserve.compiler.dense.compiler import DenseCompiler
from embserve.compiler.dense.standalone import CompiledStage, describe_feeds
from embserve.compiler.dry_run import SAMPLE_SIZES, sample_dense_inputs, sample_inputs
from embserve.compiler.interpreter import Values
from embserve.model.parts import Parts
from embserve.runtime.decode.ids_stage import IdsStage

ROWS, LENGTH = 32, SAMPLE_SIZES[-1][1]
_ROUNDS = 5

# The names of the operations that one call of torch runs.
Operations = tuple[str, ...]


def torch_shares(parts: Parts) -> dict[Operations, float]:
    """Returns the share of the time that each kind of call of torch takes, with the largest first.

    The result is empty if the model is wholly native. `parts` must have passed its dry run.
    """
    if not parts.graph:
        return {}
    clock = _Clock()
    dense_inputs = sample_dense_inputs(parts, ROWS, LENGTH)
    stages = [clock.program(DenseCompiler.of_dense_stage(parts), dense_inputs)]
    ids, inputs = IdsStage(parts).whole, sample_inputs(parts.manifest, ROWS, LENGTH)
    if isinstance(ids, CompiledStage):
        stages.append(clock.program(ids.compiler, inputs))
    elif ids and ids.operations:
        stages.append(partial(clock.timed(ids, ids.operations), inputs, []))
    total, spent = min((clock.measure(stages) for _ in range(_ROUNDS)), key=lambda run: run[0])
    return {own: spent[own] / total for own in sorted(spent, key=lambda own: -spent[own])}


class _Clock:
    def __init__(self) -> None:
        self._spent: dict[Operations, float] = defaultdict(float)

    def measure(self, stages: list[Callable[[], object]]) -> tuple[float, dict[Operations, float]]:
        """Returns the seconds that all the stages take, and the seconds of each call of torch."""
        self._spent.clear()
        started = perf_counter()
        for run in stages:
            run()
        return perf_counter() - started, dict(self._spent)

    def timed(self, call: Callable[..., object], operations: Operations) -> Callable[..., None]:
        def run(*arguments: Any) -> None:
            started = perf_counter()
            call(*arguments)
            self._spent[operations] += perf_counter() - started

        return run

    def program(self, compiler: DenseCompiler, inputs: Values) -> Callable[[], object]:
        plan = compiler.plan(compiler.usual_feeds)
        for step in (s for phase in plan.phases for group in phase.groups for s in group.steps):
            if isinstance(foreign := step.operation, Foreign):
                step.operation = foreign._replace(call=self.timed(foreign.call, foreign.operations))
        program, tensors = _native.DenseProgram(plan), [inputs[ref] for ref in compiler.inputs]
        return lambda: program.run(describe_feeds(tensors), ROWS)
