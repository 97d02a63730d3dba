"""Rebuilds what an engine has derived from its weights, while the engine keeps serving."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from embserve.compiler.dry_run import try_out
from embserve.model.graph import Stage
from embserve.model.parts import Parts
from embserve.model.table_product import TABLE_CONSTANT
from embserve.runtime.decode.decoder import Decoder
from embserve.runtime.engine import Engine, Reweigh
from embserve.runtime.runners.base import Runner

T = TypeVar("T")


@dataclass(frozen=True)
class Renewal:
    parts: Parts
    decoder: Decoder
    runner: Runner
    reweigh: Reweigh | None

    @staticmethod
    def of(engine: Engine) -> "Renewal":
        return Renewal(engine.parts, engine.decoder, engine.executor.runner, engine.reweigh)

    def changed_to(self, parts: Parts) -> "Renewal":
        """Rebuilds only what reads the weights, vocabularies or tables that are new."""
        old, graph = self.parts, parts.graph
        if parts is old:
            return self
        constants = _replaced(old.graph.constants, graph.constants) if old.graph and graph else {}
        constants.pop(TABLE_CONSTANT, None)
        if not all(own.is_floating_point() for own in constants.values()):
            try_out(parts)  # Whole numbers may be indices or sizes.

        def reads_any(stage: Stage) -> bool:
            return any(ref.name in constants for ref in stage.reads("constant"))

        changes_ids = (
            parts.manifest.tables != old.manifest.tables
            or _replaced(old.vocabularies, parts.vocabularies)
            or (graph and reads_any(graph.ids))
        )
        changes_dense = graph and reads_any(graph.dense)
        changes_runs = (
            _replaced(old.tables, parts.tables)
            or _replaced(old.host_copies, parts.host_copies)
            or changes_dense
        )
        decoder = self.decoder.renewed(parts) if changes_ids else self.decoder
        if changes_dense and self.reweigh:
            runner = self.reweigh(self.runner, parts)
        else:
            runner = self.runner.renewed(parts) if changes_runs else self.runner
        return Renewal(parts, decoder, runner, self.reweigh)

    def put_into(self, engine: Engine) -> None:
        engine.parts, engine.decoder, engine.executor.runner = self.parts, self.decoder, self.runner


def _replaced(old: Mapping[str, T], new: Mapping[str, T]) -> dict[str, T]:
    return {name: own for name, own in new.items() if own is not old.get(name)}
