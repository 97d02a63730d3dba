"""One loaded version, which both the server and `Model.infer` use. `build.py` creates it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from embserve import _native
from embserve.compiler.dense.precision import DenseDtype
from embserve.model.manifest import Manifest
from embserve.model.parts import Parts
from embserve.model.tensors import Staged
from embserve.runtime.decode.decoder import Decoder
from embserve.runtime.executor import Executor
from embserve.runtime.health import Health
from embserve.runtime.runners.base import Runner

# Takes a runner and parts with new dense weights, and returns the runner for those.
Reweigh = Callable[[Runner, Parts], Runner]


@dataclass(eq=False)
class Engine:
    """Any thread may use an engine. Only its updater changes it, while every queue is paused."""

    name: str
    version: str
    parts: Parts
    device: torch.device
    dense_dtype: DenseDtype  # That in which the recorded cases are checked, so never int8.
    decoder: Decoder
    executor: Executor
    health: Health
    reweigh: Reweigh | None = None  # If it is set, it replaces `Runner.renewed` for a push.

    @property
    def manifest(self) -> Manifest:
        return self.parts.manifest

    @property
    def stats(self) -> _native.ModelStats:
        return self.decoder.stats

    def infer(self, tensors: Mapping[str, Staged]) -> dict[str, torch.Tensor]:
        """Runs a request on this thread. Its inputs are ids and scaled numbers, not raw values."""
        return self.run_here(self.decoder.accept(tensors))

    def run_here(self, call: _native.Call) -> dict[str, torch.Tensor]:
        """Runs a decoded request on this thread, and returns its outputs by name."""
        self.executor.run_alone(call)
        outputs = zip(self.manifest.outputs, call.take_outputs(), strict=True)
        return {output.name: torch.from_numpy(array) for output, array in outputs}

    def check_health(self) -> None:
        self.health.check(self.infer)
