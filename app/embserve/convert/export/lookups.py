"""Finds the lookups of an exported model: its calls of `embedding` and `embedding_bag`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from embserve.convert.export.bags import weights_of
from embserve.convert.export.program import Lowered
from embserve.convert.export.symbolic_sizes import Sizes
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import Node, Ref, Stage
from embserve.tables.lookup import Pooling

_BAG_MODES: dict[int, Pooling] = {0: "sum", 1: "mean"}
_REARRANGES = allowed_ops.RESHAPES | {"t", "transpose", "permute", "clone", "_to_copy"}


@dataclass(frozen=True)
class Site:
    result: Ref
    table: Ref
    pooling: Pooling
    ids: Ref
    weights: Ref | None = None
    bag: str | None = None
    padding_id: int | None = None
    # The operations between `ids` and the call that moved the batch off axis 0, in order.
    moves: tuple[Node, ...] = ()


class SiteFinder:
    def __init__(self, program: Lowered, sizes: Sizes, bags: Mapping[Ref, str]) -> None:
        """`bags` maps an `embedding_bag` call to the name of its bag input, if it has one."""
        self._program, self._sizes, self._bags = program, sizes, bags
        self._nodes = {node.ref: node for node in program.nodes}

    def find_all(self) -> list[Site]:
        # Only the ids stage can read a bag, so it looks up the weights of a bag's ids itself.
        calls = [node for node in self._program.nodes if node.ref in self._bags]
        weights = {call.name: ref for call in calls if (ref := weights_of(call))}
        weighing = {node.ref for node in Stage(self._program.nodes, weights).pruned().nodes}
        sites: list[Site] = []
        looked_up: set[Ref] = set()
        chained: list[Site] = []
        for node in self._program.nodes:
            follows = node.family not in allowed_ops.SIZES and looked_up.intersection(node.reads())
            try:
                site = None if node.ref in weighing else self._find(node)
            except ModelError as error:
                if not (follows and node.family == "embedding"):
                    raise ModelError(f"{error}{self._program.line(node.ref)}") from None
                site = None
            if site:
                (chained if follows and site.pooling == "none" else sites).append(site)
            if site or follows:
                looked_up.add(node.ref)
        # A table that only the model's own choices index, such as one of prototypes, is a weight of
        # the dense stage. Any other chained lookup is returned, and the cut then refuses it.
        tables = {site.table for site in sites}
        return sites + [site for site in chained if site.table in tables]

    def _find(self, node: Node) -> Site | None:
        if node.family == "embedding" or self._picks_rows(node):
            table, ids = node.args[0], node.reads()[1]
            # A lookup whose ids come from no input, such as positions, stays in the dense stage.
            if table.kind != "constant" or not self._program.inputs_behind(ids):
                return None
            ids, moves = self._with_rows_first(ids)
            return Site(node.ref, table, "none", ids, moves=moves)
        call = self._nodes.get(node.args[0]) if node.op == "operator.getitem" else None
        if not call or call.family != "embedding_bag" or node.args[1] != 0:
            return None

        table, ids, offsets = call.args[:3]
        mode, weights = call.argument(4, "mode", 0), weights_of(call)
        if table.kind != "constant":
            raise ModelError("an embedding_bag's table must not depend on the model's inputs")
        if mode not in _BAG_MODES:
            raise ModelError(
                "an embedding_bag with offsets must take a sum or a mean: for a maximum, give it "
                "a matrix of ids, and a `padding_idx` to fill the short rows with"
            )
        padding = call.argument(8, "padding_idx")
        if padding is not None:
            padding %= len(self._program.constants[table.name])
        site = Site(node.ref, table, _BAG_MODES[mode], ids, weights, padding_id=padding)
        if call.ref in self._bags:
            return replace(site, bag=self._bags[call.ref])
        # Given a matrix of ids, torch flattens the matrix and makes the offsets with `arange`.
        made = Stage(self._program.nodes, {"": offsets}).pruned().nodes
        if not any(maker.family == "arange" for maker in made):
            raise ModelError(
                "an embedding_bag's offsets must come from an input, or its ids be a matrix"
            )
        return replace(
            site, ids=self._unflattened(ids), weights=weights and self._unflattened(weights)
        )

    def _picks_rows(self, node: Node) -> bool:
        """Whether the node is `table[ids]`, which counts as a lookup and gets its bounds check."""
        if node.family != "index" or len(node.args[1]) != 1 or node.args[0].kind != "constant":
            return False
        table = self._program.constants[node.args[0].name]
        ids = self._program.traced[node.args[1][0]]
        is_table = table.dim() == 2 and table.is_floating_point()
        return is_table and ids.dtype != torch.bool and self._sizes.has_rows_first(ids)

    def _with_rows_first(self, ids: Ref) -> tuple[Ref, tuple[Node, ...]]:
        moves: tuple[Node, ...] = ()
        while not self._sizes.has_rows_first(self._program.traced[ids]):
            node = self._nodes.get(ids)
            if not node or node.family not in _REARRANGES:
                raise ModelError(
                    f"the ids of a lookup, from {ids.name!r}, must have the batch first: "
                    "look up each input by itself, and join the results"
                )
            ids, moves = node.args[0], (node, *moves)
        return ids, moves

    def _unflattened(self, flat: Ref) -> Ref:
        matrix, moves = self._with_rows_first(flat)
        reordered = any(node.family in ("t", "transpose", "permute") for node in moves)
        if reordered or self._program.traced[matrix].dim() > 2:
            raise ModelError("an embedding_bag must pool one bag for each row of the batch")
        return matrix


def restoring(site: Site, feature: Ref, program: Lowered) -> list[Node]:
    """Returns the nodes that give the native lookup's result the original call's shape and type."""
    dim = program.constants[site.table.name].shape[1]
    steps = [
        _with_vectors(move, program.traced[move.args[0]].dim(), dim)
        for move in site.moves
        if move.family not in ("clone", "_to_copy")
    ]
    if program.traced[site.result].dtype == torch.float64:
        steps.append(Node("", "aten._to_copy.default", [], {"dtype": torch.float64}))
    nodes: list[Node] = []
    for index, step in enumerate(steps, 1):
        name = site.result.name + ("" if index == len(steps) else f":{index}")
        nodes.append(
            replace(step, name=name, args=[nodes[-1].ref if nodes else feature, *step.args])
        )
    return nodes


def _with_vectors(move: Node, rank: int, dim: int) -> Node:
    """Adapts a reshaping of ids to their `dim`-wide embeddings. The caller adds argument 0."""
    match move.family, *move.args[1:]:
        case "permute", order:
            return Node("", move.op, [[*(axis % rank for axis in order), rank]])
        case "t" | "transpose", *axes:
            return Node("", "aten.transpose.int", [axis % rank for axis in axes or (0, 1)])
        case "squeeze", axes:
            listed = axes if isinstance(axes, list) else [axes]
            return Node("", "aten.squeeze.dims", [[axis % rank for axis in listed]])
        case "unsqueeze", axis:
            return Node("", move.op, [axis % (rank + 1)])
    return Node("", "aten.reshape.default", [[*move.args[1], dim]])
