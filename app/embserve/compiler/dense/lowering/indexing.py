"""Rules for the operations that take indices from a tensor."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.sizes import Shape
from embserve.compiler.dense.ir.values import FLOAT, INTEGER, Use
from embserve.compiler.dense.lowering.registry import lowers
from embserve.compiler.dense.lowering.tensor import Tensor, broadcast, require

_MOST_PAIRED_VECTORS = 256


def _pick(x: Tensor, indices: dict[int, Tensor], place: int, wraps: bool, node: str) -> Tensor:
    """Indexes some axes of `x`. The indices' common axes go to `place` among the other axes."""
    require(all(index.use.value.dtype == INTEGER for index in indices.values()))
    build, picks = x.build, broadcast(list(indices.values()))
    kept = [axis for axis in range(x.rank) if axis not in indices]
    added = picks[0].rank
    inner = {axis: build.new_label() for axis in indices}
    use = x.use.renamed({a: n + added * (n >= place) for n, a in enumerate(kept)} | inner)
    uses = [pick.use.renamed({axis: axis + place for axis in range(added)}) for pick in picks]
    chosen = dict(zip(inner.values(), uses, strict=True))
    sizes = [x.shape[axis] for axis in kept]
    shape: Shape = (*sizes[:place], *picks[0].shape, *sizes[place:])
    if wraps and (paired := _as_pairs(x, use, chosen)):
        return replace(x, use=paired, shape=shape)
    for axis, label in inner.items():
        use = build.take(ir.Take(wraps, node), use, label, x.shape[axis], chosen[label])
    return replace(x, use=use, shape=shape)


def _as_pairs(x: Tensor, use: Use, indices: dict[int, Use]) -> Use | None:
    """Constant picks from the products of some vectors with each other need only those products."""
    build, value = x.build, use.value
    if not isinstance(value.op, ir.Dot) or len(use.axes) != 2 or set(use.axes) != set(indices):
        return None
    (left, right), inner = build.open(use)
    first, second = (indices[label] for label in use.axes)
    count = value.shape[0]
    if left.renamed({use.axes[0]: use.axes[1]}) != right or first.axes != second.axes:
        return None
    ops = first.value.op, second.value.op
    lists = [op.weights.compute() for op in ops if isinstance(op, ir.Constant)]
    if len(lists) < 2 or len(first.axes) != 1 or not isinstance(count, int):
        return None
    picks = torch.stack(lists, dim=1)
    if count > _MOST_PAIRED_VECTORS or picks.min() < -count or picks.max() >= count:
        return None
    vectors = [build.spread(build.slice(left, use.axes[0], i, 1), inner) for i in range(count)]
    op = ir.Pairs(tuple(map(tuple, (picks % count).tolist())))
    return build.make(op, FLOAT, vectors, inner=inner, made=first.sizes)


@lowers("index.Tensor")
def index(x: Tensor, indices: Sequence[Tensor | None], *, node: str) -> Tensor:
    given = {axis: own for axis, own in enumerate(indices) if own}
    are_neighbours = max(given) - min(given) < len(given)
    return _pick(x, given, min(given) if are_neighbours else 0, wraps=True, node=node)


@lowers("index_select")
def index_select(x: Tensor, dim: int, index: Tensor, *, node: str) -> Tensor:
    indices = {x.axis(dim): index if index.rank else index.unsqueeze(0)}
    return _pick(x, indices, x.axis(dim), wraps=False, node=node)


@lowers("embedding")
def embedding(weight: Tensor, indices: Tensor, *_: object, node: str) -> Tensor:
    return _pick(weight, {0: indices}, 0, wraps=False, node=node)


@lowers("gather.default")
def gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False, *, node: str) -> Tensor:
    build, axis = x.build, x.axis(dim)
    require(index.rank == x.rank and index.use.value.dtype == INTEGER)
    for other, size in enumerate(index.shape):
        if other != axis:
            require(build.symbols.at_most(size, x.shape[other]))
            x = x.narrow(other, 0, size)
    source = x.use.renamed({axis: (label := build.new_label())})
    use = build.take(ir.Take(False, node), source, label, x.shape[axis], index.use)
    return replace(x, use=use, shape=index.shape)
