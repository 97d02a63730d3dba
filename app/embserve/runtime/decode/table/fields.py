"""Says which columns a model reads, and finds them among those of a table."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from embserve.catalog.columns import Layout
from embserve.catalog.source.table import is_same_name
from embserve.errors import ErrorKind, RequestError
from embserve.model.manifest import Input
from embserve.runtime.decode.table.values import Kind
from embserve.storage.text_table import plain

WEIGHTS = ".weights"
_NEAR = 0.75  # One wrong letter in four is still a near miss.


@dataclass(frozen=True, eq=False)
class Field:
    """Something that a column may give: an input, its weights, or an item's key."""

    name: str
    kind: Kind
    spec: Input | None = None  # For weights, this is the input that they belong to.
    in_catalog: bool = False  # Whether an item's cell fills the input where a row doesn't.

    @property
    def is_input(self) -> bool:
        return self.spec is not None and self.spec.name == self.name

    @property
    def is_ragged(self) -> bool:
        return self.spec is not None and (self.spec.kind == "bag" or self.spec.length is not None)

    @property
    def takes_lists(self) -> bool:
        return self.is_ragged or bool(self.spec and set(self.spec.shape or ()) - {1})

    @property
    def is_required(self) -> bool:
        spec = self.spec
        return bool(spec and self.is_input and not spec.optional and spec.default is None)


@dataclass(frozen=True)
class Fault:
    """Why one row can't be answered."""

    field: str | None
    problem: str
    kind: ErrorKind = ErrorKind.BAD_INPUT

    def describe(self, columns: Mapping[str, str], place: str = "") -> str:
        """`columns` maps a field to the name that the user's table has for it."""
        where = [place] * bool(place)
        where += [f"column {columns.get(self.field, self.field)!r}"] if self.field else []
        return f"{', '.join(where)}: {self.problem}" if where else self.problem


Faults = dict[int, Fault]  # The key is a row.


def fields_of(inputs: Iterable[Input], catalog: Layout | None) -> dict[str, Field]:
    stored = {column.name for column in catalog.columns} - {catalog.key} if catalog else set()
    fields = {catalog.key: Field(catalog.key, Kind.KEY)} if catalog else {}
    for spec in inputs:
        is_joined = spec.name in stored and not spec.optional
        fields[spec.name] = Field(spec.name, Kind.of(spec), spec, is_joined)
        if spec.weighted:
            fields[spec.name + WEIGHTS] = Field(spec.name + WEIGHTS, Kind.NUMBER, spec)
    return fields


def find_columns(
    fields: Mapping[str, Field],
    names: Sequence[str],
    *,
    has_items: bool = False,
    key: str | None = None,
    deliberate: Collection[str] = (),
    remedy: str = "drop it",
) -> dict[str, str]:
    """Maps each field that has a column to that column's name. Raises RequestError.

    The catalog fills inputs if `has_items` is set, or if the field `key` has a column. A column in
    `deliberate` is never taken for a misspelling, and `remedy` says how else to get past one.
    """
    found = {}
    for field in fields:
        alike = [name for name in names if name == field] or [
            name for name in names if name not in fields and is_same_name(name, field)
        ]
        if len(alike) > 1:
            raise RequestError(f"both {alike[0]!r} and {alike[1]!r} may be {field!r}: rename one")
        if alike:
            found[field] = alike[0]
    spare = [name for name in names if name not in found.values() and name not in deliberate]
    absent = [field for field in fields.values() if field.name not in found]
    for name in spare:
        if name.endswith(WEIGHTS) and (owner := name.removesuffix(WEIGHTS)) in fields:
            raise RequestError(f"{owner!r} takes no weights, but {name!r} is a column: {remedy}")
    for own in absent:
        if near := _nearest(own.name, spare):
            is_part = own.takes_lists and re.fullmatch(rf"{re.escape(own.name)}\D?\d+\W?", near)
            mend = "join such columns into one of lists" if is_part else "rename that column"
            raise RequestError(
                f"no column is named {own.name!r}, but one is named {near!r}: {mend}, or if it is "
                f"something else, {remedy}"
            )
    is_joined = has_items or key in found
    lacking = [own for own in absent if own.is_required and not (is_joined and own.in_catalog)]
    if lacking or not (found or has_items):
        wanted = [own.name for own in lacking or absent if own.is_input]
        raise RequestError(
            f"there is no column for {_listed(wanted)}: name a column after each input. The "
            f"columns are: {_listed(names) or 'none'}"
        )
    return found


def _nearest(field: str, names: Sequence[str]) -> str | None:
    def likeness(name: str) -> float:
        return SequenceMatcher(None, plain(field), plain(name)).ratio()

    return max((name for name in names if likeness(name) >= _NEAR), key=likeness, default=None)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:20]) + ", ..." * (len(names) > 20)
