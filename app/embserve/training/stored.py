"""Reads what servers of a version hold: its files, and all of its updates over them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from embserve.model.manifest import Manifest, TableInfo
from embserve.model.origins import CONSTANT, KEYS, Sources
from embserve.storage.table_file import table_starts
from embserve.storage.version_folder import CONSTANTS
from embserve.training.digests import Digests, digests_of
from embserve.updates.entry import Entry
from embserve.updates.file_format import PIECE_BYTES
from embserve.updates.log import UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.weights import Weights


class Stored:
    """Holds the weights, and a digest of each encoded row in the `wanted` range of each table."""

    def __init__(
        self, version: Path, manifest: Manifest, sources: Sources, wanted: Mapping[str, range]
    ) -> None:
        self._wanted = wanted
        constants = safetensors.numpy.load_file(version / CONSTANTS)
        self.weights: Weights = {name + CONSTANT: own for name, own in constants.items()}
        for file in sources.maps:
            self.weights[file + KEYS] = safetensors.numpy.load_file(version / file)["keys"]
        starts = table_starts(version, manifest.tables)
        self._digests = {
            table.name: _read(version / table.file, starts[table.name], table, wanted[table.name])
            for table in manifest.tables
            if table.name in wanted
        }
        self.reader = UpdateReader(UpdateLog(version, manifest.id), manifest)
        while self.reader.advance(self._apply):
            pass

    def differing(self, table: str, first: int, encoded: torch.Tensor) -> np.ndarray:
        """Compares consecutive encoded rows with the stored ones, and returns the ids of others."""
        stored = self._digests[table][first - self._wanted[table].start :][: len(encoded)]
        return first + np.flatnonzero(stored != digests_of(encoded))

    def _apply(self, entry: Entry) -> None:
        self.weights |= entry.weights
        for rows in entry.rows(self._wanted):
            patch = rows.patch.within(self._wanted[rows.table.name])
            self._digests[patch.table][patch.ids] = digests_of(torch.from_numpy(patch.encoded))


def _read(path: Path, start: int, table: TableInfo, rows: range) -> Digests:
    digests, step = np.empty(len(rows), np.uint64), max(1, PIECE_BYTES // table.row_bytes)
    with path.open("rb") as file:
        file.seek(start + rows.start * table.row_bytes)
        for done in range(0, len(rows), step):
            chunk = np.fromfile(file, np.uint8, len(rows[done:][:step]) * table.row_bytes)
            digests[done:][:step] = digests_of(torch.from_numpy(chunk).view(-1, table.row_bytes))
    return digests
