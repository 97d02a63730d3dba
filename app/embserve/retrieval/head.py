"""Recognizes a graph that ends by scoring a table's rows, as in `h @ table.weight.T + bias`.

The nodes after the product are not matched against patterns. They are run on a few rows of scores,
which shows whether they only scale, shift, slice or mask, however the model spells that.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from embserve.compiler.interpreter import Interpreter
from embserve.model import allowed_ops
from embserve.model.graph import ROWS, Graph, Node, Ref, Stage
from embserve.model.manifest import Output
from embserve.model.parts import Parts
from embserve.model.table_product import TABLE_PRODUCT

_COPIES = allowed_ops.RESHAPES | {"alias", "clone", "detach", "_to_copy"}
_AFFINE = allowed_ops.VIEWS | allowed_ops.SIZES | _COPIES | {
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "true_divide", "neg"),
    *("masked_fill", "where", "fill", "copy", "index_put", "select_scatter", "slice_scatter"),
    *("full_like", "zeros_like", "ones_like", "new_full", "new_zeros", "new_ones"),
}  # fmt: skip
_FINISHES = {"sigmoid": "sigmoid", "special_expit": "sigmoid"} | {
    prefix + name: name for name in ("softmax", "log_softmax") for prefix in ("", "_")
}
_SCORES = Ref("input", "scores")


@dataclass(frozen=True)
class Head:
    """Row r's output is `finish(factor * (query . table[r]) + biases[r])`."""

    output: str
    query: Ref
    factor: float
    finish: str  # "", "sigmoid", "softmax" or "log_softmax".
    # One for each row that the table had at the import. It is -inf for a row that isn't scored.
    biases: NDArray[np.float32]
    padding: tuple[int, ...]


def head_of(graph: Graph) -> Head | None:
    """Returns the head behind the first output that has one."""
    products = [node for node in graph.dense.nodes if node.op == TABLE_PRODUCT]
    heads = (_head(graph, own, output) for output in graph.dense.outputs for own in products)
    return next(filter(None, heads), None)


def query_parts(parts: Parts, head: Head) -> Parts:
    """Returns a model that has the same tables, and whose one output is the head's query."""
    manifest, graph = parts.manifest, parts.graph
    assert graph
    dense = Stage(graph.dense.nodes, {"query": head.query}).pruned()
    # Shards know the features by their positions.
    features = [
        f for f in manifest.features if parts.remote or Ref("feature", f.name) in dense.uses()
    ]
    sources = {name for own in features for name in (own.ids, own.weights, own.bag) if name}
    ids = Stage(
        graph.ids.nodes, {n: r for n, r in graph.ids.outputs.items() if n in sources}
    ).pruned()
    read = sources | {ref.name for own in (ids, dense) for ref in own.reads("input", "weights")}
    read |= {
        name for own in manifest.inputs if own.as_long_as for name in (own.name, own.as_long_as)
    }
    views = tuple(view for view in manifest.views if view.name in read)
    read |= {view.bag for view in views}
    width = next(table.dim for table in manifest.tables if table.name == manifest.scored_table)
    manifest = replace(
        manifest,
        inputs=tuple(replace(own, optional=own.name not in read) for own in manifest.inputs),
        views=views,
        features=tuple(features),
        outputs=(Output("query", shape=(width,)),),
        score=None,
        scored_table=None,
        composition=None,
    )
    return replace(parts, manifest=manifest, graph=Graph(ids, dense, graph.stored_constants))


def _head(graph: Graph, product: Node, output: str) -> Head | None:
    nodes = {node.ref: node for node in graph.dense.nodes}
    last, finish = graph.dense.outputs[output], ""
    while last in nodes and nodes[last].family in _COPIES:
        last = nodes[last].args[0]
    if last in nodes and nodes[last].family in _FINISHES:
        finish = _FINISHES[nodes[last].family]
        if finish != "sigmoid" and nodes[last].argument(1, "dim") not in (1, -1):
            return None
        last = nodes[last].args[0]
    others = [node for node in graph.dense.nodes if node is not product]
    tail = (
        Stage(others, {"": last}).with_refs(lambda r: _SCORES if r == product.ref else r).pruned()
    )
    if tail.reads("input", "weights", "feature") != [_SCORES] or not _is_affine(tail):
        return None
    with suppress(RuntimeError, IndexError):
        run = Interpreter(tail, graph.constants)
        return _measured(run, product, output, finish)
    return None


def _is_affine(tail: Stage) -> bool:
    from_scores = {_SCORES}
    for node in tail.nodes:
        if from_scores.intersection(node.reads()):
            if node.family not in _AFFINE:
                return False
            if node.family not in allowed_ops.SIZES:
                from_scores.add(node.ref)
    return True


def _measured(run: Interpreter, product: Node, output: str, finish: str) -> Head | None:
    own = product.kwargs
    rows = torch.arange(own["start"], own["stop"], dtype=torch.float64, device="cpu")
    probes = torch.stack([rows * 0, rows * 0 + 1, rows, rows.sin()])
    results = run({_SCORES: probes, ROWS: len(probes)}, [])[""]
    if results.dim() != 2 or len(results) != len(probes):
        return None
    biases, at_one, at_row, at_sine = results.double()
    is_scored = biases.isfinite() & (at_one != biases)
    if not is_scored.any():
        return None
    factor = float((at_one - biases)[is_scored].median())
    # Each column must be one row's score. A slice may have left some rows out.
    found = ((at_row - biases) / factor)[is_scored].round()
    expected = (biases[is_scored] + factor * found.sin()).float()
    if (found.diff() <= 0).any() or not torch.allclose(
        at_sine[is_scored].float(), expected, 1e-4, 1e-5
    ):
        return None
    by_row = np.full(own["rows"], -np.inf, np.float32)
    by_row[found.long().numpy()] = biases[is_scored].numpy()
    return Head(output, product.args[0], factor, finish, by_row, tuple(own["padding"]))
