"""Lets the leading rank import a sharded model, while the others run it and write their rows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from embserve.convert.bands import Band, bands_of
from embserve.convert.checkpoints.matrices import Matrix, Spread
from embserve.convert.export.entry import Entry
from embserve.convert.inventory import Inventory
from embserve.convert.state_dict.quantized import matrix_of
from embserve.convert.team import Team
from embserve.errors import ModelError, as_model_error, first_line
from embserve.model.manifest import TableInfo
from embserve.storage import atomic_files
from embserve.storage.table_file import write_rows
from embserve.tables.rows import encode_rows


class Crew:
    """Every rank makes one, and then calls `led_by`. An unsharded model has a crew of one."""

    def __init__(self, entry: Entry, inventory: Inventory) -> None:
        self._entry, self._inventory = entry, inventory
        team = self._team = Team.beside(inventory.process_group)
        self._blocks = {}
        with team.postponing():
            self._blocks = inventory.blocks()
        maps = {path: inventory.managed_map(path, team) for path in inventory.maps}
        self.maps = {path: own for path, own in maps.items() if own}  # Only the leader has them.
        self._held = team.agree(
            {path: {p: t.dtype for p, t in own.items()} for path, own in self._blocks.items()}
        )

    def led_by(self, work: Callable[[], Path]) -> Path:
        """Runs `work` on the leader. Every rank returns its result, or raises its error."""
        if not self._team.leads:
            return self._follow()
        try:
            version = work()
        except BaseException as error:
            self._team.leaders(ModelError(first_line(error)))
            raise
        return self._team.leaders(version)

    def run(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        """Runs the model on every rank. All get the same batch, so that all fail or none does."""
        self._team.leaders(("_run", leaves))
        return self._run(leaves)

    def matrix(self, path: str) -> Matrix:
        table = self._inventory.kernel_tables[path]
        if path not in self._blocks:
            return matrix_of(self._inventory.state_of(table), table.key, table.config)
        if sum(band.count for band in self._bands(path)) != table.shape[0]:
            raise ModelError(f"the ranks don't hold each row of {path!r} once: shard it unpruned")
        (dtype,) = {dtype for held in self._held for dtype in held[path].values()}
        return Spread(table.shape, dtype, partial(self._write_everywhere, path))

    def _follow(self) -> Path:
        while isinstance(order := self._team.leaders(None), tuple):
            with suppress(Exception):  # The leader has failed too, and says what comes next.
                getattr(self, order[0])(*order[1:])
        if isinstance(order, ModelError):
            raise order
        assert isinstance(order, Path)
        return order

    def _run(self, leaves: Sequence[Any]) -> list[torch.Tensor]:
        pairs = zip(leaves, self._entry.example.values(), strict=True)
        return self._entry.run([new.to(pytree.tree_leaves(like)[0].device) for new, like in pairs])

    def _write_everywhere(self, path: str, folder: Path, table: TableInfo) -> None:
        self._team.leaders(("_write", path, folder.absolute(), table))
        self._write(path, folder, table)

    def _write(self, path: str, folder: Path, table: TableInfo) -> None:
        team = self._team
        with team.postponing():
            if not (folder / table.file).exists():
                raise ModelError(f"{folder} is missing: every rank needs the model's folder")
        team.agree(None)
        for band in self._bands(path):
            for chunk in band.chunks():
                rows, first = band.read(team, self._blocks[path], chunk), band.first + chunk.start
                with team.postponing(), as_model_error(f"table {table.name!r}: "):
                    if rows is not None:
                        write_rows(folder, table, first, encode_rows(rows, table.dtype, first))
        with team.postponing():
            if not team.leads:  # The leader syncs only what its own host has written.
                atomic_files.sync(folder / table.file)
        team.agree(None)

    def _bands(self, path: str) -> list[Band]:
        dim = self._inventory.kernel_tables[path].shape[1]
        return bands_of([list(held[path]) for held in self._held], dim)
