"""Divides a table that ranks hold in blocks into bands of whole rows, each with one owner."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from embserve.convert.team import Team

_CHUNK_ELEMENTS = 1 << 21


class Place(NamedTuple):
    top: int
    height: int
    left: int


# The blocks of one table that one rank holds.
Blocks = Mapping[Place, torch.Tensor]


@dataclass(frozen=True)
class Band:
    """Consecutive rows. Several ranks hold them if the table is sharded by columns."""

    first: int
    count: int
    dim: int
    holders: tuple[tuple[Place, int], ...]  # Each block's place and rank, from left to right.

    @property
    def owner(self) -> int:
        return self.holders[0][1]

    @property
    def is_shared(self) -> bool:
        return any(rank != self.owner for _, rank in self.holders)

    def places(self, team: Team) -> list[Place]:
        return [place for place, rank in self.holders if rank == team.rank]

    def chunks(self, count: int | None = None) -> Iterator[slice]:
        """Divides the band's rows, or a list of `count` of them, into pieces of a bounded size."""
        step = max(1, _CHUNK_ELEMENTS // self.dim)
        return (slice(i, i + step) for i in range(0, self.count if count is None else count, step))

    def read(self, team: Team, blocks: Blocks, rows: slice | torch.Tensor) -> torch.Tensor | None:
        """Returns whole rows on the owner. If the band is shared, every rank must call it alike.

        `rows` count from the band's first row.
        """
        # A slice is copied, because pickling it would send the whole block.
        parts = {p: blocks[p][rows].to("cpu", copy=self.is_shared) for p in self.places(team)}
        if self.is_shared:
            parts = {p: part for own in team.gathered(parts, self.owner) for p, part in own.items()}
        if team.rank != self.owner:
            return None
        columns = [parts[place] for place, _ in self.holders]
        return torch.cat(columns, dim=1) if len(columns) > 1 else columns[0]


def whole(table: torch.Tensor) -> Blocks:
    return {Place(0, len(table), 0): table.detach()}


def bands_of(places: Sequence[Sequence[Place]], dim: int) -> list[Band]:
    """Takes the places of each rank's blocks. A block that several ranks hold goes to the first."""
    holders: dict[tuple[int, int], dict[Place, int]] = defaultdict(dict)
    for rank, own in enumerate(places):
        for place in own:
            holders[place.top, place.height].setdefault(place, rank)
    return [Band(*rows, dim, tuple(sorted(own.items()))) for rows, own in sorted(holders.items())]
