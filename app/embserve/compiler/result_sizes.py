"""Estimates the size of an operation's result before the operation runs.

Torch's meta device would be exact, but it takes seconds to import and needs a writable folder.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any

import torch

from embserve.model import allowed_ops
from embserve.model.graph import find_all

# The memory overhead of one tensor object, counted in elements.
_PER_TENSOR = 256


def estimate(family: str, arguments: dict[str, Any]) -> float:
    """Returns the result's approximate element count. `arguments` use torch's schema names."""
    shapes = [tensor.shape for tensor in find_all(torch.Tensor, list(arguments.values()))]
    match family, arguments, shapes:
        case "split" | "split_with_sizes" | "unbind", _, [shape]:
            axis = arguments.get("dim", 0) % max(len(shape), 1)
            size = arguments.get("split_size")
            piece = max(size, 1) if isinstance(size, int) else 1
            return count(shape[axis : axis + 1]) * _PER_TENSOR // piece
        case _ if family in allowed_ops.VIEWS:
            return 0
        case _, {"size": size}, _:
            return count(size)
        case "eye", {"n": int(n)}, _:
            return count([n, arguments.get("m", n)])
        case "tril_indices" | "triu_indices", {"row": rows, "col": columns}, _:
            return count([2, rows, columns])
        case "arange", {"end": end}, _:
            return abs(float(end - arguments.get("start", 0)) / float(arguments.get("step") or 1))
        case "repeat", {"repeats": repeats}, [shape]:
            return count([*shape, *repeats])
        case "constant_pad_nd", {"pad": pad}, [shape]:
            added = [max(a, 0) + max(b, 0) for a, b in zip(pad[::2], pad[1::2], strict=False)]
            return count(map(sum, zip_longest(reversed(shape), added, fillvalue=0)))
        case "one_hot", {"self": torch.Tensor() as ids}, [shape] if ids.numel():
            return count([*shape, max(arguments.get("num_classes", 0), int(ids.max()))])
        case "group_norm", {"num_groups": groups}, [shape, *_]:
            return max(count(shape), count([*shape[:1], groups]))
        case "cat" | "stack", _, _:
            return sum(map(count, shapes))
        case "embedding", _, [table, ids]:
            return count([*ids, *table[1:]])
        case "index_select", {"dim": int(axis)}, [shape, ids] if shape:
            return count([*shape, *ids]) // count([shape[axis]])
        case "index", {"indices": list(indices)}, [shape, *picks]:
            kept = [n for n, index in zip_longest(shape, indices[: len(shape)]) if index is None]
            return count(kept) * _broadcast(picks)
        case "linear", _, [rows, weight, *_]:
            return count([*rows[:-1], *weight[:1]])
        case "addmm" | "baddbmm" | "bmm" | "matmul" | "mm", _, [*_, left, right]:
            return _broadcast([(*left[:-1], 1), (*right[:-2], 1, *right[1:][-1:])])
        case "cdist", _, [left, right]:
            return _broadcast([(*left[:-1], 1), (*right[:-2], 1, *right[-2:-1])])
        case "conv1d" | "conv2d" | "convolution", _, [image, weight, *_]:
            lists = [sizes for sizes in arguments.values() if isinstance(sizes, list)]
            reach = max((n for sizes in lists for n in sizes), default=0)
            spread = [size + 2 * reach for size in image[2 - len(weight) :]]
            if arguments.get("transposed"):
                spread = [size * reach for size in spread]
            return count([*image[:1], max(weight[:2], default=1), *spread])
    return _broadcast(shapes)


def count(sizes: Iterable[int]) -> int:
    """Counts elements. An empty axis counts as 1, because a sum over it gives a nonempty result."""
    return prod(max(int(size), 1) for size in sizes)


def _broadcast(shapes: Iterable[Sequence[int]]) -> int:
    return count(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))
