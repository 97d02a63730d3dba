"""Merges a version's updates into one file. Servers and writers may keep running meanwhile."""

import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from embserve.errors import ModelError, RequestError
from embserve.storage import version_folder
from embserve.updates.log import StalledError, UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.rows import Rows, Update


@dataclass(frozen=True)
class Compacted:
    path: Path
    files: int
    rows: int
    left_out: list[str]


def compact(version: Path, skip_broken: bool = False) -> Compacted | None:
    """Merges the existing updates into the last update's file. Returns None if there are none."""
    manifest = version_folder.read_manifest(version)
    log = UpdateLog(version, manifest.id)
    if not (log.acknowledged() or log.numbers()):
        return None
    with log.compacting():
        # Ignore updates that arrive after this point, or a busy writer could keep the loop going.
        acknowledged, numbers = log.acknowledged(), log.numbers()
        newest, reader = max([acknowledged, *numbers]), UpdateReader(log, manifest)
        parts: dict[str, list[Rows]] = defaultdict(list)
        left_out, gave_up = [], False
        while reader.last < newest:
            try:
                entry = reader.peek()
            except StalledError as error:
                if not skip_broken:
                    raise
                left_out.append(error.problem)
                gave_up = True
                following = min((n for n in numbers if n > reader.last), default=newest + 1)
                reader.move_to(max(error.number, following - 1))
                continue
            if entry is None:
                raise ModelError(f"{log.folder} changed while it was read: try again")
            if isinstance(entry.rows, RequestError):
                left_out.append(f"update {entry.number} is rejected: {entry.rows}")
            else:
                _gather(parts, entry.rows)
            reader.move_to(entry.number, entry.written_at)
        merged = {table: Rows.merged(rows) for table, rows in parts.items()}
        # A new timestamp makes servers reload, so that none keeps the rows of a skipped update.
        written_at = time.time_ns() if gave_up else reader.written_at or 0
        log.replace_up_to(reader.last, merged, written_at)
    rows = sum(len(part.ids) for part in merged.values())
    return Compacted(log.path(reader.last), len(numbers), rows, left_out)


def _gather(parts: dict[str, list[Rows]], update: Update) -> None:
    """Adds an update to `parts`, and merges parts of similar size. That keeps the memory in
    proportion to the number of distinct rows, without merging everything after each update."""
    for table, rows in update.items():
        held = parts[table]
        held.append(rows)
        while len(held) > 1 and len(held[-2].ids) <= 2 * len(held[-1].ids):
            held[-2:] = [Rows.merged(held[-2:])]
