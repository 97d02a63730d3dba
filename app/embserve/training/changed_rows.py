"""Finds the rows of one table that differ from what is stored, and reads them for an update."""

from collections.abc import Iterator

import numpy as np
import torch

from embserve.convert.bands import Band, Place
from embserve.convert.team import Team
from embserve.errors import ModelError
from embserve.model.manifest import TableInfo
from embserve.tables.rows import encode_rows
from embserve.training.digests import Digests, Ids, digests_of, distinct
from embserve.training.snapshot import Source
from embserve.training.stored import Stored
from embserve.updates.rows import Rows
from embserve.updates.segments import SegmentWriter


class ChangedRows:
    """Every rank has one for each table. It keeps 8 bytes for each row of the rank's blocks."""

    def __init__(self, table: TableInfo, bands: list[Band], team: Team) -> None:
        if sum(band.count for band in bands) != table.rows:
            raise ModelError(f"the model no longer has the {table.rows:,} rows of {table.name!r}")
        self.table, self._bands, self._team = table, bands, team
        self.places = [place for band in bands for place in band.places(team)]
        self._digests: dict[Place, Digests] = {}  # Of the rows as they were last compared.
        self.unsent: list[Ids] = []  # They stay here until an update that holds them is stored.

    @property
    def owned(self) -> range:
        """Spans the rows that this rank sends."""
        own = [band for band in self._bands if band.owner == self._team.rank]
        return range(own[0].first, own[-1].first + own[-1].count) if own else range(0)

    @property
    def is_shared(self) -> bool:
        """Whether the ranks must pool their `unsent` before they call `write`."""
        return any(band.is_shared for band in self._bands)

    def start_from(self, stored: Stored, source: Source) -> None:
        """Compares every row with the stored one. Every rank must call it."""
        self._digests = {place: digests_of(source.blocks[place]) for place in self.places}
        for band in self._bands:
            for chunk in band.chunks():
                if (rows := band.read(self._team, source.blocks, chunk)) is None:
                    continue
                first = band.first + chunk.start
                try:
                    encoded = torch.cat([*encode_rows(source.as_served(rows), self.table.dtype)])
                except ValueError:  # If the row is still invalid then, `write` will say so.
                    self.unsent.append(first + np.arange(len(rows)))
                else:
                    self.unsent.append(stored.differing(self.table.name, first, encoded))

    def compare(self, source: Source, place: Place, rows: Ids | slice = slice(None)) -> bool:
        """Compares some rows of a block with their last values. Returns whether any has changed."""
        known, is_slice = self._digests[place], isinstance(rows, slice)
        found = digests_of(source.blocks[place][rows if is_slice else torch.from_numpy(rows)])
        places = np.flatnonzero(known[rows] != found)
        changed = places + (rows.start or 0) if isinstance(rows, slice) else rows[places]
        self.unsent.append(place.top + changed)
        known[changed] = found[places]
        return bool(len(changed))

    def write(self, source: Source, writer: SegmentWriter) -> None:
        """Adds the unsent rows that this rank owns. Every rank must call it, and then `agree`."""
        self.unsent = [distinct(self.unsent)]
        for ids, rows in self._read(source, self.unsent[0]):
            with self._team.postponing():
                writer.add(self._checked(ids, source.as_served(rows)))

    def _read(self, source: Source, unsent: Ids) -> Iterator[tuple[Ids, torch.Tensor]]:
        for band in self._bands:
            ids = unsent[slice(*unsent.searchsorted([band.first, band.first + band.count]))]
            for chunk in band.chunks(len(ids)):
                within = torch.from_numpy(ids[chunk] - band.first)
                if (rows := band.read(self._team, source.blocks, within)) is not None:
                    yield ids[chunk], rows

    def _checked(self, ids: Ids, rows: torch.Tensor) -> Rows:
        values, table = rows.float().numpy(), self.table
        if not (finite := np.isfinite(values)).all():
            row = ids[finite.all(axis=1).argmin()]
            raise ModelError(f"row {row} of table {table.name!r} holds a NaN or an infinity")
        try:
            if table.dtype != "fp32":
                _ = Rows(table, ids, values).patch
        except ValueError as error:
            problem = f"holds values too large for {table.dtype}, in which it is stored"
            raise ModelError(f"table {table.name!r} {problem}") from error
        return Rows(table, ids, values)
