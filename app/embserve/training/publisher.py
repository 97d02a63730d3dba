"""`embserve.Publisher`, which stores a training model's changes as updates to its version."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embserve.convert.bands import bands_of
from embserve.convert.checkpoints.matrices import served_chunks
from embserve.convert.export.entry import resolve
from embserve.convert.inventory import Inventory
from embserve.convert.live import root_of
from embserve.convert.team import Team
from embserve.errors import ModelError, only_model_errors
from embserve.model.origins import KEYS
from embserve.training.changed_rows import ChangedRows
from embserve.training.changed_weights import changed_constants, keys_of, map_stamps
from embserve.training.scanner import Scanner
from embserve.training.snapshot import Recipe, Snapshot
from embserve.training.stored import Stored
from embserve.training.target import Target, version_for
from embserve.updates.file_format import PIECE_BYTES, Update
from embserve.updates.rows import Rows
from embserve.updates.segments import SegmentWriter
from embserve.updates.weights import Weights


class Publisher:
    """Keeps the servers of a saved model equal to the model while it trains.

    `folder` is the one that `embserve.save` was given, or a version's own. The publisher belongs
    to the version that this process last saved from the model, or else to the highest. Making it
    compares every row with what is stored. Under `DistributedModelParallel`, every rank must make
    one, and must call `push` at the same points.
    """

    def __init__(
        self, model: torch.nn.Module | Callable[..., Any], folder: str | os.PathLike[str]
    ) -> None:
        self._lock, self._scanner = threading.Lock(), Scanner()
        self._tables: dict[str, ChangedRows] = {}
        self._weights: Weights = {}  # As they are stored. Only the leader keeps them.
        self._layout: Any = None  # What the ranks held when they last compared with the store.
        self._map_stamps: dict[str, Any] = {}
        with _publishing():
            self._root, version = root_of(model), None
            team = self._team = Team.beside(Inventory(self._root, ()).process_group)
            with team.postponing():
                version = version_for(resolve(model)[0], Path(folder)) if team.leads else None
            version = team.agree(version)[0]
            assert version
            with team.postponing():
                self._target = Target(version)
                self._recipe = Recipe(self._target.origins)
            team.agree(None)
            self._look()

    @property
    def version(self) -> int:
        return int(self._target.version.name)

    def push(self, *, compare_all: bool = False) -> int:
        """Stores every change as one update, and returns its number once it is on disk.

        Call it between two steps. Where a sparse optimizer trains a table, it looks for changes in
        the touched rows. Pass `compare_all` if you have also written to that table's memory
        behind torch's back, as through `.data` or `.numpy()`.

        A model of another shape, or a weight that isn't finite, raises `ModelError` on every rank.
        Nothing is stored then, and the next push still sends all that has changed.
        """
        team = self._team
        with self._lock, _publishing(), SegmentWriter(self._target.log) as writer:
            snapshot, stamps, weights = self._find_changes(compare_all)
            try:
                parts = self._write_rows(snapshot, writer)
            except Exception:
                writer.discard()
                raise
            number = 0
            with team.postponing():
                number = self._target.append(_joined(parts, weights)) if team.leads else 0
            number = team.agree(number)[0]
            self._weights |= weights
            self._map_stamps = stamps
            for table in self._tables.values():
                table.unsent = []
            return number

    def _look(self) -> Snapshot:
        """Takes a snapshot, and compares all of it with the store if that has become necessary."""
        team, held, is_as_left = self._team, None, True
        with team.postponing():
            snapshot = Snapshot(self._recipe, self._root, team.leads)
            held = (
                {n: list(own.blocks) for n, own in snapshot.tables.items()},
                snapshot.quantized_stamp,
            )
            is_as_left = not team.leads or self._target.is_as_left()
        reports = team.agree((held, is_as_left))
        layout = [own for own, _ in reports]
        if layout != self._layout or not reports[0][1]:
            self._layout = None
            self._start_again(snapshot, layout)
            self._layout = layout
        return snapshot

    def _start_again(self, snapshot: Snapshot, layout: Sequence[Any]) -> None:
        team, target = self._team, self._target
        infos = {table.name: table for table in target.manifest.tables}
        self._tables = {
            name: ChangedRows(
                infos[name], bands_of([own[name] for own, _ in layout], infos[name].dim), team
            )
            for name in snapshot.tables
        }
        wanted = {name: table.owned for name, table in self._tables.items() if table.owned}
        wanted |= {name: range(infos[name].rows) for name in snapshot.quantized}
        end = None
        with team.postponing():
            stored = Stored(target.version, target.manifest, self._recipe.sources, wanted)
            end = stored.reader.last, stored.reader.written_at
            _require_quantized_unchanged(snapshot, stored)
        # If the ranks have seen different logs, another writer is at work, so they will look again.
        target.reader = stored.reader if len(set(team.agree(end))) == 1 else None
        self._weights, self._map_stamps = stored.weights if team.leads else {}, {}
        for name, table in self._tables.items():
            table.start_from(stored, snapshot.tables[name])
        self._scanner.watch(self._tables, snapshot)

    def _find_changes(self, compare_all: bool) -> tuple[Snapshot, dict[str, Any], Weights]:
        team, snapshot, manifest = self._team, self._look(), self._target.manifest
        stamps = map_stamps(snapshot.inventory, self._recipe.sources.maps)
        remapped = {file for file, stamp in stamps.items() if stamp != self._map_stamps.get(file)}
        # A map that has evicted an id has also given that row new values.
        keys = [own.name for own in manifest.inputs if getattr(own.raw, "file", None) in remapped]
        evicting = {feature.table for key in keys for feature in manifest.features_of(key)}
        weights: Weights = {}
        with team.postponing():
            self._scanner.scan(self._tables, snapshot, self._tables if compare_all else evicting)
            weights = changed_constants(snapshot.constants(), self._weights) if team.leads else {}
            if any(own.dtype.kind != "f" for own in weights.values()):
                self._target.require_runs_with(self._weights | weights)
        shared = {name: table.unsent for name, table in self._tables.items() if table.is_shared}
        reports = team.agree((shared, remapped))
        for name in shared:
            self._tables[name].unsent = [ids for unsent, _ in reports for ids in unsent[name]]
        for file in sorted(set().union(*(files for _, files in reports))):
            managed = snapshot.inventory.managed_map(self._recipe.sources.maps[file], team)
            with team.postponing():
                new = keys_of(managed, manifest.vocabularies[file]) if managed else None
                if new is not None and not np.array_equal(new, self._weights[file + KEYS]):
                    weights[file + KEYS] = new
        return snapshot, stamps, weights

    def _write_rows(self, snapshot: Snapshot, writer: SegmentWriter) -> list[Update]:
        """Returns every rank's part of the update on the leader."""
        team, part = self._team, Update()
        for name, table in self._tables.items():
            table.write(snapshot.tables[name], writer)
        with team.postponing():
            part = writer.finish(PIECE_BYTES // team.size)
        team.agree(None)
        return team.gathered(part)


def _joined(parts: Sequence[Update], weights: Weights) -> Update:
    by_table: dict[str, list[Rows]] = defaultdict(list)
    for rows in (rows for part in parts for rows in part.rows):
        by_table[rows.table.name].append(rows)
    merged = [Rows.merged(own) if own[1:] else own[0] for own in by_table.values()]
    segments = [segment for part in parts for segment in part.segments]
    return Update(merged, weights, segments, pushed=True)


def _require_quantized_unchanged(snapshot: Snapshot, stored: Stored) -> None:
    for name, matrix in snapshot.quantized.items():
        first = 0
        for chunk in served_chunks(matrix(), "int8"):
            if len(stored.differing(name, first, chunk)):
                raise ModelError(
                    f"the quantized table {name!r} has changed, and an update holds floats: save "
                    'and publish the float model, with `dtype="int8"` to quantize it'
                )
            first += len(chunk)


@contextmanager
def _publishing() -> Iterator[None]:
    """The trainer may have enabled autocast, or changed the default device."""
    with (
        only_model_errors("the model can't be published"),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        yield
