"""Tells whether an index that is out of range came from a request or from the model itself."""

from embserve.model.allowed_ops import SIZES
from embserve.model.graph import Node, Ref, Stage

# Which argument holds the indices, for each operation that takes some.
INDEX_ARGUMENT = {
    "one_hot": 0,
    "embedding": 1,
    "index": 1,
    "index_put": 1,
    "gather": 2,
    "index_select": 2,
    "scatter": 2,
    "scatter_add": 2,
    "scatter_reduce": 2,
}


def _indices_of(node: Node) -> list[Ref]:
    if node.family not in INDEX_ARGUMENT:
        return []
    indices = node.args[INDEX_ARGUMENT[node.family]]
    listed = indices if isinstance(indices, list) else [indices]
    return [ref for ref in listed if isinstance(ref, Ref)]


def indexed_by_weights(dense: Stage) -> frozenset[str]:
    """Returns the names of the nodes whose indices depend on embeddings, but on no input."""
    from_rows, from_request = set(dense.reads("feature")), set(dense.reads("input"))
    blamed = set()
    for node in dense.nodes:
        indices, reads = set(_indices_of(node)), set(node.reads())
        if indices & from_rows and not indices & from_request:
            blamed.add(node.name)
        if node.family in SIZES:
            if node.args[1:] != [0]:  # Any size but the batch size is the caller's choice.
                from_request.add(node.ref)
            continue
        for origin in from_rows, from_request:
            if reads & origin:
                origin.add(node.ref)
    return frozenset(blamed)
