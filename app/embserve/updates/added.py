"""The entries that updates add to vocabularies, and the rows that the tables gain for them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from embserve.errors import RequestError
from embserve.model.manifest import Manifest
from embserve.model.parts import Parts
from embserve.tables import memory

# A damaged file could otherwise ask for any amount of memory.
_MOST_NEW_ROWS = 1 << 27


@dataclass(frozen=True)
class Entries:
    tables: tuple[str, ...]  # Every table that the vocabulary's ids index.
    ids: dict[str, int]  # By key.


# By the name of the vocabulary's file. Like the tables' names, that name begins with its stage.
Added = dict[str, Entries]


def check_added(added: Added, manifest: Manifest) -> None:
    rows = {table.name: table.rows for table in manifest.all_tables}
    for name, entries in added.items():
        stage, file = manifest.stage_of(name)
        about = manifest.stages[stage].vocabularies.get(file)
        if not about or about.is_managed or not entries.tables or entries.tables - rows.keys():
            raise RequestError(f"no entries can be added to {name[:100]!r} for those tables")
        first = max(rows[table] for table in entries.tables)
        if not all(first <= id_ < first + _MOST_NEW_ROWS for id_ in entries.ids.values()):
            raise RequestError(f"a new key's row must be from {first} to {first + _MOST_NEW_ROWS}")


def join_added(into: Added, more: Added) -> None:
    for name, entries in more.items():
        into.setdefault(name, Entries(entries.tables, {})).ids.update(entries.ids)


def row_counts(added: Added) -> dict[str, int]:
    """Returns how many rows the tables need for these entries."""
    return {t: max(own.ids.values(), default=-1) + 1 for own in added.values() for t in own.tables}


def with_row_counts(parts: Parts, counts: Mapping[str, int], stage: str) -> Parts:
    """Returns parts whose tables have at least these many rows. `parts` stays valid."""
    infos = parts.manifest.tables
    more = {t.name: n for t in infos if (n := counts.get(stage + t.name, 0)) > t.rows}
    if not more:
        return parts
    infos = tuple(replace(table, rows=more.get(table.name, table.rows)) for table in infos)
    tables, copies = (
        {name: memory.grown(table, more.get(name, 0)) for name, table in own.items()}
        for own in (parts.tables, parts.host_copies)
    )
    manifest = replace(parts.manifest, tables=infos)
    return replace(parts, manifest=manifest, tables=tables, host_copies=copies)
