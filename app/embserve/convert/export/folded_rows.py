"""Recognizes a tensor whose first axis holds several entries for each row, as [B * L, D] does."""

from typing import Any

import torch

from embserve.convert.export.program import Lowered
from embserve.convert.export.symbolic_sizes import symbols_in
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import Node, Ref, find_all

_KEEP_ORDER = allowed_ops.RESHAPES | {"repeat_interleave"}
_UNIFORM = ("full", "new_full", "new_ones", "new_zeros", "ones", "zeros")


def folded_input(program: Lowered, ref: Ref) -> Ref | None:
    """Returns an input of which the tensor has several entries for each row, if there is one."""
    inputs = [given for given in program.traced if given.kind == "input"]
    return next((i for i in inputs if _is_multiple(program.traced[ref], program.traced[i])), None)


def scatterer(program: Lowered, ref: Ref, given: Ref) -> Node | None:
    """Returns a node that may have moved a row's entries apart, or None if they lie together.

    Only if they lie together is the tensor of a merged batch its requests' tensors end to end.
    """
    batch = symbols_in(program.traced[given].shape[0])
    nodes = {node.ref: node for node in program.nodes}

    def lengths(of: Ref) -> set[str]:
        """Returns the first size of each tensor with rows, or "" if the rows are elsewhere."""
        tensors = [
            t for t in find_all(torch.Tensor, program.traced.get(of)) if symbols_in(t) & batch
        ]
        return {"" if symbols_in(t.shape[1:]) & batch else str(t.shape[0]) for t in tensors}

    waiting, seen = [ref], set()
    while waiting:
        own = waiting.pop()
        if own in seen or lengths(own) == {str(program.traced[given].shape[0])}:
            continue
        seen.add(own)
        if not (node := nodes.get(own)):
            raise ModelError(f"input {own.name!r} must have one entry for each row of the batch")
        reads = [read for read in node.reads() if lengths(read)]
        before = set().union(*map(lengths, reads))
        if node.family in _UNIFORM:
            continue
        if "" in before or not (before == lengths(own) or node.family in _KEEP_ORDER):
            return node
        waiting += reads
    return None


def _is_multiple(flat: Any, given: Any) -> bool:
    """Whether the first tensor's length is some multiple of the second's, other than 1."""
    if not all(torch.is_tensor(t) and t.dim() and symbols_in(t.shape[0]) for t in (flat, given)):
        return False
    rows = given.shape[0].node.expr
    times = (flat.shape[0].node.expr / rows).cancel()
    return bool(times != 1 and times.is_integer and not times.free_symbols & rows.free_symbols)
