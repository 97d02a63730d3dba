"""Takes the jagged tensors of an example apart by key, and builds others like them."""

from collections.abc import Mapping
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from embserve.convert.export.entry import Entry
from embserve.errors import ModelError


class Example:
    def __init__(self, entry: Entry) -> None:
        self._leaves: dict[str, Any] = entry.example
        self.tensors = {name: t for name, t in entry.example.items() if torch.is_tensor(t)}
        self.bags: dict[str, JaggedTensor] = {}
        self._keys: dict[str, list[str]] = {}
        for path, (name, leaf) in zip(entry.paths, self._leaves.items(), strict=True):
            if isinstance(leaf, KeyedJaggedTensor):
                if leaf.variable_stride_per_key():
                    raise ModelError(
                        f"the keys of {name!r} have batch sizes of their own (VBE): give an "
                        "example that has a bag of each key for each row"
                    )
                self._add(name, [(key, leaf[key]) for key in leaf.keys()])  # noqa: SIM118
            elif isinstance(leaf, JaggedTensor):
                self._add(name, [(name if path[-1].isdigit() else path[-1], leaf)])
        if len(rows := {len(bag.lengths()) for bag in self.bags.values()}) != 1:
            raise ModelError(f"the example's keys must have one number of rows, not {sorted(rows)}")

    def leaves(
        self, tensors: Mapping[str, torch.Tensor], bags: Mapping[str, JaggedTensor]
    ) -> list[Any]:
        """Returns what `Entry.call` takes, with these tensors and bags in the example's places."""

        def leaf(name: str, like: Any) -> Any:
            if torch.is_tensor(like):
                return tensors.get(name, like)
            own = {key: bags[key] for key in self._keys[name]}
            return keyed(own) if isinstance(like, KeyedJaggedTensor) else own.popitem()[1]

        return [leaf(name, like) for name, like in self._leaves.items()]

    def _add(self, name: str, bags: list[tuple[str, JaggedTensor]]) -> None:
        self._keys[name] = [key for key, _ in bags]
        for key, bag in bags:
            if key in self.bags or key in self.tensors:
                raise ModelError(f"two inputs would have the name {key!r}: rename one of the keys")
            weights = bag.weights_or_none()
            if bag.values().dim() != 1 or bag.values().is_floating_point():
                raise ModelError(
                    f"the values of {key!r} must be ids: pass numbers as the weights of a key, "
                    "and vectors as a padded tensor"
                )
            if weights is not None and weights.shape != bag.values().shape:
                raise ModelError(f"the weights of {key!r} must be one number for each id")
            self.bags[key] = bag


def keyed(bags: Mapping[str, JaggedTensor]) -> KeyedJaggedTensor:
    parts = list(bags.values())
    if not parts:
        return KeyedJaggedTensor.empty()
    is_weighted = all(bag.weights_or_none() is not None for bag in parts)
    return KeyedJaggedTensor(
        keys=list(bags),
        values=torch.cat([bag.values() for bag in parts]),
        weights=torch.cat([bag.weights() for bag in parts]) if is_weighted else None,
        lengths=torch.cat([bag.lengths() for bag in parts]),
        stride=parts[0].lengths().shape[0],
    )
