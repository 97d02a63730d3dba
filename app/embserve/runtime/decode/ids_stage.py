"""Computes ids from a request's inputs before it is queued, so they are checked like sent ids."""

from functools import lru_cache, partial
from typing import NamedTuple

import torch

from embserve import _native
from embserve.compiler.dense.backend.packing import Packer
from embserve.compiler.dense.compiler import DenseCompiler
from embserve.compiler.dense.precision import FP32
from embserve.compiler.dense.standalone import CompiledStage
from embserve.compiler.dry_run import SAMPLE_SIZES, sample_ids_stage, sample_inputs
from embserve.compiler.id_recipes import Folded, cast_inputs, fold_ids
from embserve.compiler.interpreter import Interpreter, Kernel, Values
from embserve.errors import BadIndexError, ErrorKind, RequestError, failure_of, first_line
from embserve.model.graph import ROWS, Ref, Stage
from embserve.model.manifest import TORCH_TYPES
from embserve.model.parts import Parts
from embserve.model.tensors import describe

# Callers choose which inputs they share, and each choice may split the stage in another way.
_MOST_PARTS = 64


class _Part(NamedTuple):
    """Computes some of the stage's outputs: those that a request's rows share, or the others."""

    run: Interpreter | CompiledStage
    inputs: set[str]  # The inputs whose values it reads.
    float_ids: dict[str, str]  # The further outputs that are cast to ids, each with its input.


class IdsStage:
    """Splits the ids stage into native recipes (`features`) and nodes that `bind` runs (`left`)."""

    def __init__(self, parts: Parts) -> None:
        manifest, graph = parts.manifest, parts.graph
        self.features = {f.name: Folded(Ref("input", f.ids), None) for f in manifest.features}
        self.left = Stage([], {})
        self.whole: Interpreter | CompiledStage | None = None  # Runs all of `left`.
        self.program: _native.IdsProgram | None = None  # Does the same in one native call.
        if not graph or not graph.ids.outputs:
            return
        samples = [sample_ids_stage(parts, rows, length) for rows, length in SAMPLE_SIZES]
        self.features = fold_ids(manifest, graph.ids, samples)
        weights = [f.weights for f in manifest.features if f.weights in graph.ids.outputs]
        needed = [own.source for own in self.features.values() if own.source.kind != "input"]
        needed += [graph.ids.outputs[name] for name in weights if name]
        self.left = Stage(graph.ids.nodes, {ref.name: ref for ref in needed}).pruned()

        self._constants = graph.constants
        self._places = {
            spec.name: (index, spec) for index, spec in enumerate(manifest.graph_inputs)
        }
        self._reads = self.left.reads("input", "weights")
        self._sample, self._packer = partial(sample_inputs, manifest), Packer(FP32)
        self._with_rows = {
            ref
            for ref, value in samples[0].items()
            if torch.is_tensor(value) and all(s[ref].shape[:1] == (s[ROWS],) for s in samples)
        }
        # For each output that has rows, the inputs that must be shared for it to be shared.
        self._behind = {
            name: behind
            for name, behind in self.left.inputs_behind().items()
            if behind and self.left.outputs[name] in self._with_rows
        }
        self._part = lru_cache(_MOST_PARTS)(self._make_part)
        self.whole, _, float_ids = self._part(frozenset(self.left.outputs))
        if isinstance(self.whole, CompiledStage) and self.whole.native and not float_ids:
            indices = [self._places[ref.name][0] for ref in self.whole.compiler.inputs]
            self.program = _native.IdsProgram(self.whole.native, indices)

    def bind(self, call: _native.Call, max_ids: int) -> None:
        try:
            if not (self.program and self.program.bind(call)):
                self._bind_in_parts(call, max_ids)
        except BadIndexError as error:
            raise self._refusal(error) from error
        except RuntimeError as error:
            raise failure_of(error, f"computing ids failed: {first_line(error)}") from error

    def _bind_in_parts(self, call: _native.Call, max_ids: int) -> None:
        given, shared = {}, set()
        for ref in self._reads:
            index, spec = self._places[ref.name]
            given[ref] = torch.from_numpy(call.input(index, ref.kind == "weights"))
            if spec.kind != "bag" and len(given[ref]) != call.rows:
                shared.add(ref.name)
        once = frozenset(name for name, behind in self._behind.items() if behind <= shared)
        computed: dict[str, torch.Tensor] = {}
        if once and call.rows:
            firsts = {ref: tensor[:1] for ref, tensor in given.items()}
            computed = self._run(self._part(once), firsts | {ROWS: 1}, call)
        part = self._part(frozenset(self.left.outputs.keys() - computed.keys()))
        for name in shared:
            row = given[Ref("input", name)]
            if name in part.inputs and call.rows * row.numel() > max_ids:
                raise RequestError(
                    f"ids are computed from {name!r} for each of {call.rows} rows, which is "
                    f"over the limit of {max_ids}: split the request",
                    ErrorKind.TOO_LARGE,
                )
            given[Ref("input", name)] = row.expand(call.rows, *row.shape[1:])
        computed |= self._run(part, given | {ROWS: call.rows}, call)
        computed = {name: computed[name].contiguous() for name in self.left.outputs}
        call.bind(describe(computed))

    def _make_part(self, names: frozenset[str]) -> _Part:
        wanted = {name: ref for name, ref in self.left.outputs.items() if name in names}
        stage = Stage(self.left.nodes, wanted).pruned()
        casts = {
            f"cast {index}": (origin.name, columns)
            for index, (origin, columns) in enumerate(cast_inputs(stage))
            if TORCH_TYPES[self._places[origin.name][1].datatype].is_floating_point
        }
        outputs = stage.outputs | {key: columns for key, (_, columns) in casts.items()}
        return _Part(
            self._runner_for(Stage(stage.nodes, outputs)),
            set().union(*stage.inputs_behind().values()),
            {key: name for key, (name, _) in casts.items()},
        )

    def _runner_for(self, stage: Stage) -> Interpreter | CompiledStage:
        """Native programs work on rows, so a stage that reads a bag's flat ids runs in torch."""
        inputs, results = stage.reads("input", "weights"), stage.outputs.values()
        reads_bags = any(
            r.kind == "weights" or self._places[r.name][1].kind == "bag" for r in inputs
        )
        if not inputs or reads_bags or not self._with_rows.issuperset(results):
            return Interpreter(stage, self._constants)
        compiler = DenseCompiler(stage, self._constants, inputs, self._sample, self._packer)
        return CompiledStage(compiler)

    def _run(self, part: _Part, values: Values, call: _native.Call) -> dict[str, torch.Tensor]:
        ran: list[Kernel] = []
        try:
            results = part.run(values, ran)
        except (RuntimeError, IndexError) as error:
            raise self._refusal(error) from error
        for key, name in part.float_ids.items():
            _require_exact(name, results.pop(key))
        call.ran(ran)
        return results

    def _refusal(self, error: Exception) -> RequestError:
        names = ", ".join(repr(ref.name) for ref in self._reads)
        return RequestError(f"no ids can be computed from {names}: {first_line(error)}")


def _require_exact(name: str, ids: torch.Tensor) -> None:
    limit = int(2 / torch.finfo(ids.dtype).eps)
    if (wrong := (ids != ids.trunc()) | (ids.abs() >= limit)).any():
        raise RequestError(
            f"input {name!r} holds {float(ids[wrong][0])} where an id belongs: "
            f"ids must be whole and below {limit}"
        )
