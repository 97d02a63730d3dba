"""Lowers a whole stage, by running it on symbolic tensors as a batch of one row.

The import has checked that a row's answer doesn't depend on its batch. So however the graph moves,
merges or counts its batch axis, what it does to a batch of one is what it does to each row.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch

from embserve import _native
from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.sizes import Shape
from embserve.compiler.dense.ir.values import BOOL, FLOAT, INTEGER, Scope, Value
from embserve.compiler.dense.ir.weights import Weights

# Importing the modules of rules registers them.
from embserve.compiler.dense.lowering import arithmetic, indexing, layers, recurrent, views  # noqa: F401
from embserve.compiler.dense.lowering.foreign import CROSSING_DTYPES, MOST_AXES, Foreigner, Samples
from embserve.compiler.dense.lowering.registry import apply_rule
from embserve.compiler.dense.lowering.tensor import HELD_AS, Tensor, Unsupported, require
from embserve.compiler.simplify import Constants
from embserve.errors import ModelError
from embserve.model.graph import DEVICE, ROWS, Node, Ref, Stage, find_all, substitute
from embserve.model.table_product import TABLE_CONSTANT, TABLE_PRODUCT

# Native booleans are floats, so a request's and a reply's bytes need a dtype of their own.
_STORED_AS = {BOOL: torch.uint8}
_TAKE_EMPTY_TENSORS = ("cat", "concat", "concatenate", "operator.getitem", "sym_size")


def input_tensor(
    build: Builder, index: int, row_shape: Shape, dtype: torch.dtype, scope: Scope
) -> Tensor:
    stored, axes = _STORED_AS.get(dtype, dtype), dict(enumerate(row_shape, 1))
    use = build.make(ir.Input(index), stored, made=axes, scope=scope)
    return Tensor(build, build.cast(use, CROSSING_DTYPES[dtype]), (1, *row_shape), dtype)


def lower(
    build: Builder,
    stage: Stage,
    constants: Constants,
    samples: Samples,
    inputs: Mapping[Ref, Tensor],
) -> list[Tensor]:
    """Returns the stage's outputs."""
    lowered: dict[Ref, Any] = {ROWS: 1, DEVICE: None, **inputs}
    for ref in stage.reads("constant"):
        with suppress(Unsupported):
            lowered[ref] = _constant(build, ref.name, constants[ref.name])
    foreigner = Foreigner(build, stage, constants, samples)
    for node in stage.nodes:
        if node.ref not in lowered:
            try:
                if node.op == TABLE_PRODUCT:
                    lowered[node.ref] = _table_product(node, lowered.get(node.args[0]), constants)
                else:
                    lowered[node.ref] = _lower_node(build, node, lowered)
            except Unsupported:
                lowered |= foreigner.lower(node, lowered)
    outputs = {name: lowered.get(ref) for name, ref in stage.outputs.items()}
    for name, output in outputs.items():
        if not isinstance(output, Tensor) or output.shape[:1] != (1,):
            raise ModelError(f"output {name!r} doesn't have one row for each row of the batch")
    return find_all(Tensor, list(outputs.values()))


def as_output(index: int, tensor: Tensor) -> Value:
    made = {axis: size for axis, size in enumerate(tensor.shape) if axis not in tensor.use.axes}
    dtype = _STORED_AS.get(tensor.dtype, tensor.dtype)
    return tensor.build.make(
        ir.Output(index), dtype, [tensor.use], made=made, scope=Scope.ROW
    ).value


def _constant(build: Builder, name: str, tensor: torch.Tensor) -> Tensor:
    # Torch lets an fp64 number take the dtype of the tensor that it meets.
    is_number = tensor.dtype == torch.float64 and not tensor.dim()
    require(is_number or tensor.dtype in HELD_AS)
    held, shape = FLOAT if is_number else HELD_AS[tensor.dtype], tuple(tensor.shape)
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    weights = Weights(name, lambda: distinct.to(held))
    use = build.constant(weights, held, dict(enumerate(distinct.shape)))
    return Tensor(build, use, shape, tensor.dtype)


def _table_product(node: Node, vectors: Tensor | None, constants: Constants) -> Tensor:
    """The program borrows the table's memory, which the runner keeps alive."""
    require(vectors and vectors.rank == 2 and vectors.shape[0] == 1 and vectors.dtype == FLOAT)
    assert vectors
    build, own = vectors.build, node.kwargs
    data = constants[TABLE_CONSTANT][own["start"] : own["stop"]]
    width = build.symbols.hint(vectors.shape[1])
    require(
        vectors.shape[1] == width and data.shape[1] == _native.row_bytes(own["row_type"], width)
    )
    rows = _native.TableRows(data.data_ptr(), len(data), width, own["row_type"])
    labels, shape = [build.new_label(), build.new_label()], (1, len(data))
    op = ir.Foreign(rows, (), (), (2,), ((shape, FLOAT),))
    inner = dict(zip(labels, vectors.shape, strict=True))
    whole = build.make(op, INTEGER, [vectors.use.renamed(dict(enumerate(labels)))], inner=inner)
    use = build.make(ir.Result(0), FLOAT, [whole], made=dict(enumerate(shape)))
    return Tensor(build, use, shape, FLOAT)


def _lower_node(build: Builder, node: Node, lowered: Mapping[Ref, Any]) -> Any:
    require(all(ref in lowered for ref in node.reads()))
    args = substitute(node.args, lowered.__getitem__)
    kwargs = {key: substitute(value, lowered.__getitem__) for key, value in node.kwargs.items()}
    for tensor in find_all(Tensor, [args, *kwargs.values()]):
        is_number = tensor.use.value.dtype == FLOAT and not tensor.rank
        require(tensor.dtype in HELD_AS or is_number or node.family == "sym_size")
        require(0 not in tensor.shape or node.family in _TAKE_EMPTY_TENSORS)
    result = apply_rule(build, node, args, kwargs)
    require(result is not None)
    for tensor in find_all(Tensor, result):
        require(tensor.rank <= MOST_AXES and tensor.dtype in HELD_AS)
        require(all(n == 0 or build.symbols.at_most(1, n) for n in tensor.shape))
    return result
