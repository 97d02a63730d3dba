"""Splits work on a concatenation, so that each part of it runs only as often as it must.

A value that depends only on a request's shared rows already has that scope. This pass finds the
shared work that hides inside a value of each row: the user's half of a layer over user and item,
or the candidate's part of a layer that runs for each token of a history.

In int8, a split would give each part of a row's inputs a scale of its own, and a row's answer would
depend on which inputs its request shares. There the pass splits no sum by scope, except in a layer
that was left in fp32 for being lossy. An int8 layer finds its shared inputs as it runs.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import torch

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.builder import Builder, Part
from embserve.compiler.dense.ir.rewrite import remake, rewrite
from embserve.compiler.dense.ir.sizes import Size
from embserve.compiler.dense.ir.values import FLOAT, Scope, Use, Value
from embserve.compiler.dense.ir.weights import Weights
from embserve.compiler.dense.precision import Precision

# How often something runs: its scope, and the axes along which it runs again.
_Rate = tuple[Scope, frozenset[int]]


def hoist(build: Builder, roots: Sequence[Value], precision: Precision) -> list[Value]:
    def split(value: Value, operands: list[Use]) -> Use:
        return _split(build, remake(build, value, operands), precision)

    return rewrite(roots, split)


def _split(build: Builder, use: Use, precision: Precision) -> Use:
    value = use.value
    result = _distribute(build, value, precision)
    if not result and isinstance(value.op, ir.Linear):
        result = _split_linear(
            build, value, value.op, by_scope=not precision.quantizes(value.op.weights.name)
        )
    elif not result and isinstance(value.op, ir.Pairs):
        result = _split_pairs(build, value, value.op)
    elif not result and isinstance(value.op, ir.Reduce) and precision.dtype != "int8":
        result = _split_reduction(build, value, value.op)
    return result.within(use.axes) if result else use


def _runs(build: Builder, use: Use, label: int) -> list[tuple[bool, Size, Size]]:
    """Returns whether each stretch of a concatenation is shared, its start, and its length."""
    parts = build.parts(use, label, use.sizes[label])
    if not any(part.use.value.scope == Scope.REQUEST for part in parts):
        return []
    groups = [
        (own, list(run)) for own, run in groupby(parts, lambda p: p.use.value.scope < Scope.ROW)
    ]
    return [(shared, run[0].first, sum(part.size for part in run)) for shared, run in groups]


def _distribute(build: Builder, value: Value, precision: Precision) -> Use | None:
    """Applies an operation to each stretch of a concatenation, if that leaves some of it shared."""
    if value.scope < Scope.ROW or isinstance(value.op, ir.Output | ir.Concat):
        return None
    for use in value.operands:
        label = use.axes[use.value.made[0]] if isinstance(use.value.op, ir.Concat) else None
        if label is None or label >= len(value.shape):
            continue
        parts = build.parts(use, label, use.sizes[label])
        if precision.dtype == "int8" and len({frozenset({*p.use.axes, label}) for p in parts}) > 1:
            continue  # A later layer would split by these parts' axes only if one is shared.
        runs = _runs(build, use, label)
        cut = [[build.slice(u, label, *run[1:]) for u in value.operands] for run in runs]
        if any(all(u.value.scope < Scope.ROW for u in operands) for operands in cut):
            pieces = [_split(build, remake(build, value, operands), precision) for operands in cut]
            return build.concat(zip(pieces, (size for _, _, size in runs), strict=True), label)
    return None


def _split_reduction(build: Builder, value: Value, op: ir.Reduce) -> Use | None:
    (source,), inner = value.operands, value.inner_axes
    for label in inner:
        if len(runs := _runs(build, source, label)) < 2:
            continue
        halves = []
        for wanted in True, False:
            own = [
                (build.slice(source, label, at, n), n) for shared, at, n in runs if shared == wanted
            ]
            axes = inner | {label: sum(size for _, size in own)}
            halves.append(build.reduce(op.function, build.concat(own, label), axes))
        function = {"sum": "add", "amax": "maximum", "amin": "minimum"}[op.function]
        return build.map(function, *halves, dtype=value.dtype)
    return None


def _split_linear(build: Builder, value: Value, op: ir.Linear, by_scope: bool) -> Use:
    """Gives the inputs of each rate a layer of their own, whose sums the next layer starts from."""
    parts, pending = build.open_linear(value.whole, label := build.new_label())
    outputs = {axis: value.shape[axis] for axis in value.made}
    parts, weights = _fold_differences(build, parts, op.weights)

    def rate(use: Use) -> _Rate:
        scope = use.value.scope if by_scope else Scope.ROW
        return scope, frozenset(use.axes) - {label, *outputs}

    groups: dict[_Rate, list[Part]] = defaultdict(list)
    for part in parts:
        groups[rate(part.use)].append(part)
    for (scope, axes), own in sorted(groups.items(), key=lambda g: (g[0][0], len(g[0][1]))):
        addends = [use for use in pending if rate(use)[0] <= scope and rate(use)[1] <= axes]
        pending = [use for use in pending if use not in addends]
        pending.append(build.linear(own, label, weights, outputs, addends))
    result = pending.pop()
    for use in pending:
        result = build.map("add", result, use)
    return build.map("relu", result) if op.relu else result


def _fold_differences(
    build: Builder, parts: list[Part], weights: Weights
) -> tuple[list[Part], Weights]:
    """Drops an input that is the sum or difference of two others, by adding its weights to theirs.

    Target attention feeds its layer `[q, k, q - k, q * k]`, which then costs a quarter less.
    """
    for part in list(parts):
        if not part.use.value.maps("add", "sub"):
            continue
        firsts = {own.use: own.first for own in parts if own.size == part.size}
        terms = build.open(part.use)[0]
        if all(term in firsts for term in terms):
            parts = [own for own in parts if own is not part]
            signs = 1, 1 if part.use.value.maps("add") else -1
            for term, sign in zip(terms, signs, strict=True):
                weights = _with_columns_added(weights, part, firsts[term], sign)
    return parts, weights


def _with_columns_added(weights: Weights, source: Part, first: Size, sign: int) -> Weights:
    _, start, size = source
    assert isinstance(start, int) and isinstance(size, int) and isinstance(first, int)

    def compute() -> torch.Tensor:
        matrix = weights.compute().clone()
        matrix[:, first : first + size] += sign * matrix[:, start : start + size]
        return matrix

    return Weights((weights.key, "add columns", start, size, first, sign), compute)


def _split_pairs(build: Builder, value: Value, op: ir.Pairs) -> Use | None:
    """Puts the shared vectors first, and computes the pairs among them once."""
    order = sorted(range(len(value.operands)), key=lambda i: value.operands[i].value.scope)
    count = sum(use.value.scope < value.scope for use in value.operands)
    pairs = [(order.index(a), order.index(b)) for a, b in op.pairs]
    groups = {shared: [p for p in pairs if (max(p) < count) == shared] for shared in (True, False)}
    if not all(groups.values()):
        return None
    results, taken = {}, dict.fromkeys(groups, 0)
    for shared, own in groups.items():
        vectors = [value.operands[i] for i in (order[:count] if shared else order)]
        made, inner = {0: len(own)}, value.inner_axes
        results[shared] = build.make(ir.Pairs(tuple(own)), FLOAT, vectors, inner=inner, made=made)
    pieces = []
    for shared, run in groupby(pairs, lambda pair: max(pair) < count):
        size = len(list(run))
        pieces.append((build.slice(results[shared], 0, taken[shared], size), size))
        taken[shared] += size
    return build.concat(pieces, 0)
