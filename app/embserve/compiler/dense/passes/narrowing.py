"""Moves a demand for part of an axis back through the graph, so that the rest is never computed.

`demand.py` and `masks.py` each say where demands come from, and how to cut a value to fit one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.rewrite import rewrite
from embserve.compiler.dense.ir.values import Use, Value, in_order

Key = TypeVar("Key")  # Says which positions of an axis are needed.


class Narrowing(ABC, Generic[Key]):
    def __init__(self, build: Builder) -> None:
        self.build = build
        # For each value, the axes along which it is computed only in part.
        self.narrowed: dict[Value, dict[int, Key]] = {}

    @abstractmethod
    def own_demands(self, value: Value, operand: int) -> dict[int, Key]:
        """Returns the part of an operand that the value needs even when all of it is needed."""

    @abstractmethod
    def merge(self, a: Key, b: Key) -> Key | None:
        """Returns a demand that serves two users, or None if they need the whole axis."""

    @abstractmethod
    def source_axis(self, value: Value, axis: int, key: Key) -> int | None:
        """Returns the operands' axis that is cut to narrow the value, or None to keep it whole."""

    @abstractmethod
    def cut(self, use: Use, label: int, key: Key, held: Key | None) -> Use:
        """Returns part of a value, of which the part `held` was computed. None means all of it."""

    @abstractmethod
    def finish(self, value: Value, operands: list[Use]) -> Use:
        """Rebuilds a value from operands that are cut along the value's narrowed axes."""

    def held(self, use: Use, label: int) -> Key | None:
        """Returns the part of an original operand that is computed along one of its user's axes."""
        return self.narrowed[use.value].get(use.axes.index(label)) if label in use.axes else None

    def run(self, roots: Sequence[Value]) -> list[Value]:
        wanted: dict[Value, dict[int, Key]] = {root: {} for root in roots}
        passed: dict[Value, dict[int, Key]] = {}
        for value in reversed(in_order(roots)):
            self.narrowed[value], passed[value] = {}, {}
            for axis, key in wanted[value].items():
                if (source := self.source_axis(value, axis, key)) is not None:
                    self.narrowed[value][axis] = passed[value][source] = key
            for index, use in enumerate(value.operands):
                demands = self.own_demands(value, index) | passed[value]
                own = {axis: demands[n] for axis, n in enumerate(use.axes) if n in demands}
                others = wanted.get(use.value, own)
                merged = {a: self.merge(key, others[a]) for a, key in own.items() if a in others}
                wanted[use.value] = {a: key for a, key in merged.items() if key is not None}

        def narrow(value: Value, operands: list[Use]) -> Use:
            for label, key in passed[value].items():
                operands = [
                    self.cut(new, label, key, self.held(old, label)) if label in new.axes else new
                    for old, new in zip(value.operands, operands, strict=True)
                ]
            return self.finish(value, operands)

        return rewrite(roots, narrow)
