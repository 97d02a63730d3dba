"""Chooses which of a version's layers run in int8, and bounds how far its answers drift from fp32.

The choice depends only on the stored version: on its weights, its recorded cases, and a made-up
batch from a fixed seed. It is made before any update is applied, so a replica that starts later
makes the same choice.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from embserve.compiler.dense.precision import FP32, Precision
from embserve.errors import ModelError
from embserve.model.parts import Parts
from embserve.model.sample_requests import sample_request
from embserve.runtime.drift import DriftMeter, Request
from embserve.runtime.engine import Engine
from embserve.runtime.runners.base import Runner
from embserve.runtime.runners.cpu import CpuRunner

MOST_DRIFT_OF_A_LAYER = 0.03
MOST_DRIFT = 0.06
# A version may have recorded only a few rows, which alone could miss a lossy layer.
_MADE_UP_ROWS = 16
_log = logging.getLogger("embserve.model")


def switch_to_int8(engine: Engine, cases: Sequence[Request]) -> None:
    """Takes an engine that runs in fp32 and isn't serving yet. Raises ModelError past the bound."""
    exact, parts = engine.executor.runner, engine.parts
    assert isinstance(exact, CpuRunner)
    about = {"model": engine.name, "version": engine.version}
    samples = [sample_request(engine.manifest, _MADE_UP_ROWS, filler=own) for own in (1, 0)]
    made_up = [partial(Engine.infer, tensors=own) for own in samples]
    meter = DriftMeter(engine.name, engine.version, parts, exact, [*cases, *made_up])
    batch: Sequence[Request] = [own for own in made_up if own in meter.expected][:1]
    cases = [own for own in cases if own in meter.expected]
    if not (cases or batch):
        reason = "the version has no recorded cases, and no made-up input suits it"
        _log.warning("the dense layers run in fp32, not int8: %s", reason, extra=about)
        return

    runner = exact.renewed(parts, Precision("int8"))
    layers = runner.int8_layers

    def is_close(group: Sequence[str]) -> bool:
        others = layers.difference(group)
        trial = exact.renewed(parts, Precision("int8", others)) if others else runner
        return all(meter.drift(trial, own) <= MOST_DRIFT_OF_A_LAYER for own in (cases, batch))

    if lossy := _lossy_among(sorted(layers), is_close):
        runner = exact.renewed(parts, Precision("int8", lossy))
    count = len(layers - lossy)
    drift = meter.drift(runner, cases or batch) if count else 0.0
    where = "its recorded cases" if cases else "a made-up batch"
    if drift > MOST_DRIFT:
        raise ModelError(
            f"in int8 its answers drift by {drift:.1%} on {where}, and the bound is "
            f"{MOST_DRIFT:.0%}: set --dense-dtype to fp32 or bf16"
        )
    found = {
        "int8_layers": count,
        "lossy_layers": ", ".join(sorted(lossy)),
        "drift": drift,
    }
    _log.info(
        f"int8 runs {count} of the model's layers, and its answers drift by {drift:.2%} on {where}",
        extra=about | found,
    )
    if count:
        engine.executor.runner = runner
        guard = _PushGuard(engine.name, engine.version, runner.precision, cases or batch)
        engine.reweigh = guard.runner_for


def _lossy_among(group: Sequence[str], is_close: Callable[[Sequence[str]], bool]) -> frozenset[str]:
    """Halves a group of layers only if it drifts as a whole, so that most models need one trial."""
    if not group or is_close(group):
        return frozenset()
    if not (half := len(group) // 2):
        return frozenset(group)
    return _lossy_among(group[:half], is_close) | _lossy_among(group[half:], is_close)


@dataclass(frozen=True)
class _PushGuard:
    """A push can't be refused, since later updates build on it. It runs in fp32 instead."""

    name: str
    version: str
    precision: Precision
    requests: Sequence[Request]

    def runner_for(self, old: Runner, parts: Parts) -> Runner:
        """The recorded answers are stale after a push, so the new weights in fp32 replace them."""
        assert isinstance(old, CpuRunner)
        exact, runner = old.renewed(parts, FP32), old.renewed(parts, self.precision)
        meter = DriftMeter(self.name, self.version, parts, exact, self.requests)
        if (drift := meter.drift(runner, [*meter.expected])) <= MOST_DRIFT:
            return runner
        _log.warning(
            f"the pushed weights run in fp32, because in int8 their answers drift by {drift:.1%}, "
            f"and the bound is {MOST_DRIFT:.0%}",
            extra={"model": self.name, "version": self.version},
        )
        return exact
