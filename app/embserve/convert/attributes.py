"""Finds the tensors that a module holds outside of its parameters and buffers."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

_DEEPEST = 6
# A larger container holds data, such as the names of a million items, and no weights.
_MOST_ITEMS = 1000


def tensors_under(
    path: str, value: Any, is_wanted: Callable[[str], bool], seen: set[int], depth: int = 0
) -> Iterator[tuple[str, torch.Tensor]]:
    """Looks into containers and plain objects, apart from those in `seen`, to which it adds."""
    if not is_wanted(path) or isinstance(value, str | int | float | None | type | ModuleType):
        return
    if torch.is_tensor(value):
        yield path, value
    elif depth < _DEEPEST and id(value) not in seen:
        seen.add(id(value))
        for step, inner in _steps(value):
            yield from tensors_under(path + step, inner, is_wanted, seen, depth + 1)


def _steps(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, inner in items if len(value) <= _MOST_ITEMS else ():
            if isinstance(key, str | int):
                yield f"[{key!r}]", inner
    elif not isinstance(value, torch.optim.Optimizer):
        held = dict(getattr(value, "__dict__", {}))
        if isinstance(value, torch.nn.Module):
            held |= held.pop("_parameters") | held.pop("_buffers") | held.pop("_modules")
        yield from ((f".{name}", inner) for name, inner in held.items())
