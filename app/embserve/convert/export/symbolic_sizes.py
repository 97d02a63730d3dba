"""Works out which of export's symbolic sizes depend on the batch size."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

_TRIAL_ROWS = (11, 13)
_OTHER_SIZES = 7


def is_fixed(size: int | torch.SymInt) -> bool:
    """Whether the size is a constant. Export may find that a dynamic size has only one value."""
    return str(size).isdigit()


def symbols_in(traced: Any) -> set[Any]:
    """Returns the symbols in a traced size, in a tensor's shape, or in a list of either."""
    if isinstance(traced, torch.SymInt | torch.SymFloat | torch.SymBool):
        return set(traced.node.expr.free_symbols)
    parts = traced.shape if isinstance(traced, torch.Tensor) else traced
    return set().union(*map(symbols_in, parts)) if isinstance(parts, list | tuple) else set()


def symbol_and_offset(size: int | torch.SymInt) -> tuple[str, int] | None:
    """Reads a size such as `s0` or `s0 + 1`. Returns None for any other kind of size."""
    if not isinstance(size, torch.SymInt):
        return None
    offset, rest = size.node.expr.as_coeff_Add()
    return (str(rest), int(offset)) if rest.is_Symbol else None


class Sizes:
    """Compares sizes by evaluating them at two batch sizes.

    Comparing symbols wouldn't work, because export may give each input its own batch symbol.
    """

    def __init__(self, lengths: Iterable[tuple[Any, int, int]], seen: Mapping[str, int]) -> None:
        """`lengths` has (traced length, a, b) for each input, whose length is a * rows + b.

        `seen` maps each of the other symbols to its value in the example.
        """
        self.seen = seen
        self._trials: list[dict[Any, Any]] = [{} for _ in _TRIAL_ROWS]
        self._known: dict[Any, tuple[int, ...]] = {}
        for size, per_row, extra in lengths:
            if len(symbols := symbols_in(size)) == 1 and size.node.expr.is_polynomial():
                (symbol,) = symbols
                base, at_one = (size.node.expr.subs(symbol, n) for n in (0, 1))
                for rows, trial in zip(_TRIAL_ROWS, self._trials, strict=True):
                    trial.setdefault(symbol, (per_row * rows + extra - base) // (at_one - base))

    def is_rows(self, size: Any) -> bool:
        return self._tried(size) == _TRIAL_ROWS

    def has_rows_first(self, traced: Any) -> bool:
        return (
            isinstance(traced, torch.Tensor) and traced.dim() > 0 and self.is_rows(traced.shape[0])
        )

    def row_axes(self, traced: torch.Tensor) -> list[int]:
        """Returns the axes whose size depends on the batch size."""
        return [axis for axis, size in enumerate(traced.shape) if len(set(self._tried(size))) > 1]

    def free_symbols(self, size: Any) -> set[Any]:
        return symbols_in(size) - self._trials[0].keys()

    def _tried(self, size: Any) -> tuple[int, ...]:
        if isinstance(size, int):
            return size, size
        expression = size.node.expr
        if expression not in self._known:
            others = {s: self.seen.get(str(s), _OTHER_SIZES) for s in expression.free_symbols}
            self._known[expression] = tuple(
                int(expression.subs({s: trial.get(s, n) for s, n in others.items()}))
                for trial in self._trials
            )
        return self._known[expression]
