"""One update as a reader of the log sees it, whether or not its rows are in segments."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import BinaryIO

from embserve.errors import ModelError, RequestError, first_line
from embserve.model.manifest import Manifest
from embserve.storage.safetensors_header import StoredTensor
from embserve.updates.added import Added, row_counts
from embserve.updates.file_format import PIECE_BYTES, Segment, UpdateFile
from embserve.updates.log import StalledError, UpdateLog
from embserve.updates.rows import Rows
from embserve.updates.weights import Weights

_MOST_BYTES_KEPT = 2 * PIECE_BYTES


class MergedAwayError(Exception):
    """Compaction deleted an update's segments while they were read. A later file has their rows."""


class Entry:
    """An update whose own file has been checked. It is valid for as long as `file` stays open."""

    def __init__(
        self,
        log: UpdateLog,
        number: int,
        file: BinaryIO,
        manifest: Manifest,
        forms: Mapping[str, StoredTensor],
    ) -> None:
        self.number = number
        self.rejection: RequestError | None = None  # Why every reader passes over the update.
        self.weights: Weights = {}
        self.added: Added = {}
        self._log, self._manifest, self._opened = log, manifest, file
        self._kept: list[Rows] | None = []  # The rows of a small file, which is read only once.
        with self._reading():
            self._file = UpdateFile(file, manifest)
            self.written_at, self._segments = self._file.header.written_at, self._file.segments()
            try:
                self._check(forms)
            except RequestError as error:
                self.rejection, self.weights, self._kept, self._segments = error, {}, [], []
                self.added = {}

    @property
    def row_count(self) -> int:
        return 0 if self.rejection else self._file.row_count + sum(s.rows for s in self._segments)

    def rows(self, wanted: Mapping[str, range] | None = None) -> Iterator[Rows]:
        """Yields the rows in pieces, in the order in which they apply. May raise StalledError.

        Given `wanted`, it leaves out other tables, and skips segments that have none of those ids.
        """
        grown = row_counts(self.added)
        with self._reading():
            yield from _among(self._file.rows(grown) if self._kept is None else self._kept, wanted)
        for segment in self._segments:
            if wanted is None or _overlaps(segment, wanted):
                with self._reading(segment), self._log.open_segment(segment) as file:
                    stored = UpdateFile(file, self._manifest)
                    if stored.header.crc32 != segment.crc32:
                        raise ModelError("another file has taken its place")
                    yield from _among(stored.rows(grown), wanted)

    def verify(self) -> None:
        """Raises StalledError unless every segment can be read."""
        for _ in self.rows() if self._segments else ():
            pass

    def _check(self, forms: Mapping[str, StoredTensor]) -> None:
        self.weights, self.added, size = self._file.weights(forms), self._file.added(), 0
        for rows in self._file.rows(row_counts(self.added)):
            size += rows.bytes
            self._kept = [*(self._kept or ()), rows] if size <= _MOST_BYTES_KEPT else None

    @contextmanager
    def _reading(self, segment: Segment | None = None) -> Iterator[None]:
        try:
            yield
        except (OSError, ModelError, RequestError) as error:
            if segment and not self._is_in_log():
                raise MergedAwayError from error
            problem = f"can't be read ({first_line(error)})"
            path = self._log.folder / segment.file if segment else None
            raise StalledError(self._log, self.number, problem, path=path) from error

    def _is_in_log(self) -> bool:
        with suppress(FileNotFoundError):
            held = os.fstat(self._opened.fileno())
            return os.path.samestat(held, self._log.path(self.number).stat())
        return False


def _among(pieces: Iterable[Rows], wanted: Mapping[str, range] | None) -> Iterator[Rows]:
    return (rows for rows in pieces if wanted is None or rows.table.name in wanted)


def _overlaps(segment: Segment, wanted: Mapping[str, range]) -> bool:
    spans = ((span, wanted[table]) for table, span in segment.spans.items() if table in wanted)
    return any(lowest < ids.stop and highest >= ids.start for (lowest, highest), ids in spans)
