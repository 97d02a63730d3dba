"""Sizes as polynomials in the lengths that a request chooses, so one program serves any length."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod

# The symbols that a term multiplies, in order, and its factor.
Term = tuple[tuple[int, ...], int]
_USUAL_LENGTH = 64


@dataclass(frozen=True)
class Polynomial:
    """A size that has at least one symbol. Arithmetic returns a plain int whenever it can."""

    terms: tuple[Term, ...]  # The term of the highest degree comes last.

    def __add__(self, other: "Size") -> "Size":
        return _total([*self.terms, *_terms(other)])

    def __mul__(self, other: "Size") -> "Size":
        return _total(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    def __neg__(self) -> "Size":
        return self * -1

    def __sub__(self, other: "Size") -> "Size":
        return self + -other

    def __rsub__(self, other: "Size") -> "Size":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__


Size = int | Polynomial
Shape = tuple[Size, ...]


def _terms(size: Size) -> tuple[Term, ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _total(terms: Iterable[Term]) -> Size:
    factors = Counter[tuple[int, ...]]()
    for symbols, factor in terms:
        factors[symbols] += factor
    kept = sorted(((s, f) for s, f in factors.items() if f), key=lambda t: (len(t[0]), t[0]))
    return Polynomial(tuple(kept)) if kept and kept[-1][0] else factors[()]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def symbols_in(size: Size) -> set[int]:
    return {symbol for symbols, _ in _terms(size) for symbol in symbols}


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """Returns the result of a division that leaves no remainder at any length, or else None."""
    result: Size = 0
    leading, by = _terms(divisor)[-1]
    while dividend != 0:
        symbols, factor = _terms(dividend)[-1]
        if not by or factor % by or Counter(leading) - Counter(symbols):
            return None
        part = _total([(tuple((Counter(symbols) - Counter(leading)).elements()), factor // by)])
        result, dividend = result + part, dividend - part * divisor
    return result


class Symbols:
    """The symbols of one program, each with a hint: its value in the batch that asked for it.

    A question that the polynomials can't answer is answered by the hints, and the answer is kept as
    a guard. The program then runs only the batches for which every guard holds.
    """

    def __init__(self) -> None:
        self.hints: list[int] = []
        self.guards: set[Polynomial] = set()
        self.lengths: dict[int, Polynomial] = {}  # Each length's symbol, by its hint.
        self._widest: dict[int, Size] = {}  # For a window's symbols, their values when it is whole.

    def length(self, hint: int) -> Polynomial:
        """Returns a symbol for a length of 1 or more. Lengths with equal hints share a symbol."""
        if hint not in self.lengths:
            self.lengths[hint] = self._add(hint)
        return self.lengths[hint]

    def window(self, length: Size) -> tuple[Polynomial, Polynomial]:
        """Returns the start and the length of a part of an axis, which each row chooses."""
        self._widest |= {len(self.hints): 0, len(self.hints) + 1: length}
        return self._add(0), self._add(self.hint(length))

    def hint(self, size: Size) -> int:
        return self._evaluate(size, self.hints.__getitem__)

    def typical(self, size: Size) -> int:
        """Returns the size at a usual length, for choices that change only a program's speed."""
        return self._evaluate(self.widest(size), lambda symbol: _USUAL_LENGTH)

    def widest(self, size: Size) -> Size:
        """Returns the size with every window open over its whole axis."""
        total: Size = 0
        for symbols, factor in _terms(size):
            total += factor * product(self._widest.get(s, _symbol(s)) for s in symbols)
        return total

    def is_surely_ordered(self, low: Size, high: Size) -> bool:
        """Whether `low <= high` at every length. It adds no guard."""
        gap = high - low
        grows = all(factor > 0 for symbols, factor in _terms(gap) if symbols)
        return grows and self._evaluate(gap, lambda symbol: symbol not in self._widest) >= 0

    def at_most(self, low: Size, high: Size) -> bool:
        holds = self.hint(low) <= self.hint(high)
        guard = high - low if holds else low - high - 1
        if isinstance(guard, Polynomial) and not self.is_surely_ordered(0, guard):
            self.guards.add(guard)
        return holds

    def equal(self, a: Size, b: Size) -> bool:
        if self.hint(a) > self.hint(b):
            a, b = b, a
        return self.at_most(b, a) and self.at_most(a, b)

    def pin(self, size: Size) -> int:
        """Returns the size as a number, which limits the program to batches of this size."""
        self.equal(size, self.hint(size))
        return self.hint(size)

    def _add(self, hint: int) -> Polynomial:
        self.hints.append(hint)
        return _symbol(len(self.hints) - 1)

    @staticmethod
    def _evaluate(size: Size, value_of: Callable[[int], int]) -> int:
        return sum(factor * prod(map(value_of, symbols)) for symbols, factor in _terms(size))


def _symbol(number: int) -> Polynomial:
    return Polynomial((((number,), 1),))
