"""Finds a last product with an embedding table, and makes the graph read the stored table for it.

Without this, a model that ends in `h @ table.weight.T` would hold its table twice, and a row update
would reach only the copy that its lookups read.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from embserve.compiler.simplify import is_whole_slice
from embserve.convert.export.program import Lowered, widened
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Graph, Node, Ref, Stage
from embserve.model.table_product import TABLE_CONSTANT, TABLE_PRODUCT
from embserve.retrieval.head import head_of

# Maps the constants that are weights of `nn.Embedding` modules to their `padding_idx`.
Embeddings = Mapping[str, int | None]

# These give rows of a table unchanged, as `table(torch.arange(n))` does.
_SELECTING = allowed_ops.VIEWS | {
    "arange",
    "clone",
    "_to_copy",
    "embedding",
    "index",
    "index_select",
}
_ELEMENTWISE = "add", "sub", "mul", "div"


@dataclass(frozen=True)
class Scored:
    dense: Stage
    table: str  # The name of the constant that holds the table.
    data: torch.Tensor  # The value for TABLE_CONSTANT.


@dataclass(frozen=True)
class _Product:
    """`vectors @ matrix.T + bias`."""

    node: Node
    vectors: Ref
    matrix: Ref
    is_transposed: bool  # Whether the graph's value is `matrix.T`.
    bias: Ref | None = None


def scored_table(
    dense: Stage, program: Lowered, looked_up: Collection[str], embeddings: Embeddings | None
) -> Scored | None:
    """`embeddings` is None if the module is unknown, as for an exported file."""
    for product in reversed(list(_products(dense))):
        tables = {*looked_up, *(embeddings or ())}
        if embeddings is None and product.is_transposed and product.node.family != "addmm":
            tables |= {name for name in program.constants if name.endswith(".weight")}
        if not (found := _rows_behind(product, program, tables)):
            continue
        name, rows = found
        table = widened(program.constants[name].detach().cpu()).contiguous()
        padding = {
            _padding_of(node) for node in program.nodes if node.args[:1] == [Ref("constant", name)]
        }
        padding.add((embeddings or {}).get(name))
        options = {"row_type": "fp32", "start": rows.start, "stop": rows.stop, "rows": len(table)}
        options["padding"] = sorted(row for row in padding if row is not None and row >= 0)
        stage = (
            _rewritten(dense, program, product, options) if table.dtype == torch.float32 else None
        )
        if stage:
            constants = {name: widened(own) for name, own in program.constants.items()}
            if head_of(Graph(Stage([], {}), stage, constants)):
                return Scored(stage, name, table.view(torch.uint8))
    return None


def _products(dense: Stage) -> Iterator[_Product]:
    for node in dense.nodes:
        call: list[Any] = [node.family, *node.args]
        match call:
            case "matmul" | "mm", vectors, matrix:
                yield _Product(node, vectors, matrix, True)
            case "linear", vectors, matrix, *_:
                yield _Product(node, vectors, matrix, False, node.argument(2, "bias"))
            case ("addmm", bias, vectors, matrix) if not node.kwargs:
                yield _Product(node, vectors, matrix, True, bias)
            case "einsum", str(equation), [vectors, matrix]:
                left, right, *result = equation.replace(" ", "").replace("->", ",").split(",")
                other = right.replace(left[-1], "")
                if (
                    len(right) == 2
                    and len(other) == 1
                    and other not in left
                    and result == [left[:-1] + other]
                ):
                    yield _Product(node, vectors, matrix, right[0] == left[-1])


def _rows_behind(
    product: _Product, program: Lowered, tables: Collection[str]
) -> tuple[str, range] | None:
    """Returns the table of which the product's matrix is a range of rows, and that range."""
    behind = Stage(program.nodes, {"": product.matrix}).pruned()
    if any(ref.kind not in ("node", "constant") and ref != DEVICE for ref in behind.uses()):
        return None
    read = {ref.name for ref in behind.reads("constant")}
    made = {
        name: program.folded.outputs[name] for name in read - {*tables} if name in program.sources
    }
    nodes = behind.nodes + Stage(program.folded.nodes, made).pruned().nodes
    names = (read | {own for name in made for own in program.sources[name]}) & {*tables}
    if len(names) != 1 or any(node.family not in _SELECTING for node in nodes):
        return None
    table, matrix = program.constants[name := names.pop()], program.evaluate(product.matrix, {})
    if matrix.dim() != 2 or table.dim() != 2:
        return None
    matrix = matrix.T if product.is_transposed else matrix
    if matrix.shape[1] != table.shape[1] or not 1 < len(matrix) <= len(table):
        return None
    if matrix.untyped_storage().data_ptr() == table.untyped_storage().data_ptr():
        start, rest = divmod(matrix.storage_offset() - table.storage_offset(), table.stride(0))
        starts = [start] if not rest and matrix.stride() == table.stride() else []
    else:
        is_first = (table[: len(table) - len(matrix) + 1] == matrix[0]).all(dim=1)
        starts = is_first.nonzero().flatten()[:16].tolist()
    starts = [
        own for own in starts if torch.equal(table[own : own + len(matrix)], matrix.to(table))
    ]
    return (name, range(starts[0], starts[0] + len(matrix))) if len(starts) == 1 else None


def _padding_of(node: Node) -> int | None:
    position = {"embedding": 2, "embedding_bag": 8}.get(node.family)
    row: int | None = node.argument(position, "padding_idx") if position else None
    return row


def _rewritten(
    dense: Stage, program: Lowered, product: _Product, options: dict[str, object]
) -> Stage | None:
    """A product over every position of a sequence moves behind the step that picks one position."""
    vectors, steps, replaced = product.vectors, list[Node](), product.node
    traced = program.traced[replaced.ref]
    new = []
    if traced.dim() == 3:
        *steps, replaced = _up_to_a_position(dense, program, replaced) or [replaced]
        if replaced is product.node:
            return None
        new.append(
            replace(replaced, name=f"{replaced.name}:query", args=[vectors, *replaced.args[1:]])
        )
        vectors = new[-1].ref
    elif traced.dim() != 2:
        return None
    stem = replaced.name
    new.append(
        Node(f"{stem}:scores", TABLE_PRODUCT, [vectors, Ref("constant", TABLE_CONSTANT)], options)
    )
    if product.bias:
        new.append(Node(f"{stem}:biased", "aten.add.Tensor", [new[-1].ref, product.bias]))
    for step in steps:
        new.append(replace(step, name=f"{stem}:{step.name}", args=[new[-1].ref, *step.args[1:]]))
    new[-1] = replace(new[-1], name=stem)
    nodes = [own for node in dense.nodes for own in (new if node is replaced else [node])]
    return Stage(nodes, dense.outputs).pruned()


def _up_to_a_position(dense: Stage, program: Lowered, product: Node) -> list[Node]:
    """Returns the elementwise steps after a product of [B, L, N], and then the one that drops L."""
    steps, last = list[Node](), product.ref
    while len(users := [node for node in dense.nodes if last in node.reads()]) == 1:
        node = users[0]
        others = [program.traced.get(ref) for ref in node.reads()[1:]]
        if node.args[0] != last:
            break
        if node.family in ("select", "squeeze") and node.argument(1, "dim") in (1, -2, [1], [-2]):
            return [*steps, node]
        if node.family in _ELEMENTWISE and all(torch.is_tensor(t) and t.dim() <= 1 for t in others):
            steps.append(node)
        elif not is_whole_slice(node):
            break
        last = node.ref
    return []
