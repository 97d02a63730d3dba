"""Remembers, for as long as a tensor lives, what it has to do with the model's keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from embserve.errors import ModelError
from embserve.model.graph import find_all

# `starts` and `ends` are the offsets without the last, and without the first.
Kind = Literal["values", "ones", "positions", "lengths", "offsets", "starts", "ends", "longest"]


@dataclass(frozen=True)
class Role:
    kind: Kind
    key: str = ""
    matrix: Tensor | None = None  # The same values by row, if they are at hand.
    is_sent: bool = False  # They are the request's own ids or weights, padded with zeros.
    # Stands for the same values in whole bags, which the server pools without padding them.
    bags: Tensor | None = None
    number: Any = None  # The value of a `longest`, as a size.


class Ledger:
    def __init__(self) -> None:
        self.roles: Any = WeakIdKeyDictionary()
        self.parts: Any = WeakIdKeyDictionary()  # Of a tensor that holds several keys, by key.
        self.flat: Any = WeakIdKeyDictionary()  # The keys from whose flat values a tensor comes.

    def knows(self, tensor: Tensor) -> bool:
        return tensor in self.roles or tensor in self.parts or bool(self.flat.get(tensor))

    def role(self, value: Any, *kinds: Kind) -> Role | None:
        role: Role | None = self.roles.get(value) if torch.is_tensor(value) else None
        return role if role and role.kind in kinds else None

    def key_of(self, tensor: Tensor, *kinds: Kind) -> str:
        if role := self.role(tensor, *kinds):
            return role.key
        raise ModelError(
            "the model divides values into bags by lengths or offsets that it has computed: use a "
            "key's own `lengths()` or `offsets()`, and cut or mask the bags after padding them"
        )

    def keys_behind(self, values: Sequence[Any]) -> frozenset[str]:
        return frozenset().union(*(self.flat.get(t, ()) for t in find_all(Tensor, list(values))))

    def by_key(self, joined: Tensor, count: int) -> list[Tensor]:
        if len(parts := self.parts.get(joined, [joined])) != count:
            raise ModelError(
                "a KeyedJaggedTensor's keys can't be told apart in tensors that the model has "
                "computed: change each key's JaggedTensor, and join them with `from_jt_dict`"
            )
        return list(parts)

    def number(self, size: Any) -> Any:
        """Turns the result of `lengths.max()` into a size that export can follow."""
        return role.number if (role := self.role(size, "longest")) else size

    def noted(self, tensor: Tensor, role: Role) -> Tensor:
        self.roles[tensor] = role
        return tensor

    def flattened(self, role: Role) -> Tensor:
        assert role.matrix is not None
        flat = self.noted(role.matrix.flatten(0, 1), role)
        self.flat[flat] = frozenset([role.key])
        return flat

    def joined(self, tensors: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(tensors))
        self.parts[joined] = [part for own in tensors for part in self.parts.get(own, [own])]
        self.flat[joined] = self.keys_behind(tensors)
        return joined
