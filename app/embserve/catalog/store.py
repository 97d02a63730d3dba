"""Reads, replaces and compacts a model's catalog, while servers and writers keep running."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from embserve.catalog.columns import Items
from embserve.catalog.files import Catalog, CatalogEntry, as_whole, log_of, reader_of
from embserve.errors import ModelError, RequestError
from embserve.storage import atomic_files
from embserve.updates.log import StalledError, UpdateLog


class Replay:
    """Applies a log's entries to a catalog that no other thread sees yet."""

    def __init__(self, require_room: Callable[[int], None] = lambda _: None) -> None:
        self.catalog: Catalog | None = None
        self.left_out: list[str] = []
        self._require_room = require_room

    def take(self, entry: CatalogEntry) -> None:
        if entry.layout:
            self.catalog = None  # Frees the old catalog before the new one is read.
            self._require_room(entry.bytes * 3 // 2)
            self.catalog = entry.catalog()
            return
        try:
            if not self.catalog:
                raise RequestError("no catalog comes before it")
            self.catalog.native.read_changes(entry.changes).apply_to(self.catalog.native)
        except RequestError as error:
            self.left_out.append(f"item update {entry.number} is rejected: {error}")


def has_catalog(log: UpdateLog) -> bool:
    return log.version.is_dir() and log.newest() > 0


def read_catalog(model: Path) -> Catalog | None:
    replay = Replay()
    if has_catalog(log := log_of(model)):
        reader_of(log).require_whole(replay.take)
    return replay.catalog


def replace_catalog(model: Path, items: Items) -> None:
    log = log_of(model)
    with atomic_files.writing_in(model):
        log.version.mkdir(parents=True, exist_ok=True)
        atomic_files.sync(model)
    log.start_over(as_whole(items))


@dataclass(frozen=True)
class CompactedCatalog:
    path: Path
    files: int
    items: int
    left_out: list[str]


def compact_catalog(model: Path, skip_broken: bool = False) -> CompactedCatalog | None:
    """Merges the item updates into the catalog. Returns None if the model has no catalog."""
    if not has_catalog(log := log_of(model)):
        return None
    with log.compacting():
        reader, replay, gave_up = reader_of(log), Replay(), False
        acknowledged, numbers = log.acknowledged(), log.numbers()
        newest = max([acknowledged, *numbers])
        while reader.last < newest:
            try:
                if not reader.advance(replay.take):
                    raise ModelError(f"{log.folder} changed while it was read: try again")
            except StalledError as error:
                if not skip_broken:
                    raise
                replay.left_out.append(f"item {error.problem}")
                reader.skip(error, numbers, newest)
                gave_up = True
        if not replay.catalog:
            raise ModelError(f"the catalog in {log.folder} is lost: run `embserve catalog` again")
        if numbers != [newest] or gave_up:
            # A new timestamp makes servers read the catalog again, without the skipped updates.
            written_at = time.time_ns() if gave_up else reader.written_at or 0
            log.replace_up_to(reader.last, as_whole(replay.catalog.items()), written_at)
    count = replay.catalog.native.count
    return CompactedCatalog(log.path(reader.last), len(numbers), count, replay.left_out)
