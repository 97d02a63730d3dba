"""Defines an exported model in embserve's own graph nodes, before it is cut into stages."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Node, Ref, Stage, substitute

HALF_TYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Lowered:
    """A whole model as graph nodes. Casts to half precision are widened to fp32."""

    nodes: list[Node]
    outputs: list[Ref]
    constants: dict[str, torch.Tensor]
    # Export's record of each input and node, usually a tensor with symbolic sizes and no data.
    traced: dict[Ref, Any]
    # Holds every node's function, even if the server doesn't allow the operation.
    functions: dict[Ref, Callable[..., Any]]
    # Quotes the user's line that made each node, as text to put at the end of an error's message.
    lines: dict[Ref, str]
    # Maps each constant that the import computed to the weights that it was computed from.
    sources: dict[str, set[str]] = field(default_factory=dict)
    # Computes those constants, each as an output of its own name.
    folded: Stage = field(default_factory=lambda: Stage([], {}))
    # The weights from which the import computed plain numbers, as `.item()` does.
    read_as_numbers: set[str] = field(default_factory=set)
    # The module's own tensor behind each weight.
    held: dict[str, torch.Tensor] = field(default_factory=dict)
    # The `norm_type` and the `max_norm` to which a table's rows have been rescaled.
    renorms: dict[str, tuple[float, float]] = field(default_factory=dict)

    def pruned(self) -> "Lowered":
        stage = Stage(self.nodes, {str(index): ref for index, ref in enumerate(self.outputs)})
        return replace(self, nodes=stage.pruned().nodes)

    def line(self, ref: Ref) -> str:
        return self.lines.get(ref, "")

    def inputs_behind(self, ref: Ref) -> list[Ref]:
        """Returns the inputs whose values, and not just sizes, reach `ref`."""
        nodes = [node for node in self.nodes if node.family not in allowed_ops.SIZES]
        return Stage(nodes, {"": ref}).pruned().reads("input")

    def evaluate(self, ref: Ref, values: dict[Ref, Any]) -> Any:
        """Computes `ref`. `values` must hold the inputs, and caches every intermediate result."""

        def fetch(read: Ref) -> Any:
            if read == DEVICE:
                return torch.device("cpu")
            if read not in values and read.kind == "constant":
                return self.constants[read.name]
            return values[read]

        for node in Stage([n for n in self.nodes if n.ref not in values], {"": ref}).pruned().nodes:
            kwargs = {key: substitute(value, fetch) for key, value in node.kwargs.items()}
            # Strides may differ from those at export. Then `view` fails, while `reshape` copies.
            is_view = node.op in ("aten.view.default", "aten._unsafe_view.default")
            function = torch.reshape if is_view else self.functions[node.ref]
            values[node.ref] = function(*substitute(node.args, fetch), **kwargs)
        return fetch(ref)

    def run(self, inputs: dict[Ref, Any]) -> list[torch.Tensor]:
        """Computes the outputs as the server would: on the host, with no half precision."""
        given = {Ref("constant", name): own for name, own in self.constants.items()} | inputs
        values = {ref: widened(v.cpu()) if torch.is_tensor(v) else v for ref, v in given.items()}
        with torch.no_grad():
            return [self.evaluate(ref, values) for ref in self.outputs]


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF_TYPES else tensor
