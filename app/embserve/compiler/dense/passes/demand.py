"""Computes only the positions that a slice or an index keeps.

If a model ends with `h[:, -1]`, or gathers each row's last position, its last layer runs for that
one position. A value that its users need different parts of stays whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.rewrite import remake
from embserve.compiler.dense.ir.sizes import Size, product
from embserve.compiler.dense.ir.values import Use, Value
from embserve.compiler.dense.passes.narrowing import Narrowing


class _Pick(NamedTuple):
    op: ir.Slice | ir.Take
    size: Size  # The positions that a slice keeps, or the positions that an index picks from.
    position: Value | None = None


def compute_on_demand(build: Builder, roots: Sequence[Value]) -> list[Value]:
    return _Demand(build).run(roots)


class _Demand(Narrowing[_Pick]):
    def own_demands(self, value: Value, operand: int) -> dict[int, _Pick]:
        inner = len(value.shape)
        if isinstance(value.op, ir.Slice):
            return {inner: _Pick(value.op, product(value.shape[axis] for axis in value.made))}
        if isinstance(value.op, ir.Take) and operand == 0 and not value.operands[1].axes:
            return {inner: _Pick(value.op, value.inner[0], value.operands[1].value)}
        return {}

    def merge(self, a: _Pick, b: _Pick) -> _Pick | None:
        return a if a == b else None

    def source_axis(self, value: Value, axis: int, key: _Pick) -> int | None:
        # If each row picked from a shared value before it is made, each row would have to make it.
        is_shared = key.position is not None and key.position.scope > value.scope
        return None if is_shared or axis in value.made else axis

    def cut(self, use: Use, label: int, key: _Pick, held: _Pick | None) -> Use:
        if held:
            return use
        if isinstance(key.op, ir.Slice):
            return self.build.slice(use, label, key.op.start, key.size, key.op.step)
        assert key.position
        return self.build.take(key.op, use, label, key.size, key.position.whole)

    def finish(self, value: Value, operands: list[Use]) -> Use:
        inner = len(value.shape)
        if self.own_demands(value, 0) and self.held(value.operands[0], inner):
            return operands[0].renamed({inner: value.made[0]} if value.made else {})
        return remake(self.build, value, operands)
