"""Skips the positions that a mask provably removes, such as the padding of a history.

Each row computes its *window*: the shortest range that holds every position that is still needed.
Work that only masked users read then runs on the window alone. The window comes from the mask's own
values, so it is right for padding on either side, and for holes, which are simply computed.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.ir.rewrite import remake
from embserve.compiler.dense.ir.sizes import Polynomial, Size, product
from embserve.compiler.dense.ir.values import BOOL, INTEGER, Use, Value
from embserve.compiler.dense.passes.bounds import peak
from embserve.compiler.dense.passes.narrowing import Narrowing

# In fp32, the exponential of anything below minus this number is exactly 0.
_UNDERFLOW = 104
# Windows make a step run row by row, which costs more than it saves on a shorter axis.
_SHORTEST_AXIS = 16


class _Need(NamedTuple):
    positions: Value  # True at each position that one user needs.
    is_mask: bool  # A slice or an index joins a mask's window, but isn't worth one of its own.


_Needs = frozenset[_Need]


def skip_masked(build: Builder, roots: Sequence[Value]) -> list[Value]:
    """Returns the windows, which must run first, and then the new roots."""
    masks = _Masks(build, roots)
    rewritten = masks.run(roots)
    return [window for window, _, _ in masks.windows.values()] + rewritten


def _is_long(size: Size) -> bool:
    return isinstance(size, Polynomial) or size >= _SHORTEST_AXIS


class _Masks(Narrowing[_Needs]):
    def __init__(self, build: Builder, roots: Sequence[Value]) -> None:
        super().__init__(build)
        self.windows: dict[_Needs, tuple[Value, Size, Size]] = {}
        self._unmasked_keys = cache(self._find_unmasked_keys)
        # The values that depend on no matrix product, and so can be computed ahead of all of them.
        self._light: set[Value] = set()
        # For each value, the axes along which narrowing it would shorten a product or a norm.
        self._heavy: dict[Value, set[int]] = {}
        for value in ir.in_order(roots):
            multiplies = isinstance(value.op, ir.Linear | ir.Dot | ir.Pairs)
            if not multiplies and all(use.value in self._light for use in value.operands):
                self._light.add(value)
            is_costly = multiplies or isinstance(value.op, ir.Rowwise)
            behind = {use.axes[axis] for use in value.operands for axis in self._heavy[use.value]}
            self._heavy[value] = {
                axis
                for axis in range(len(value.shape))
                if (is_costly or axis in behind) and axis not in value.made
            }
            if isinstance(value.op, ir.Rowwise) and len(value.shape) in behind:
                self._heavy[value].update(value.made)

    def own_demands(self, value: Value, operand: int) -> dict[int, _Needs]:
        if isinstance(value.op, ir.Dot):
            need = self._weighted_positions(value)
        elif isinstance(value.op, ir.Slice | ir.Take) and operand == 0:
            need = self._picked_positions(value)
        else:
            return self._selected_positions(value, operand)
        return {len(value.shape): frozenset([need])} if need else {}

    def merge(self, a: _Needs, b: _Needs) -> _Needs:
        return a | b

    def source_axis(self, value: Value, axis: int, key: _Needs) -> int | None:
        pays = axis in self._heavy[value] and any(need.is_mask for need in key)
        if not pays or any(need.positions.scope > value.scope for need in key):
            return None
        if axis not in value.made:
            return axis
        # A softmax over a window is right if the window holds all its weight.
        return len(value.shape) if self._unmasked_keys(value) in key else None

    def cut(self, use: Use, label: int, key: _Needs, held: _Needs | None) -> Use:
        start, size = self._window(key)
        return self.build.slice(use, label, start - (self._window(held)[0] if held else 0), size)

    def finish(self, value: Value, operands: list[Use]) -> Use:
        build, inner = self.build, len(value.shape)
        for index, old in enumerate(value.operands):
            for label, key in self.own_demands(value, index).items():
                held = self.held(old, label)
                if isinstance(value.op, ir.Dot):
                    operands[index] = self.cut(operands[index], label, key, held)
                elif held and label == inner:
                    return self._pick_from_window(value, operands, *self._window(held))
                elif held and label not in self.narrowed[value]:
                    start, size = self._window(held)
                    zero, after = (
                        build.number(0, old.value.dtype),
                        value.shape[label] - start - size,
                    )
                    pieces = [(zero, start), (operands[index], size), (zero, after)]
                    operands[index] = build.concat(pieces, label)
        return remake(build, value, operands)

    def _window(self, key: _Needs) -> tuple[Size, Size]:
        if key not in self.windows:
            masks = [need.positions.whole for need in key]
            self.windows[key] = self.build.window(masks, 0, masks[0].value.shape[0])
        return self.windows[key][1:]

    def _need(self, positions: Use, label: int, is_mask: bool) -> _Need | None:
        others = {n: size for n, size in positions.sizes.items() if n != label}
        value = self.build.reduce("amax", positions, others).value
        is_useful = value.shape and _is_long(value.shape[0]) and (value.scope or not is_mask)
        return _Need(value, is_mask) if is_useful else None

    def _selected_positions(self, value: Value, operand: int) -> dict[int, _Needs]:
        """Finds what `where(mask, x, other)` and `x * mask` need of `x`."""
        if value.maps("mul"):
            mask = value.operands[1 - operand]
        elif value.maps("where") and operand > 0:
            mask = value.operands[0]
        else:
            return {}
        if mask.value.dtype != BOOL or len(mask.axes) != 1 or mask.value not in self._light:
            return {}
        # Attention scores have the sequence's axis twice. Padding those would have to store them.
        (label,) = mask.axes
        if value.shape.count(value.shape[label]) > 1 and self._is_scores(value):
            return {}
        if operand == 2:
            mask = self.build.map("eq", mask, self.build.number(0), dtype=BOOL)
        need = self._need(mask, label, is_mask=True)
        return {label: frozenset([need])} if need else {}

    @staticmethod
    def _is_scores(value: Value) -> bool:
        while isinstance(value.op, ir.Map | ir.Rowwise):
            value = max(value.operands, key=lambda use: len(use.axes)).value
        return isinstance(value.op, ir.Dot)

    def _picked_positions(self, value: Value) -> _Need | None:
        build, source = self.build, value.operands[0]
        if not any(source.axes[axis] == len(value.shape) for axis in self._heavy[source.value]):
            return None
        positions = build.ramp(0, 1, {0: value.inner[0]})
        if isinstance(value.op, ir.Slice) and value.op.step == 1:
            start, size = value.op.start, product(value.shape[axis] for axis in value.made)
            after = build.map("le", build.number(start, INTEGER), positions, dtype=BOOL)
            before = build.map("lt", positions, build.number(start + size, INTEGER), dtype=BOOL)
            return self._need(build.map("minimum", after, before, dtype=BOOL), 0, is_mask=False)
        index = value.operands[-1]
        if isinstance(value.op, ir.Take) and not index.axes and index.value in self._light:
            picked = build.map("eq", positions, self._from_start(value), dtype=BOOL)
            return self._need(picked, 0, is_mask=False)
        return None

    def _from_start(self, take: Value) -> Use:
        """Returns the index of a `Take`, counted from the start of the axis."""
        assert isinstance(take.op, ir.Take)
        build, index = self.build, take.operands[1]
        if not take.op.wraps:
            return index
        is_negative = build.map("lt", index, build.number(0, INTEGER), dtype=BOOL)
        wrapped = build.map("add", index, build.number(take.inner[0], INTEGER), dtype=INTEGER)
        return build.map("where", is_negative, wrapped, index, dtype=INTEGER)

    def _pick_from_window(self, value: Value, operands: list[Use], start: Size, size: Size) -> Use:
        build, inner = self.build, len(value.shape)
        if isinstance(value.op, ir.Slice):
            count = product(value.shape[axis] for axis in value.made)
            picked = build.slice(operands[0], inner, value.op.start - start, count)
            return picked.renamed({inner: value.made[0]} if value.made else {})
        assert isinstance(value.op, ir.Take)
        index = build.map(
            "sub", self._from_start(value), build.number(start, INTEGER), dtype=INTEGER
        )
        return build.take(ir.Take(False, value.op.node), operands[0], inner, size, index)

    def _weighted_positions(self, dot: Value) -> _Need | None:
        """Finds what a product with the weights of a masked softmax needs of both operands."""
        for use in dot.operands:
            sums_over_keys = use.value.made and use.axes[use.value.made[0]] == len(dot.shape)
            if sums_over_keys and (need := self._unmasked_keys(use.value)):
                return need
        return None

    def _find_unmasked_keys(self, softmax: Value) -> _Need | None:
        if not isinstance(softmax.op, ir.Rowwise) or softmax.op.function == "normalize":
            return None
        build, label = self.build, len(softmax.shape)
        bias, scores = self._split_bias(softmax.operands[0])
        if not bias or label not in bias.axes:
            return None
        # A key has no weight if its bias is further below the highest than the scores can make up.
        gap = 2.02 * peak(scores) + _UNDERFLOW
        constants = [v.op for v in ir.in_order([bias.value]) if isinstance(v.op, ir.Constant)]
        if not any(op.weights.compute().float().abs().max() >= gap for op in constants):
            return None
        highest = build.reduce("amax", bias, {label: softmax.inner[0]})
        removed = build.map("le", build.map("sub", bias, highest), build.number(-gap), dtype=BOOL)
        return self._need(
            build.map("eq", removed, build.number(0), dtype=BOOL), label, is_mask=True
        )

    def _split_bias(self, scores: Use) -> tuple[Use | None, Use]:
        """Splits a softmax's input into its masks, as one bias, and the bare scores."""
        build = self.build
        if not scores.value.maps("add", "where"):
            return None, scores
        *condition, first, second = build.open(scores)[0]
        heavy = [use for use in (*condition, first, second) if use.value not in self._light]
        if len(heavy) != 1 or heavy == condition:
            return None, scores
        bias, bare = self._split_bias(heavy[0])
        terms = [bias or build.number(0) if use is heavy[0] else use for use in (first, second)]
        if condition:
            return build.map("where", *condition, *terms), bare
        return build.map("add", *terms) if bias else second if first is heavy[0] else first, bare
