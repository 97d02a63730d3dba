"""Computes ids from a request's inputs, before it is queued, so that they are checked like any."""

import torch

from embserve import _native
from embserve.errors import RequestError, first_line
from embserve.model.graph import ROWS, Graph
from embserve.model.interpreter import Interpreter, Kernel, Values
from embserve.model.manifest import Manifest
from embserve.model.tensors import describe


class IdsStage:
    def __init__(self, manifest: Manifest, graph: Graph, max_ids: int) -> None:
        self._max_ids = max_ids
        self.interpreter = Interpreter.unfused(graph.ids, graph.constants, torch.device("cpu"))
        places = {spec.name: (index, spec) for index, spec in enumerate(manifest.inputs)}
        self._reads = [(ref, *places[ref.name]) for ref in graph.ids.reads("input", "weights")]

    def bind(self, call: _native.Call) -> None:
        values: Values = {ROWS: call.rows}
        for ref, index, spec in self._reads:
            tensor = torch.from_numpy(call.input(index, ref.kind == "weights"))
            if (
                spec.kind != "bag"
                and len(tensor) == 1
                and call.rows * tensor.numel() > self._max_ids
            ):
                raise RequestError(
                    f"ids are computed from {spec.name!r} for each of {call.rows} rows, which is "
                    f"over the limit of {self._max_ids}: split the request",
                    413,
                    "too_large",
                )
            values[ref] = (
                tensor if spec.kind == "bag" else tensor.expand(call.rows, *tensor.shape[1:])
            )
        ran: list[Kernel] = []
        try:
            results = self.interpreter(values, ran)
        except (RuntimeError, IndexError) as error:
            names = ", ".join(repr(ref.name) for ref, _, _ in self._reads)
            raise RequestError(
                f"no ids can be computed from {names}: {first_line(error)}"
            ) from error
        call.ran(ran)
        computed = {name: tensor.contiguous() for name, tensor in results.items()}
        call.bind(describe(computed))
