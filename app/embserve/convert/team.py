"""The ranks of a sharded trainer, which save or push together."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch.distributed as dist

from embserve.errors import ModelError, first_line

T = TypeVar("T")
# The other ranks wait while the leader exports and checks a model, which takes as long as it takes.
# A rank that dies closes its connections, and so still ends the wait at once.
_PATIENCE = timedelta(days=1)


class Team:
    """Every rank must call these methods in the same order. Rank 0 leads."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = group.rank() if group else 0
        self.size: int = group.size() if group else 1
        self._failure: Exception | None = None

    @staticmethod
    def beside(trainers: Any) -> "Team":
        """Takes the trainer's process group, or None."""
        return Team(_own_group(trainers) if trainers and trainers.size() > 1 else None)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def everyones(self, value: T) -> list[T]:
        values = [value] * self.size
        if self._group:
            dist.all_gather_object(values, value, self._group)
        return values

    def leaders(self, value: T) -> T:
        values = [value]
        if self._group:
            dist.broadcast_object_list(values, group=self._group, group_src=0)
        return values[0]

    def gathered(self, value: T, to: int = 0) -> list[T]:
        """Returns every rank's value on the rank `to`, and no value on the others."""
        values = [value] * self.size if self.rank == to else None
        if self._group:
            dist.gather_object(value, values, group=self._group, group_dst=to)
        return values or []

    @contextmanager
    def postponing(self) -> Iterator[None]:
        """Keeps an error for `agree`. A rank that raised alone would leave the others waiting."""
        try:
            yield
        except Exception as error:
            self._failure = self._failure or error

    def agree(self, value: T) -> list[T]:
        """Like `everyones`, but raises on every rank if any has postponed an error."""
        failure, self._failure = self._failure, None
        reports = self.everyones((failure and first_line(failure), value))
        if failure:
            raise failure
        for rank, (problem, _) in enumerate(reports):
            if problem is not None:
                raise ModelError(f"on rank {rank}, {problem}")
        return [own for _, own in reports]


@cache
def _own_group(trainers: Any) -> Any:
    """The trainer's group may have collectives in flight, and may only carry a GPU's tensors."""
    ranks = dist.get_process_group_ranks(trainers)
    is_part = len(ranks) < dist.get_world_size()
    return dist.new_group(ranks, _PATIENCE, "gloo", use_local_synchronization=is_part)
