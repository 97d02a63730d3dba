"""Limits the memory of bodies, outputs and unsent replies. Use it only on the event loop."""

from collections import defaultdict
from typing import Self

from embserve.errors import overloaded


class ByteBudget:
    """Counts bytes by owner. An owner is a model's name, or "" for all non-inference routes.

    Each owner may hold half of the budget, so that no owner starves the others. A single request
    that exceeds half is admitted only while other requests hold at most an eighth of the budget.
    """

    def __init__(self, most_bytes: int) -> None:
        self.most, self.share = most_bytes, most_bytes // 2
        self.total = 0
        self.held: dict[str, int] = defaultdict(int)

    def charge(self, owner: str, size: int) -> None:
        """Counts bytes that are in memory already, and so can't be refused."""
        self.total += size
        self.held[owner] += size

    def release(self, owner: str, size: int) -> None:
        self.total -= size
        self.held[owner] -= size


class Reservation:
    """The bytes that one request holds. Leaving its `with` block releases them all."""

    __slots__ = ("_budget", "_bytes", "_owner")

    def __init__(self, budget: ByteBudget, owner: str = "") -> None:
        self._budget, self._owner, self._bytes = budget, owner, 0

    def grow(self, size: int) -> None:
        """Takes `size` more bytes, or refuses the request as overloaded."""
        budget = self._budget
        total, held = budget.total + size, budget.held[self._owner] + size
        if (held > budget.share or total > budget.most) and size > 0:
            # One owner's oversized request doesn't count against the other owners.
            within_shares = sum(min(each, budget.share) for each in budget.held.values())
            fits = held <= budget.share and within_shares + size <= budget.most
            if not fits and budget.total - self._bytes > budget.most // 8:
                raise overloaded("the server holds too many bytes of requests and replies")
        budget.total, budget.held[self._owner] = total, held
        self._bytes += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._budget.release(self._owner, self._bytes)
