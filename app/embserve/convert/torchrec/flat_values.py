"""Runs a model on jagged tensors whose flat values are padded matrices, laid out end to end.

Code that treats each value by itself, as a lookup or a linear layer does, needs no help. This mode
follows which tensors are a key's values, lengths and offsets, and steps in wherever bags are read.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from embserve.convert.export.user_lines import calling
from embserve.convert.torchrec.bag_operations import BagOperations
from embserve.convert.torchrec.ledger import Role
from embserve.convert.torchrec.needs import PAD_FIRST
from embserve.errors import ModelError
from embserve.model.graph import find_all

_Options = Mapping[str, Any]

_CASTS = frozenset(
    [
        "to",
        "type",
        "type_as",
        "long",
        "int",
        "float",
        "half",
        "double",
        "cpu",
        "cuda",
        "contiguous",
        "clone",
        "detach",
    ]
)
_POINTWISE = _CASTS | frozenset(
    [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "rdiv",
        "floor_divide",
        "floordiv",
        "remainder",
        "mod",
        "fmod",
        "pow",
        "abs",
        "neg",
        "sqrt",
        "exp",
        "log",
        "log1p",
        "sigmoid",
        "tanh",
        "clamp",
        "clamp_min",
        "clamp_max",
        "clip",
        "minimum",
        "maximum",
        "where",
        "masked_fill",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "and",
        "or",
        "xor",
        "invert",
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
        "bitwise_not",
        "logical_and",
        "logical_or",
        "logical_not",
        "zeros_like",
        "ones_like",
        "full_like",
    ]
)
# These take only a type or a shape from their other tensors.
_READ_ONLY_THE_FIRST = frozenset(["to", "type_as", "expand_as", "view_as"])
_ID_TYPES = {torch.int32, torch.int64}


class FlatValues(TorchFunctionMode):
    def __init__(self, bags: BagOperations) -> None:
        super().__init__()
        self._bags, self._ledger = bags, bags.ledger
        self._reshaped_at: dict[str, str] = {}

    def finish(self, results: Sequence[Tensor]) -> None:
        for key in self._ledger.keys_behind(results):
            self._bags.needs.unpadded[key] = self._reshaped_at.get(key, "")

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: _Options | None = None,
    ) -> Any:
        return self._call(func, args, kwargs or {})

    def _call(self, func: Callable[..., Any], args: Any, kwargs: _Options) -> Any:
        name, parts = getattr(func, "__name__", "").removesuffix(".default"), self._ledger.parts
        is_fbgemm = str(func).startswith("fbgemm.")
        tensors = find_all(Tensor, [args, *kwargs.values()])
        if name == "ones":
            return self._ledger.noted(func(*args, **kwargs), Role("ones"))
        if not (is_fbgemm or any(map(self._ledger.knows, tensors))):
            return func(*args, **kwargs)
        joined = [own for own in tensors if own in parts]
        by_key = name in self._bags.by_name or name == "diff" or _is_pointwise(name)
        if joined and by_key and all(own.dim() != 1 or own in parts for own in tensors):
            return self._for_each_key(func, args, kwargs, len(parts[joined[0]]))
        if name in self._bags.by_name and (is_fbgemm or func is getattr(functional, name)):
            return self._bags.by_name[name](*args, **kwargs)
        if is_fbgemm:
            raise ModelError(f"embserve has no {func}: {PAD_FIRST}")
        known = self._on_marks(name, args, kwargs) if args and torch.is_tensor(args[0]) else None
        known = self._on_values(name, *args, *kwargs.values()) if known is None else known
        return self._plain(func, name, args, kwargs, tensors) if known is None else known

    def _for_each_key(self, func: Any, args: Any, kwargs: _Options, count: int) -> Tensor:
        def for_key(index: int) -> Any:
            def part(own: Tensor) -> Tensor:
                return self._ledger.by_key(own, count)[index] if own in self._ledger.parts else own

            return self._call(func, *pytree.tree_map_only(Tensor, part, (args, kwargs)))

        return self._ledger.joined([for_key(index) for index in range(count)])

    def _on_marks(self, name: str, args: Any, kwargs: _Options) -> Any:
        """Follows the usual ways between offsets, lengths and the longest length."""
        ledger, first = self._ledger, args[0]
        if name == "max" and not (args[1:] or kwargs):
            roles = [ledger.role(own, "lengths") for own in ledger.parts.get(first, [first])]
            return self._bags.longest(first, [r.key for r in roles if r]) if all(roles) else None
        if not (role := ledger.role(first, "offsets", "ends", "longest")):
            return None
        match role.kind, name, *args[1:]:
            case "offsets", "diff":
                return self._bags.padded[role.key].lengths
            case "offsets", "__getitem__", slice(start=None | 0, stop=-1, step=None):
                return ledger.noted(first[:-1], Role("starts", role.key))
            case "offsets", "__getitem__", slice(start=1, stop=None, step=None):
                return ledger.noted(first[1:], Role("ends", role.key))
            case "ends", "sub", other if ledger.role(other, "starts") == Role("starts", role.key):
                return self._bags.padded[role.key].lengths
            case "longest", "item":
                return role.number
            case "longest", "clamp" | "clamp_min" | "clamp_max", *bounds:
                names = ["max"] if name == "clamp_max" else ["min", "max"]
                given, number = dict(zip(names, bounds, strict=False)) | dict(kwargs), role.number
                choices: dict[str, Any] = {"min": torch.sym_max, "max": torch.sym_min}
                for bound, choose in choices.items():
                    number = number if given.get(bound) is None else choose(number, given[bound])
                return ledger.noted(first.clamp(**given), replace(role, number=number))
        return None

    def _on_values(self, name: str, first: Any, *rest: Any) -> Any:
        """Follows keys into and out of a tensor that holds several, and finds position weights."""
        if name in ("cat", "concat") and rest in ((), (0,)):
            return self._ledger.joined(first)
        if name == "split" and (parts := self._ledger.parts.get(first)):
            sizes = rest[0] if isinstance(rest[0], list | tuple) else [rest[0]] * len(parts)
            is_by_key = list(map(str, sizes)) == [str(part.shape[0]) for part in parts]
            return tuple(parts) if is_by_key else None
        if name in ("gather", "index_select", "__getitem__") and first.dim() == 1:
            for role in filter(None, (self._ledger.role(own, "positions") for own in rest)):
                return self._bags.position_weights(first, role.key)
        return None

    def _plain(
        self, func: Any, name: str, args: Any, kwargs: _Options, tensors: list[Tensor]
    ) -> Any:
        """Runs a call as it is, and notes what its result is."""
        ledger = self._ledger
        result = func(*(map(ledger.number, args) if name == "arange" else args), **kwargs)
        if not (made := find_all(Tensor, result)) or name.startswith("new_"):
            return result
        read = tensors[:1] if name in _READ_ONLY_THE_FIRST else tensors
        parts = [part for own in read for part in ledger.parts.get(own, [own])]
        if result is read[0]:
            if name.endswith("_"):
                self._changed_in_place(result)
        elif name in _CASTS and {result.dtype, read[0].dtype} <= _ID_TYPES:
            ledger.roles[result] = ledger.roles.get(read[0])
        elif any(ledger.role(own, "offsets", "starts", "ends") for own in parts):
            raise ModelError(f"the model computes with a jagged tensor's offsets: {PAD_FIRST}")
        elif _is_pointwise(name):
            ledger.roles[result] = self._on_whole_bags(func, args, kwargs, read)
        self._follow(made, [own for own in read if ledger.flat.get(own)])
        return result

    def _on_whole_bags(
        self, func: Any, args: Any, kwargs: _Options, read: list[Tensor]
    ) -> Role | None:
        """Repeats a call on the stand-ins for whole bags, if its tensors all have one."""
        roles = {id(own): self._ledger.role(own, "values") for own in read}
        whole = {own: role.bags for own, role in roles.items() if role and role.bags is not None}
        keys = {role.key for role in roles.values() if role}
        if len(whole) < len(roles) or len(keys) != 1:
            return None
        args, kwargs = pytree.tree_map(lambda own: whole.get(id(own), own), (args, kwargs))
        return Role("values", keys.pop(), bags=func(*args, **kwargs))

    def _changed_in_place(self, tensor: Tensor) -> None:
        role = self._ledger.roles.pop(tensor, None)
        if tensor in self._ledger.parts or (role and (role.is_sent or role.kind == "lengths")):
            raise ModelError("the model changes a jagged tensor in place: make a new one")

    def _follow(self, made: Sequence[Tensor], flat: Sequence[Tensor]) -> None:
        keys = self._ledger.keys_behind(flat)
        self._ledger.flat.update((own, keys) for own in made if keys)
        if len(flat) > 1 and not any(own in self._ledger.parts for own in flat):
            self._bags.needs.link(keys)
        if flat and str(made[0].shape[:1]) != str(flat[0].shape[:1]):
            self._reshaped_at = dict.fromkeys(keys, calling(sys._getframe())) | self._reshaped_at


def _is_pointwise(name: str) -> bool:
    """Takes `mod` for `__mod__`, but not `clamp` for `clamp_`, which works in place."""
    return (name.strip("_") if name.startswith("__") else name) in _POINTWISE
