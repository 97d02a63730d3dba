"""Rebuilds what an engine has derived from its weights, while the engine keeps serving."""

from dataclasses import dataclass

from embserve.compiler.dry_run import try_out
from embserve.model.graph import Stage
from embserve.model.origins import CONSTANT, KEYS
from embserve.model.parts import Parts
from embserve.runtime.decode.decoder import Decoder
from embserve.runtime.engine import Engine
from embserve.runtime.runners.base import Runner
from embserve.updates.weights import Weights, named, with_weights


@dataclass(frozen=True)
class Renewal:
    parts: Parts
    decoder: Decoder
    runner: Runner

    @staticmethod
    def of(engine: Engine) -> "Renewal":
        return Renewal(engine.parts, engine.decoder, engine.executor.runner)

    def with_weights(self, weights: Weights) -> "Renewal":
        """Rebuilds only the stages that read these weights."""
        if not weights:
            return self
        parts, constants = with_weights(self.parts, weights), named(weights, CONSTANT)
        if any(own.dtype.kind != "f" for own in constants.values()):
            try_out(parts)  # Whole numbers may be indices or sizes.

        def reads_any(stage: Stage) -> bool:
            return any(ref.name in constants for ref in stage.reads("constant"))

        graph = parts.graph
        changes_ids = bool(named(weights, KEYS) or (graph and reads_any(graph.ids)))
        decoder = self.decoder.renewed(parts) if changes_ids else self.decoder
        runner = self.runner.renewed(parts) if graph and reads_any(graph.dense) else self.runner
        return Renewal(parts, decoder, runner)

    def put_into(self, engine: Engine) -> None:
        engine.parts, engine.decoder, engine.executor.runner = self.parts, self.decoder, self.runner
