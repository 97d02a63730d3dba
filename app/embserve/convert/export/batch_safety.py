"""Refuses a graph in which a row's answer depends on its batch, or an operation isn't allowed."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from embserve.convert.export import recurrent, sparse_weights
from embserve.convert.export.symbolic_sizes import Sizes, symbols_in
from embserve.convert.export.tracing import DATA_DEPENDENT
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import Node, Ref, find_all

# These operations keep a tensor's shape, but mix its elements along an axis. Each entry has the
# position, the name and the default of the argument that gives the axis.
_ALONG_AN_AXIS: dict[str, tuple[int, str, Any]] = {
    **dict.fromkeys(["softmax", "_softmax", "log_softmax", "_log_softmax"], (1, "dim", -1)),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"], (1, "dim", -1)),
    **dict.fromkeys(["sort", "argsort"], (1, "dim", -1)),
    "flip": (1, "dims", []),
    "roll": (2, "dims", [0]),
}
_RANDOM = ("bernoulli", "exponential", "multinomial", "normal", "rand", "uniform")
# These operations stand in for others during the export, so their names would tell a user nothing.
_WHY_NOT = {
    recurrent.PACKED_CELL: recurrent.PACKED,
    sparse_weights.PRODUCT: sparse_weights.ONLY_WITH_WEIGHTS,
}
_READ_NO_VALUES = ("new_full", "new_ones", "new_zeros")


def refuse_data_dependent(
    nodes: Sequence[Node], traced: Mapping[Ref, Any], lines: Mapping[Ref, str]
) -> None:
    """Refuses a node whose result's shape depends on values, as that of `x[x > 0]` does."""
    given = set().union(*(symbols_in(value) for ref, value in traced.items() if ref.kind != "node"))
    for node in nodes:
        if symbols_in(traced.get(node.ref)) - given and (
            node.family == "index" or not allowed_ops.is_allowed(node.op)
        ):
            raise ModelError(DATA_DEPENDENT + lines.get(node.ref, ""))


def refuse_unservable(
    nodes: Sequence[Node], traced: Mapping[Ref, Any], sizes: Sizes, lines: Mapping[Ref, str]
) -> None:
    # This check comes first, or the user would get a less helpful error about a disallowed op.
    refuse_data_dependent(nodes, traced, lines)
    from_request = {ref for ref in traced if ref.kind == "input"}
    for node in nodes:
        if node.family not in allowed_ops.SIZES and from_request.intersection(node.reads()):
            from_request.add(node.ref)
        try:
            _check(node, from_request, traced, sizes)
        except ModelError as error:
            raise ModelError(f"{error}{lines.get(node.ref, '')}") from None


def _check(node: Node, from_request: set[Ref], traced: Mapping[Ref, Any], sizes: Sizes) -> None:
    if any(axis in _row_axes(node, traced, sizes) for axis in _picked_axes(node, from_request)):
        raise ModelError(
            f"{node.op} lets a request pick among the rows of a batch, which may be another's: "
            "index within each row, as in `h[torch.arange(len(h)), last]`"
        )
    attention = node.family == "scaled_dot_product_attention"
    if "dropout" in node.family or (attention and node.argument(4, "dropout_p")):
        raise ModelError(
            "a dropout is active: call `.eval()` before exporting, and pass `F.dropout` "
            "`training=self.training`"
        )
    if _mixes_rows(node, traced, sizes):
        raise ModelError(
            f"{node.op} mixes the rows of a batch, so batching requests would change answers"
            + (": give it running statistics, in eval mode" if "batch_norm" in node.op else "")
        )
    try:
        allowed_ops.resolve(node.op)
    except ModelError as error:
        raise ModelError(_WHY_NOT.get(node.op) or f"{error}: {_cure(node)}") from None


def _cure(node: Node) -> str:
    if node.family.startswith(_RANDOM):
        return "it draws random numbers, so draw them once and keep them in a buffer"
    return "write it with other operations"


def _picked_axes(node: Node, from_request: set[Ref]) -> list[int]:
    """Returns the axes of the node's first argument that a request's values index."""
    if node.family == "index":
        return [axis for axis, index in enumerate(node.args[1]) if index in from_request]
    picks = node.family in ("gather", "index_select") and node.args[2] in from_request
    return [node.args[1]] if picks else []


def _row_axes(node: Node, traced: Mapping[Ref, Any], sizes: Sizes) -> list[int]:
    """Returns the batch axes of the node's first argument, as positive and negative indices."""
    source = traced[node.args[0]]
    return [axis - back for axis in sizes.row_axes(source) for back in (0, source.dim())]


def _mixes_rows(node: Node, traced: Mapping[Ref, Any], sizes: Sizes) -> bool:
    """Detects the mixing that shapes reveal. The single-row cases of the import catch the rest."""
    read = [sizes.row_axes(t) for ref in node.reads() for t in find_all(Tensor, traced.get(ref))]
    made = [sizes.row_axes(tensor) for tensor in find_all(Tensor, traced.get(node.ref))]
    if not any(read) or not made or node.family in _READ_NO_VALUES:
        return False
    if "batch_norm" in node.family:
        return not node.family.endswith("no_training") and made[0] != [1]
    if node.family in _ALONG_AN_AXIS:
        axes = node.argument(*_ALONG_AN_AXIS[node.family])
        rank = find_all(Tensor, traced[node.ref])[0].dim()
        return any(axis % rank in made[0] for axis in (axes if isinstance(axes, list) else [axes]))
    if node.family == "scaled_dot_product_attention":
        return traced[node.ref].dim() - 2 in read[1]
    return not any(made) or any(len(axes) > 1 for axes in made)
