"""Stops an import that would leave out a tensor on which the model's answers could depend.

A pruned table's remapping, for example, sends each id to another row. Without it the model would
load, and give every id a wrong embedding.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from glob import escape

import torch

from embserve.convert.checkpoints import key_names
from embserve.convert.checkpoints.matrices import Stored
from embserve.convert.spec.schema import Spec
from embserve.convert.state_dict import quantized
from embserve.convert.state_dict.weights import Weights
from embserve.errors import ModelError, suggest

_NAMED_AT_MOST = 8
_COMPARED_ROWS = 1 << 16


def check_unused(weights: Weights, spec: Spec) -> tuple[str, ...]:
    """Raises if an unused tensor could change the answers. Returns the harmless unused weights."""
    left = not_ignored(left_out(weights), spec.ignore, weights.state)
    tables = {weights.table_key(feature.table or "") for feature in spec.features}
    needed = left
    if spec.architecture == "tables":
        needed = in_lookups(weights, left, tables, [feature.name for feature in spec.features])
    if needed:
        raise ModelError(
            f"the model wouldn't use {describe(needed)}, so its answers could be wrong. To serve "
            "the whole network, export it with torch.export. If the answers don't depend on these "
            f"tensors, put this at the top of the spec: {ignore_line(weights, needed, spec.ignore)}"
        )
    return tuple(key for key in left if key in weights.floats)


def left_out(weights: Weights) -> list[str]:
    """Lists the unused tensors, apart from training state, bookkeeping and tied weights."""
    state = weights.state
    in_use = {module for key in weights.used for module in _modules_of(key)}

    def is_harmless(key: str) -> bool:
        if key_names.kind_of(key):
            return False
        # The name of a module in use, such as a table called `acc`, says nothing about training.
        own_part = key.split(".", len(_modules_of(key) & in_use))[-1]
        return (
            key_names.is_bookkeeping(key)
            or key_names.is_training_state(own_part, state[key].shape.numel())
            or any(_is_tied(state[key], state[used]) for used in weights.used)
        )

    filled = (key for key, tensor in state.items() if tensor.shape.numel())
    return [key for key in filled if key not in weights.used and not is_harmless(key)]


def not_ignored(keys: Iterable[str], patterns: Sequence[str], known: Collection[str]) -> list[str]:
    """Returns the `keys` that no pattern matches. Raises if a pattern matches no `known` key."""
    for pattern in patterns:
        if not any(_matches(key, pattern) for key in known):
            raise ModelError(
                f"`ignore` lists {pattern!r}, which matches no tensor; {suggest(pattern, known)}"
            )
    return [key for key in keys if not any(_matches(key, pattern) for pattern in patterns)]


def in_lookups(
    weights: Weights, keys: Iterable[str], served: Collection[str], features: Iterable[str]
) -> list[str]:
    """Picks the keys that could stand between ids and the pooled rows of the `served` tables."""
    others = {k for k in weights.matrices if k not in served and not key_names.kind_of(k)}
    own_stems = {key_names.stem(name) for name in (*served, *features)}
    other_stems = {key_names.stem(key) for key in others}
    modules = tuple(k.removesuffix("weight") for k in served if k.split(".")[-1] == "weight")
    rows = {tuple(weights.state[key].shape[:1]) for key in served}

    def is_in_lookup(key: str) -> bool:
        if key.startswith(modules):
            return True
        tensor, kind = weights.state[key], key_names.kind_of(key)
        is_table = key in others and tensor.shape[1] > 1
        is_map = bool(kind) or not (tensor.dtype.is_floating_point or is_table)
        if not is_map and (is_table or key_names.is_layer_weight(key)):
            return False
        if not kind and (key.endswith("token_type_ids") or _is_identity(tensor)):
            return False

        # The tensor belongs to the table that it is named after, or else to the nearest tables.
        depth = max(shared_depth(key, table) for table in served)
        parts = key.split(".")[depth:]
        named = key_names.words(".".join(parts))
        own = [len(stem) for stem in own_stems if key_names.contains(named, stem)]
        rivals = other_stems - {key_names.stem(key)} if key in others else other_stems
        # A processor is named after a feature, which may read any table.
        if kind == key_names.PROCESSOR:
            rivals = rivals & set(map(key_names.stem, parts))
        other = [len(stem) for stem in rivals if key_names.contains(named, stem)]
        if own or other:
            return max(own, default=0) >= max(other, default=0)
        is_nearest = all(shared_depth(key, table) <= depth for table in others if table != key)
        return is_nearest and (
            is_map or (tensor.shape[1:] in ((), (1,)) and tuple(tensor.shape[:1]) in rows)
        )

    return list(filter(is_in_lookup, keys))


def describe(keys: Sequence[str]) -> str:
    kinds: dict[str | None, list[str]] = {}
    for key in keys:
        kinds.setdefault(key_names.kind_of(key), []).append(key)
    return "; ".join(
        ", ".join(own[:_NAMED_AT_MOST])
        + (f" and {len(own) - _NAMED_AT_MOST} more" if len(own) > _NAMED_AT_MOST else "")
        + (f" (probably {kind})" if kind else "")
        for kind, own in kinds.items()
    )


def ignore_line(weights: Weights, keys: Sequence[str], listed: Sequence[str] = ()) -> str:
    """Returns the spec's `ignore` line. In a long list, one pattern covers an unused module."""
    counts = Counter(key.rpartition(".")[0] for key in keys)

    def pattern(key: str) -> str:
        module = key.rpartition(".")[0]
        whole = f"{escape(module)}.*"
        is_long = len(keys) > _NAMED_AT_MOST and module and counts[module] > 1
        return whole if is_long and not any(_matches(k, whole) for k in weights.used) else key

    patterns = dict.fromkeys([*listed, *map(pattern, keys)])
    return f"ignore = {json.dumps(list(patterns), ensure_ascii=False)}"


def _matches(key: str, pattern: str) -> bool:
    """Whether the key matches. The pattern may omit the prefixes of wrappers such as DDP."""
    return key == pattern or fnmatchcase(key, pattern) or fnmatchcase(key, f"*.{pattern}")


def _modules_of(key: str) -> set[str]:
    """Returns the paths of the modules that hold the tensor."""
    return {key[:index] for index, letter in enumerate(key) if letter == "."}


def shared_depth(first: str, second: str) -> int:
    """Counts the modules that hold both tensors."""
    return len(_modules_of(first) & _modules_of(second))


def _is_identity(tensor: Stored) -> bool:
    """Whether the tensor is 0, 1, 2, ..., like a transformer's `position_ids`, so remaps no id."""
    count = tensor.shape.numel()
    if tensor.dtype not in (torch.int32, torch.int64) or count < 2:
        return False
    return torch.equal(tensor[:].flatten(), torch.arange(count, dtype=tensor.dtype))


def _is_tied(tensor: Stored, used: Stored) -> bool:
    """Compares values as well as storage, because some formats copy a tied weight for each key."""
    tensor, used = quantized.unwrap(tensor)[0], quantized.unwrap(used)[0]
    if (tensor.shape, tensor.dtype) != (used.shape, used.dtype) or not tensor.shape:
        return False
    if isinstance(tensor, torch.Tensor) and isinstance(used, torch.Tensor):
        if tensor.layout != torch.strided or tensor.is_meta:
            return False
        if (tensor.data_ptr(), tensor.stride()) == (used.data_ptr(), used.stride()):
            return True
    # Two tensors that are still filled with their initial constant are equal by chance.
    if not torch.equal(tensor[:1], used[:1]) or tensor[:256].min() == tensor[:256].max():
        return False
    chunks = (slice(i, i + _COMPARED_ROWS) for i in range(0, len(tensor), _COMPARED_ROWS))
    return all(torch.equal(tensor[rows], used[rows]) for rows in chunks)
