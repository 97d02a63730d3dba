"""Runs a stored model on a few rows, and checks each operation before torch runs it.

Torch trusts its arguments. One wrong number in a manifest or a graph could ask it for any amount of
memory, or crash it, and that would end the server with every other model in it.
"""

from collections.abc import Iterable
from typing import Any

import torch

from embserve.compiler.interpreter import Interpreter, TorchStep, Values
from embserve.compiler.result_sizes import count, estimate
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, ROWS, Node, Ref, Stage, find_all, substitute
from embserve.model.manifest import TORCH_TYPES, Manifest
from embserve.model.parts import Parts
from embserve.model.sample_requests import sample_shape
from embserve.model.table_product import TABLE_PRODUCT

# The rows and the free size of each sample batch from which the compiler infers shapes. They are
# chosen so that a size computed from one number is unlikely to equal the other in both batches.
SAMPLE_SIZES = [(3, 4), (7, 6)]
# The dry run's batch must be at least as large as any other sample batch that a load runs.
_ROWS, _LENGTH = 7, 6
# The budget, before an allowance for constants. A batch of 512 rows would then take over 30 GiB.
_MOST_ELEMENTS = 1 << 27
# Torch also accepts an integer for these types, and uses it as an index without a bounds check.
_ENUMS = {
    "ScalarType": torch.dtype,
    "Layout": torch.layout,
    "MemoryFormat": torch.memory_format,
    "Device": torch.device,
}


class _Budget:
    def __init__(self, elements: int) -> None:
        self._left = elements

    def require(self, what: str, elements: float) -> None:
        if not elements <= self._left:
            raise ModelError(f"{what} takes too much memory for {_ROWS} rows: check its sizes")

    def spend(self, what: str, elements: int) -> None:
        self.require(what, elements)
        self._left -= elements


def try_out(parts: Parts) -> None:
    manifest, graph = parts.manifest, parts.graph
    constants = graph.constants if graph else {}
    budget = _Budget(_MOST_ELEMENTS + 4 * sum(tensor.numel() for tensor in constants.values()))
    for spec in manifest.graph_inputs:
        budget.spend(f"input {spec.name!r}", count(sample_shape(spec, _ROWS, _LENGTH)))
    if not graph:
        return
    values = sample_inputs(manifest, _ROWS, _LENGTH)
    values |= {Ref("constant", name): tensor for name, tensor in constants.items()}
    values[DEVICE] = torch.device("cpu")
    features = feature_shapes(manifest, values, _run(graph.ids, values, budget))
    for ref, shape in features.items():
        budget.spend(f"feature {ref.name!r}", count(shape))
        values[ref] = torch.ones(shape, dtype=torch.float32)
    _run(graph.dense, values, budget)


def sample_ids_stage(parts: Parts, rows: int, length: int) -> Values:
    """Returns every value of the ids stage for a dummy batch. Only the shapes are meaningful."""
    assert parts.graph
    stage = Interpreter(parts.graph.ids, parts.graph.constants)
    return stage.evaluate(sample_inputs(parts.manifest, rows, length))


def sample_dense_inputs(parts: Parts, rows: int, length: int) -> Values:
    """Returns the dense stage's inputs for a dummy batch. Only the shapes are meaningful."""
    assert parts.graph
    values = sample_inputs(parts.manifest, rows, length)
    known = sample_ids_stage(parts, rows, length)
    ids = {name: known[ref] for name, ref in parts.graph.ids.outputs.items()}
    shapes = feature_shapes(parts.manifest, values, ids)
    return values | {ref: torch.ones(shape, dtype=torch.float32) for ref, shape in shapes.items()}


def sample_inputs(manifest: Manifest, rows: int, length: int) -> Values:
    values: Values = {ROWS: rows}
    for spec in manifest.graph_inputs:
        ones = torch.ones(sample_shape(spec, rows, length), dtype=TORCH_TYPES[spec.datatype])
        values[Ref("input", spec.name)] = ones.flatten() if spec.kind == "bag" else ones
        values[Ref("weights", spec.name)] = torch.ones(ones.numel(), dtype=torch.float32)
    return values


def feature_shapes(
    manifest: Manifest, inputs: Values, computed: dict[str, torch.Tensor]
) -> dict[Ref, tuple[int, ...]]:
    """Returns the shape of each feature's embeddings. `computed` holds the ids stage's outputs."""
    ids = computed | {ref.name: tensor for ref, tensor in inputs.items() if ref.kind == "input"}
    shapes = {}
    for feature in manifest.features:
        leading = ids[feature.ids].shape if feature.pooling == "none" else (inputs[ROWS],)
        shapes[Ref("feature", feature.name)] = *leading, manifest.table_of(feature).dim
    return shapes


def _run(stage: Stage, inputs: Values, budget: _Budget) -> dict[str, torch.Tensor]:
    values = dict(inputs)
    for node in stage.nodes:
        what = f"node {node.name!r}"
        if node.op.startswith("aten."):
            budget.require(what, estimate(node.family, _checked_arguments(what, node, values)))
        elif node.op not in ("operator.getitem", TABLE_PRODUCT):
            _require_numbers(what, substitute(node.args, values.__getitem__))
        with torch.inference_mode():
            TorchStep(node).run(values, [])
        charge = budget.require if node.family in allowed_ops.VIEWS else budget.spend
        charge(
            what, sum(count(tensor.shape) for tensor in find_all(torch.Tensor, values[node.ref]))
        )
    return {name: values[ref] for name, ref in stage.outputs.items()}


def _require_numbers(what: str, operands: Iterable[Any]) -> None:
    """Python's operators would also repeat strings and lists, and grow integers without limit."""
    if not all(isinstance(n, int | float) and abs(n) < 2**63 for n in operands):
        raise ModelError(f"{what} is arithmetic on sizes, and so takes only numbers of 64 bits")


def _checked_arguments(what: str, node: Node, values: Values) -> dict[str, Any]:
    """Returns the node's arguments by their names in torch's schema, after checking the enums."""
    function: Any = allowed_ops.resolve(node.op)
    kinds = {argument.name: str(argument.real_type) for argument in function._schema.arguments}
    given = dict(zip(kinds, node.args, strict=False)) | node.kwargs
    arguments = {name: substitute(value, values.__getitem__) for name, value in given.items()}
    for name, value in arguments.items():
        wanted = _ENUMS.get(kinds.get(name, "").removeprefix("Optional[").removesuffix("]"))
        if wanted and value is not None and not isinstance(value, wanted):
            raise ModelError(f"{what} needs a torch.{wanted.__name__} as its {name}")
    return arguments
