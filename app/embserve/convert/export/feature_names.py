"""Matches the spec's features to the keys of an exported KeyedJaggedTensor.

The graph doesn't hold the keys' names, only the tables that each key reads. A feature bound to the
wrong key would send its ids to another feature's table, and no check could notice.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from embserve.convert.checkpoints.key_names import contains, stem
from embserve.errors import ModelError, suggest


@dataclass(frozen=True)
class Key:
    default: str  # The key has this name unless the spec gives it another.
    tables: tuple[str, ...]


@dataclass(frozen=True)
class Section:
    """Holds what one of the spec's `[[features]]` says about which key it means."""

    name: str
    table: str | None


def bind(
    keys: Sequence[Key],
    sections: Sequence[Section],
    inputs: Collection[str],
    tables: Collection[str],
) -> dict[int, str]:
    """Returns the names that the sections give to keys, by each key's position.

    A section may instead be about one of the model's other `inputs`, or about a lookup in one of
    its other `tables`. Such a section binds no key.
    """
    if not keys:
        return {}
    sections = [section for section in sections if section.name not in inputs]
    defaults = [key.default for key in keys]

    def is_other_lookup(section: Section) -> bool:
        named = {section.name, re.sub(r"_\d+$", "", section.name)}
        return not named.isdisjoint(tables) and not _candidates(section, keys, by_stem=False)

    sections = [section for section in sections if not is_other_lookup(section)]
    if all(s.name in defaults and s.table is None for s in sections):
        return {defaults.index(section.name): section.name for section in sections}
    found = [_candidates(section, keys) for section in sections]
    for section, own in zip(sections, found, strict=True):
        if section.table and not own:
            known = dict.fromkeys(table for key in keys for table in key.tables)
            raise ModelError(
                f"feature {section.name!r} has the table {section.table!r}, which no key of the "
                f"graph reads; {suggest(section.table, known)}"
            )
    if len(sections) == len(keys) and _is_in_order(keys, sections, found):
        return dict(enumerate(section.name for section in sections))

    bound: dict[int, str] = {}
    unclear = [section.name for section, own in zip(sections, found, strict=True) if not own]
    for group in sorted(dict.fromkeys(filter(None, found)), key=len):
        rivals = [section for section, own in zip(sections, found, strict=True) if own == group]
        names = [section.name for section in rivals]
        free = [index for index in group if index not in bound]
        is_one_table = len({keys[index].tables for index in free}) == 1
        if set(names) <= {defaults[index] for index in free}:
            bound |= {defaults.index(name): name for name in names}
        elif len(free) == len(names) and (is_one_table or all(s.table for s in rivals)):
            bound |= dict(zip(free, names, strict=True))
        else:
            unclear += names
    if unclear:
        order = ", ".join(" and ".join(key.tables) or "no table" for key in keys)
        raise ModelError(
            f"the spec doesn't say which key of the graph is {', '.join(map(repr, unclear))}. "
            f"In the wrapper's order, the keys read: {order}. Give each of these [[features]] its "
            "`table`, and list all features that share a table, in that order"
        )
    return bound


def _candidates(section: Section, keys: Sequence[Key], by_stem: bool = True) -> tuple[int, ...]:
    """Returns the keys to which the section's strongest evidence points."""
    name = section.name
    allowed = {i: k for i, k in enumerate(keys) if not section.table or section.table in k.tables}
    ranked = [[i for i, key in allowed.items() if name == key.default and name not in key.tables]]
    if section.table:
        ranked.append(list(allowed))
    ranked.append([i for i, key in allowed.items() if name in key.tables])
    if by_stem:
        ranked.append([i for i, key in allowed.items() if stem(name) in map(stem, key.tables)])
    return tuple(next(filter(None, ranked), ()))


def _is_in_order(
    keys: Sequence[Key], sections: Sequence[Section], found: Sequence[tuple[int, ...]]
) -> bool:
    """Whether the evidence fits the wrapper's order, and fits no other choice of tables."""
    if any(own and index not in own for index, own in enumerate(found)):
        return False
    unsettled = [
        index
        for index, own in enumerate(found)
        if not sections[index].table and {keys[i].tables for i in own} != {keys[index].tables}
    ]

    def resembled(index: int) -> set[tuple[str, ...]]:
        """Returns the tables whose names overlap the section's, as `t_age` does `user_age`."""
        name = stem(sections[index].name)
        return {
            keys[i].tables
            for i in unsettled
            if any(contains(name, s) or contains(s, name) for s in map(stem, keys[i].tables))
        }

    if any((own := resembled(i)) and keys[i].tables not in own for i in unsettled):
        return False
    return len({keys[i].tables for i in unsettled if len(resembled(i)) != 1}) <= 1
