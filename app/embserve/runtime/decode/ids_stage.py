"""Computes ids from a request's inputs before it is queued, so they are checked like sent ids."""

import torch

from embserve import _native
from embserve.compiler.dry_run import SAMPLE_SIZES, sample_ids_stage
from embserve.compiler.id_recipes import Folded, cast_inputs, fold_ids
from embserve.compiler.interpreter import Interpreter, Kernel, Values
from embserve.errors import ErrorKind, RequestError, first_line
from embserve.model.graph import ROWS, Ref, Stage
from embserve.model.manifest import TORCH_TYPES
from embserve.model.parts import Parts
from embserve.model.tensors import describe


class IdsStage:
    """Splits the ids stage into native recipes (`features`) and nodes that `bind` runs (`left`)."""

    def __init__(self, parts: Parts) -> None:
        manifest, graph = parts.manifest, parts.graph
        self.features = {f.name: Folded(Ref("input", f.ids), None) for f in manifest.features}
        self.left = Stage([], {})
        if not graph or not graph.ids.outputs:
            return
        samples = [sample_ids_stage(parts, rows, length) for rows, length in SAMPLE_SIZES]
        self.features = fold_ids(manifest, graph.ids, samples)
        weights = [f.weights for f in manifest.features if f.weights in graph.ids.outputs]
        needed = [own.source for own in self.features.values() if own.source.kind != "input"]
        needed += [graph.ids.outputs[name] for name in weights if name]
        self.left = Stage(graph.ids.nodes, {ref.name: ref for ref in needed}).pruned()

        self._interpreter = Interpreter.unfused(self.left, graph.constants)
        places = {spec.name: (index, spec) for index, spec in enumerate(manifest.inputs)}
        self._reads = [(ref, *places[ref.name]) for ref in self.left.reads("input", "weights")]
        self._behind = self.left.inputs_behind()
        self._has_rows = {
            name
            for name, ref in self.left.outputs.items()
            if all(sample[ref].shape[:1] == (sample[ROWS],) for sample in samples)
        }
        self._float_ids = [
            (origin.name, columns)
            for origin, columns in cast_inputs(self.left)
            if TORCH_TYPES[places[origin.name][1].datatype].is_floating_point
        ]

    def bind(self, call: _native.Call, max_ids: int) -> None:
        values: Values = {ROWS: call.rows}
        shared = set()
        for ref, index, spec in self._reads:
            tensor = values[ref] = torch.from_numpy(call.input(index, ref.kind == "weights"))
            if spec.kind == "bag" or len(tensor) == call.rows:
                continue
            if call.rows * tensor.numel() > max_ids:
                raise RequestError(
                    f"ids are computed from {spec.name!r} for each of {call.rows} rows, which is "
                    f"over the limit of {max_ids}: split the request",
                    ErrorKind.TOO_LARGE,
                )
            shared.add(spec.name)
            values[ref] = tensor.expand(call.rows, *tensor.shape[1:])
        ran: list[Kernel] = []
        try:
            values = self._interpreter.evaluate(values, ran)
        except (RuntimeError, IndexError) as error:
            names = ", ".join(repr(ref.name) for ref, _, _ in self._reads)
            raise RequestError(
                f"no ids can be computed from {names}: {first_line(error)}"
            ) from error
        for name, columns in self._float_ids:
            _require_exact(name, values[columns])
        call.ran(ran)
        computed = {name: values[ref] for name, ref in self.left.outputs.items()}
        for name, tensor in computed.items():
            same_for_all = name in self._has_rows and set() < self._behind[name] <= shared
            computed[name] = (tensor[:1] if same_for_all else tensor).contiguous()
        call.bind(describe(computed))


def _require_exact(name: str, ids: torch.Tensor) -> None:
    limit = int(2 / torch.finfo(ids.dtype).eps)
    if (wrong := (ids != ids.trunc()) | (ids.abs() >= limit)).any():
        raise RequestError(
            f"input {name!r} holds {float(ids[wrong][0])} where an id belongs: "
            f"ids must be whole and below {limit}"
        )
