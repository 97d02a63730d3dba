"""Merges a version's updates into one, in bounded memory. Servers and writers may keep running."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from embserve.errors import ModelError
from embserve.model.manifest import Manifest
from embserve.storage import version_folder
from embserve.updates.added import Added, join_added
from embserve.updates.entry import Entry
from embserve.updates.file_format import Update
from embserve.updates.log import StalledError, UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.segments import SegmentWriter, remove_unlisted
from embserve.updates.sorting import RowSorter
from embserve.updates.weights import Weights


@dataclass(frozen=True)
class Compacted:
    path: Path
    files: int
    rows: int
    segments: int
    left_out: list[str]


def compact(version: Path, skip_broken: bool = False) -> Compacted | None:
    """Merges the existing updates into the last update. Returns None if there are none."""
    manifest = version_folder.read_manifest(version)
    log = UpdateLog(version, manifest.id)
    if not (log.acknowledged() or log.numbers()):
        return None
    with log.compacting():
        with SegmentWriter(log) as writer:
            merge = _Merge(log, manifest, writer, skip_broken)
            try:
                merged = merge.run()
            except BaseException:
                writer.discard()
                raise
            log.replace_up_to(merge.reader.last, merged, merge.written_at)
        remove_unlisted(log)
    rows = sum(len(own.ids) for own in merged.rows) + sum(s.rows for s in merged.segments)
    path = log.path(merge.reader.last)
    return Compacted(path, len(merge.numbers), rows, len(merged.segments), merge.left_out)


class _Merge:
    def __init__(
        self, log: UpdateLog, manifest: Manifest, writer: SegmentWriter, skip_broken: bool
    ) -> None:
        self._log, self._writer, self._skip_broken = log, writer, skip_broken
        # Ignore updates that arrive after this point, or a busy writer could keep the loop going.
        acknowledged, self.numbers = log.acknowledged(), log.numbers()
        self._newest = max([acknowledged, *self.numbers])
        self.reader = UpdateReader(log, manifest)
        self.left_out: list[str] = []
        self._gave_up = False
        self._sorter = RowSorter(manifest, lambda: writer.folder)
        self._weights: Weights = {}
        self._added: Added = {}

    @property
    def written_at(self) -> int:
        # A new timestamp makes servers reload, so that none keeps the rows of a skipped update.
        return time.time_ns() if self._gave_up else self.reader.written_at or 0

    def run(self) -> Update:
        while self.reader.last < self._newest:
            try:
                if not self.reader.advance(self._take):
                    raise ModelError(f"{self._log.folder} changed while it was read: try again")
            except StalledError as error:
                if not self._skip_broken:
                    raise
                self._skip(error)
        for rows in self._sorter:
            self._writer.add(rows)
        return replace(self._writer.finish(), weights=self._weights, pushed=True, added=self._added)

    def _take(self, entry: Entry) -> None:
        if entry.rejection:
            self.left_out.append(f"update {entry.number} is rejected: {entry.rejection}")
        if self._skip_broken:
            entry.verify()  # An update must be kept whole, or not at all.
        for rows in entry.rows():
            self._sorter.add(rows)
        self._weights |= entry.weights
        join_added(self._added, entry.added)

    def _skip(self, error: StalledError) -> None:
        self.left_out.append(error.problem)
        self._gave_up = True
        self.reader.skip(error, self.numbers, self._newest)
