"""Decides which of a model's lengths each request may choose, by trying other lengths.

Export's own ranges can't decide that. They are too narrow for `h[:, -3:]`, which also takes two
ids, and they say nothing of a position table that runs out.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from embserve import torch_errors
from embserve.convert.export.cut import Cut
from embserve.convert.export.symbolic_sizes import symbols_in
from embserve.model import allowed_ops
from embserve.model.graph import Ref

# Runs a model, from flattened inputs to flattened outputs.
Call = Callable[[Sequence[Any]], list[Any]]

# Every load runs the graph on ones, with all free sizes at each of these lengths.
_AT_LOAD = (4, 6)
_SHORT = (1, 2, 3, 4, 5, 6)
_LONGEST_PROBE = 4096


def resized(tensor: torch.Tensor, axis: int, length: int) -> torch.Tensor:
    """Cuts the axis to the length, or repeats its values until it is that long."""
    places = torch.arange(length, device=tensor.device) % tensor.shape[axis]
    return tensor.index_select(axis, places)


def answers(call: Call, leaves: Sequence[Any]) -> list[torch.Tensor] | None:
    """Returns the model's outputs, or None if it refuses the inputs."""
    try:
        with torch.no_grad():
            return [result.cpu() for result in call(leaves)]
    except Exception:
        return None


def answers_if_short(call: Call, leaves: Sequence[Any]) -> tuple[Sequence[Any], list[Any] | None]:
    """Like `answers`, but retries with ones in the inputs that may hold a sequence's length."""
    if (results := answers(call, leaves)) is not None:
        return leaves, results

    def may_be_length(leaf: Any) -> bool:
        return (
            torch.is_tensor(leaf) and not leaf.is_floating_point() and leaf.shape[1:] in [(), (1,)]
        )

    leaves = [leaf.clamp(max=1).to(leaf.dtype) if may_be_length(leaf) else leaf for leaf in leaves]
    return leaves, answers(call, leaves)


def free_lengths(cut: Cut, live: Call | None) -> set[str]:
    """Returns the symbols of the free lengths. `live` runs the original module, if there is one."""
    # Without the module, nothing shows that the graph is right outside of export's range.
    free = {s for s in cut.lengths if _follows(cut, s, live)} if live else cut.lengths_from_two
    if _loads(cut, free):
        return free
    free = {symbol for symbol in free if _loads(cut, {symbol})}
    return free if _loads(cut, free) else set()


def _with_length(cut: Cut, symbols: Collection[str], length: int) -> dict[Ref, Any]:
    inputs = dict(cut.example)
    for (ref, axis), (_, surplus) in cut.free_axes(symbols).items():
        inputs[ref] = resized(inputs[ref], axis, length + surplus)
    return inputs


def _loads(cut: Cut, symbols: Collection[str]) -> bool:
    for length in _AT_LOAD if symbols else ():
        inputs = _with_length(cut, symbols, length)
        try:
            cut.program.run(inputs | {ref: torch.ones_like(inputs[ref]) for ref in cut.tensors})
        except (RuntimeError, IndexError, ValueError):
            return False
    return True


def _follows(cut: Cut, symbol: str, call: Call) -> bool:
    """Whether the graph gives the module's answers at other lengths, or blames the request."""
    seen, lowest, highest, _ = cut.lengths[symbol]
    edges = {lowest - 1, highest + 1, seen - 1, seen + 1, 2 * seen + 1}
    for length in sorted(int(n) for n in {*_SHORT, *edges} if 0 < n <= _LONGEST_PROBE):
        inputs = _with_length(cut, {symbol}, length)
        leaves, expected = answers_if_short(call, list(inputs.values()))
        if expected is None and length == 2 and _has_fields(cut, symbol):
            return False
        try:
            found = cut.program.run(dict(zip(inputs, leaves, strict=True)))
        except Exception as error:
            is_requests_fault = torch_errors.is_bad_index(error) or length not in _AT_LOAD
            if expected is not None or not is_requests_fault:
                return False
        else:
            if expected is not None and not _agree(cut, found, cut.served(expected)):
                return False
    return True


def _agree(cut: Cut, found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> bool:
    tolerance = cut.tolerance * 10
    for ref, own, wanted in zip(cut.program.outputs, found, expected, strict=True):
        stated = zip(cut.program.traced[ref].shape, own.shape, strict=True)
        if own.numel() != wanted.numel() or any(str(s).isdigit() and s != n for s, n in stated):
            return False
        own, wanted = own.double().flatten(), wanted.double().flatten()
        atol = tolerance * float(wanted[wanted.isfinite()].abs().median().nan_to_num())
        if not (torch.isclose(own, wanted, tolerance, atol) | wanted.isnan()).all():
            return False
    return True


def _has_fields(cut: Cut, symbol: str) -> bool:
    """Whether the model reads the axis only at fixed places, as it would a matrix of fields."""
    traced, picks = cut.program.traced, False

    def has_axis(ref: Ref) -> bool:
        return symbol in map(str, symbols_in(traced.get(ref)))

    for node in cut.program.nodes:
        if node.family in ("select", "slice", "narrow"):
            axis, *places = node.args[1:4] or [0]
            is_fixed = any(isinstance(place, int) and 0 < place < 2**31 for place in places)
            picks |= is_fixed and str(traced[node.args[0]].shape[axis]) == symbol
        elif node.family in allowed_ops.SIZES or node.family.startswith("new_"):
            continue
        elif any(map(has_axis, node.reads())) and not has_axis(node.ref):
            return False  # The node pools the whole axis.
    return picks
