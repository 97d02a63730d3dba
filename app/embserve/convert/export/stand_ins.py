"""Replaces functions that would turn a symbolic size into a plain number while export runs.

Python requires `len`, `int` and `float` to return plain numbers, and `math` and NumPy convert their
arguments. Export then fixes the size at the example's value.
"""

import builtins
import inspect
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from embserve.model.graph import find_all

# The globals of one of the Python modules that hold the model's code.
Namespace = dict[str, Any]


class StandIn(NamedTuple):
    home: ModuleType | type
    name: str
    replacement: Any


@contextmanager
def standing_in(stand_ins: Collection[StandIn], code: Collection[Namespace]) -> Iterator[None]:
    """Makes `code` call the replacements, under whatever names it has imported the originals."""
    with ExitStack() as stack:
        for home, name, replacement in stand_ins:
            # While it traces, torch wraps the functions that are marked with `torch.fx.wrap`.
            original = getattr(home, name)
            originals = original, getattr(original, "__wrapped__", original)
            # Torch needs the real builtins, so only the model's own globals shadow them.
            if home is not builtins:
                stack.enter_context(patch.object(home, name, replacement))
            for namespace in code:
                for alias, own in list(namespace.items()):
                    if any(own is known for known in originals):
                        namespace[alias] = replacement
                        stack.callback(namespace.__setitem__, alias, own)
                if home is builtins and name not in namespace:
                    namespace[name] = replacement
                    stack.callback(namespace.pop, name)
        yield


def for_symbols(home: ModuleType, name: str, symbolic: Callable[..., Any], *kinds: type) -> StandIn:
    """Calls `symbolic` if an argument holds a symbol or one of `kinds`, and else the original."""
    original = getattr(home, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        is_symbolic = any(find_all(kind, args) for kind in (torch.SymInt, torch.SymFloat, *kinds))
        return (symbolic if is_symbolic else original)(*args, **kwargs)

    if not isinstance(original, type):
        return StandIn(home, name, call)

    class Cast(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original)

    # Python forbids subclasses of `range`.
    return StandIn(home, name, Cast(name, () if original is range else (original,), {}))


def _for_tensors(home: ModuleType, name: str) -> StandIn:
    """Skips a conversion between NumPy and torch, for a tensor that stands in for an array."""
    original = getattr(home, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        is_plain = len(args) == 1 and not kwargs and torch.is_tensor(args[0])
        return args[0] if is_plain else original(*args, **kwargs)

    return StandIn(home, name, call)


def _len(value: Any) -> Any:
    own = getattr(type(value), "__len__", None)
    return own(value) if inspect.isfunction(own) else len(value)


def _as_tensor(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[Any], torch.Tensor]:
    return lambda number: function(torch.scalar_tensor(number))


# Code can't tell these from the originals, so every export uses them.
EXACT = StandIn(builtins, "len", _len), for_symbols(math, "sqrt", lambda size: size**0.5)
# These can break code such as `dtype=float` or `np.tile(...).astype(int)`, so only a retry does.
LOOSE = (
    for_symbols(builtins, "int", torch.sym_int),
    for_symbols(builtins, "float", torch.sym_float),
    for_symbols(builtins, "range", torch.arange),
    for_symbols(math, "log", _as_tensor(torch.log)),
    for_symbols(math, "log2", _as_tensor(torch.log2)),
    for_symbols(np, "sqrt", lambda size: size**0.5),
    for_symbols(np, "arange", torch.arange),
    for_symbols(np, "tile", lambda values, counts: torch.as_tensor(values).tile(counts)),
    _for_tensors(np, "array"),
    _for_tensors(torch, "from_numpy"),
)
