"""Finds and names the tensors in a model's arguments or results, and puts others in their place.

`torch.export` takes only the containers that torch knows. People also use dataclasses, their own
mappings, and objects such as RecBole's `Interaction`, whose methods the model may call.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from embserve.convert.torchrec_types import JAGGED, is_torchrec
from embserve.errors import ModelError

# The keys, field names and positions that lead from a structure to one of its tensors.
Path = tuple[str, ...]
_Builder = Callable[[dict[Any, Any]], Any]


def fields_of(value: Any) -> dict[Any, Any] | None:
    """Returns what the value holds by name, or None if it has no named parts."""
    if _is_tensor(value) or isinstance(value, torch.nn.Module | type | ModuleType):
        return None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if hasattr(type(value), "__getitem__"):
        for listing in "keys", "columns", "__iter__":
            with suppress(AttributeError, LookupError, TypeError):
                keys = getattr(value, listing)
                keys = list(keys() if callable(keys) else keys)
                if isinstance(value, Mapping) or all(isinstance(key, str) for key in keys):
                    return {key: value[key] for key in keys}
        # An object that can't list its keys probably looks them up in the dict that it holds.
        inner = [own for own in getattr(value, "__dict__", {}).values() if isinstance(own, dict)]
        with suppress(AttributeError, LookupError, TypeError):
            if len(inner) == 1 and all(value[key] is own for key, own in inner[0].items()):
                return dict(inner[0])
    slots = [slot for slot in getattr(type(value), "__slots__", ()) if hasattr(value, slot)]
    return getattr(value, "__dict__", None) or {s: getattr(value, s) for s in slots} or None


def tensors_in(value: Any, around: tuple[int, ...] = ()) -> list[tuple[Path, torch.Tensor]]:
    """Lists the tensors in order. One of TorchRec's jagged tensors counts as a single tensor.

    `around` has the enclosing objects, so that a cycle ends.
    """
    found = []
    for keys, leaf in pytree.tree_leaves_with_path(value, _has_own_keys):
        path = tuple(map(_text, keys))
        if is_torchrec(leaf, "Awaitable"):  # A sharded collection's result.
            found += [((*path, *rest), tensor) for rest, tensor in tensors_in(leaf.wait(), around)]
        elif _is_tensor(leaf):
            found.append((path, leaf))
        elif id(leaf) not in around and (fields := fields_of(leaf)):
            inner = tensors_in(dict(fields), (*around, id(leaf)))
            found += [((*path, *rest), tensor) for rest, tensor in inner]
    return found


def filler(value: Any, around: tuple[int, ...] = ()) -> Callable[[Iterator[torch.Tensor]], Any]:
    """Returns a function that copies `value`, with other tensors in the order of `tensors_in`."""
    if _is_tensor(value):
        return next
    leaves, layout = pytree.tree_flatten(value, _has_own_keys)
    if not layout.is_leaf():
        parts = [filler(leaf, around) for leaf in leaves]
        return lambda tensors: pytree.tree_unflatten([part(tensors) for part in parts], layout)
    if not tensors_in(value, around):
        return lambda _: value
    fields = dict(fields_of(value) or {})
    fill, build = filler(fields, (*around, id(value))), _builder(value, fields)
    return lambda tensors: build(fill(tensors))


def input_names(paths: Sequence[Path]) -> list[str]:
    """Names inputs by their keys, or by whole paths if two keys are alike.

    Each path starts with an argument's name.
    """
    short = [_from_first_key(path[1:]) or path for path in paths]
    return ["_".join(path) for path in (short if len(set(short)) == len(short) else paths)]


def output_names(paths: Sequence[Path]) -> list[str]:
    keys = ["_".join(_from_first_key(path)) for path in paths]
    return [key if key and keys.count(key) == 1 else f"output_{i}" for i, key in enumerate(keys)]


def leaf_paths(tree: Any) -> list[Path]:
    return [tuple(map(_text, keys)) for keys, _ in pytree.tree_leaves_with_path(tree)]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_torchrec(value, *JAGGED)


def _has_own_keys(value: Any) -> bool:
    """Torch would take these apart into private fields, and lose the keys."""
    return is_torchrec(value, *JAGGED, "KeyedTensor")


def _from_first_key(path: Path) -> Path:
    return next((path[i:] for i, part in enumerate(path) if not part.isdigit()), ())


def _text(key: Any) -> str:
    return str(next(getattr(key, kind) for kind in ("key", "idx", "name") if hasattr(key, kind)))


def _builder(value: Any, fields: dict[Any, Any]) -> _Builder:
    """Finds a way to make an object like `value` from other fields, by trying each way once."""

    def with_attributes(new: dict[Any, Any]) -> Any:
        made = copy.copy(value)
        for name, part in new.items():
            object.__setattr__(made, name, part)
        return made

    def with_inner_dict(new: dict[Any, Any]) -> Any:
        inner = [n for n, own in vars(value).items() if type(own) is dict and [*own] == [*new]]
        return with_attributes(dict.fromkeys(inner, new))

    def with_items(new: dict[Any, Any]) -> Any:
        made = with_objects_swapped(fields)
        for key, part in new.items():
            made[key] = part
        return made

    def with_objects_swapped(new: dict[Any, Any]) -> Any:
        return copy.deepcopy(value, {id(fields[key]): part for key, part in new.items()})

    # A constructor comes first, because it also renews what the object derives from its tensors,
    # such as their length. It must not run a dataclass's `__post_init__` on its own results.
    builders: list[_Builder] = [type(value), lambda new: type(value)(**new)]
    builders += [with_attributes, with_inner_dict, with_objects_swapped, with_items]
    trial = {key: part.clone() if torch.is_tensor(part) else part for key, part in fields.items()}
    for build in builders:
        with suppress(Exception):
            made = build(dict(trial))
            held = fields_of(made) or {}
            same = held.keys() == trial.keys() and all(held[key] is trial[key] for key in trial)
            if same and _settings(made) == _settings(value):
                return build
    raise ModelError(
        f"embserve can't make a {type(value).__name__} that holds other tensors: let its "
        "constructor take a dict of them, or pass a dict as the example"
    )


def _settings(value: Any) -> dict[str, Any]:
    held = getattr(value, "__dict__", {})
    return {name: own for name, own in held.items() if isinstance(own, int | float | str | None)}
