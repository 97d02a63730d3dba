"""How large an operation's result will be, known before it runs.

Torch's meta device is exact, but takes seconds to import, and wants a folder to write in.
"""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any

import torch

from embserve.model import allowed_ops

# What a tensor's own object weighs, in elements.
_PER_TENSOR = 256


def estimate(family: str, arguments: dict[str, Any]) -> float:
    """About how many elements it makes. `arguments` go by their names in torch's schema."""
    shapes = [tensor.shape for tensor in tensors_in(list(arguments.values()))]
    match family, arguments, shapes:
        case "split" | "split_with_sizes" | "unbind", _, [shape]:
            axis = arguments.get("dim", 0) % max(len(shape), 1)
            return count(shape[axis : axis + 1]) * _PER_TENSOR // _piece(arguments)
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
        case "conv1d" | "conv2d" | "convolution", _, [image, weight, *_]:
            lists = [sizes for sizes in arguments.values() if isinstance(sizes, list)]
            reach = max((n for sizes in lists for n in sizes), default=0)
            spread = [size + 2 * reach for size in image[2 - len(weight) :]]
            if arguments.get("transposed"):
                spread = [size * reach for size in spread]
            return count([*image[:1], max(weight[:2], default=1), *spread])
    return _broadcast(shapes)


def _piece(arguments: dict[str, Any]) -> int:
    size = arguments.get("split_size")
    return max(size, 1) if isinstance(size, int) else 1


def count(sizes: Iterable[int]) -> int:
    """An empty axis counts as 1, since a sum over it is as large as the others are."""
    return prod(max(int(size), 1) for size in sizes)


def _broadcast(shapes: Iterable[Sequence[int]]) -> int:
    return count(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
