"""Chooses the rows that a push compares: the touched ones where that is enough, or else all."""

import logging
from collections.abc import Collection, Mapping

import torch

from embserve.convert.bands import Place
from embserve.training.changed_rows import ChangedRows
from embserve.training.snapshot import Snapshot
from embserve.training.touched import Touched

# Each push also compares this much of the untouched rows, and the next push goes on from there.
_SWEEP_BYTES = 32 << 20

_log = logging.getLogger("embserve.publisher")


class Scanner:
    """Works on this rank's blocks alone, with no collective call."""

    def __init__(self) -> None:
        self._touched = Touched()
        self._swept = 0  # How far the sweep has come, in bytes.
        self._has_missed = False  # Something has written to rows unseen, and may do so again.

    def watch(self, tables: Mapping[str, ChangedRows], snapshot: Snapshot) -> None:
        blocks = [
            snapshot.tables[name].blocks[p] for name, own in tables.items() for p in own.places
        ]
        self._touched.watch(blocks, snapshot.inventory)

    def scan(
        self, tables: Mapping[str, ChangedRows], snapshot: Snapshot, in_full: Collection[str]
    ) -> None:
        """Adds each changed row to its table's `unsent`. It compares the tables `in_full` whole."""
        trusted: dict[tuple[str, Place], torch.Tensor] = {}
        for name, table in tables.items():
            source = snapshot.tables[name]
            for place in table.places:
                ids = self._touched.take(source.blocks[place])
                if ids is None or self._has_missed or name in in_full:
                    table.compare(source, place)
                else:
                    table.compare(source, place, ids)
                    trusted[name, place] = source.blocks[place]
        for name, place, rows in self._next_to_sweep(trusted):
            if tables[name].compare(snapshot.tables[name], place, rows):
                _log.warning(
                    "rows of %r have changed outside its optimizer, as they do through `.data`, so "
                    "every push will now compare all rows",
                    name,
                )
                self._has_missed = True
                return self.scan(tables, snapshot, in_full)
        return self.watch(tables, snapshot)

    def _next_to_sweep(
        self, blocks: Mapping[tuple[str, Place], torch.Tensor]
    ) -> list[tuple[str, Place, slice]]:
        total = sum(block.nbytes for block in blocks.values())
        start = self._swept if self._swept < total and total > _SWEEP_BYTES else 0
        self._swept, spans = start + _SWEEP_BYTES, []
        for (name, place), block in blocks.items():
            row_bytes = block.nbytes // len(block)
            first, last = max(start, 0) // row_bytes, -(-(start + _SWEEP_BYTES) // row_bytes)
            if first < min(last, len(block)):
                spans.append((name, place, slice(first, last)))
            start -= block.nbytes
        return spans
