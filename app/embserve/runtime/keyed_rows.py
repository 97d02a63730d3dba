"""Turns a row update that names keys into one that names rows, and gives each new key a row."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from embserve import _native
from embserve.errors import RequestError
from embserve.model.manifest import Input, Manifest
from embserve.model.parts import Parts
from embserve.model.preprocessing import Buckets, Vocabulary
from embserve.model.tensors import Strings, describe
from embserve.retrieval.naming import naming_inputs
from embserve.runtime.decode.native_schema import mapping_of
from embserve.runtime.decode.plain_values import WHOLE_NUMBER
from embserve.runtime.growth import growing_tables
from embserve.storage.vocabulary_file import LONGEST_ENTRY_BYTES
from embserve.updates.added import Added, Entries, check_added
from embserve.updates.file_format import Update
from embserve.updates.rows import checked_rows


def keys_as_text(keys: Any) -> list[str]:
    listed = keys.tolist() if hasattr(keys, "tolist") else keys
    if not isinstance(listed, Sequence) or isinstance(listed, str | bytes):
        raise RequestError("'keys' must be a flat list of strings or whole numbers")
    texts = []
    for key in listed:
        if isinstance(key, bool) or not isinstance(key, str | int | np.integer):
            raise RequestError(f"a key must be a string or a whole number, not {key!r:.100}")
        texts.append(str(key))
    return texts


def keyed_update(
    manifest: Manifest,
    table: str,
    keys: list[str],
    rows: Any,
    stages: Mapping[str, Parts],
    added: Added,
) -> Update:
    """`added` has every entry in the log. The result must directly follow its last update."""
    prefix, own_name = manifest.stage_of(table)
    parts = stages[prefix]
    spec, ids = _known_ids(parts, own_name, keys)
    if not isinstance(spec.raw, Vocabulary):
        return Update([checked_rows(manifest, table, ids, rows)])
    file = prefix + spec.raw.file
    earlier = added[file].ids if file in added else {}
    stored = next(own.rows for own in manifest.all_tables if own.name == table)
    places = np.flatnonzero((ids < 0) | (ids >= stored))
    if not len(places):
        return Update([checked_rows(manifest, table, ids, rows)])

    names = growing_tables(parts, own_name, spec.raw, keys[places[0]])
    tables = tuple(prefix + name for name in names)
    first = max(own.rows for own in manifest.all_tables if own.name in tables)
    next_id, entries = max(first, max(earlier.values(), default=-1) + 1), {}
    is_searched = prefix == manifest.query_stage and manifest.searched_table in names
    for place in places.tolist():
        # The keys of a searched table name items, and a catalog's whole numbers are signed.
        key = _as_entry(keys[place], spec.raw, 63 if is_searched else 64)
        if key not in entries:
            entries[key] = earlier.get(key, next_id)
            next_id += key not in earlier
        ids[place] = entries[key]
    new = {file: Entries(tables, entries)}
    check_added(new, manifest)
    return Update([checked_rows(manifest, table, ids, rows, grown_to=next_id)], added=new)


def _known_ids(parts: Parts, table: str, keys: list[str]) -> tuple[Input, np.ndarray]:
    """Returns an input that names the table's rows, and each key's id, which is -1 if it is new."""
    specs = {own.raw: own for own in naming_inputs(parts, table) if own.raw}
    if not specs or any(isinstance(raw, Buckets) for raw in specs):
        raise RequestError(
            f"no vocabulary or hash names the rows of table {table!r}: send 'ids', and not 'keys'"
        )
    texts = Strings((len(keys),), (key.encode(errors="replace") for key in keys))
    found = np.empty((len(specs), len(keys)), np.int64)
    for ids, spec in zip(found, specs.values(), strict=True):
        mapping = mapping_of(parts, spec)
        assert mapping
        _native.map_ids(mapping, describe({"keys": texts})[0], ids.ctypes.data)
    ids = found.max(axis=0)
    for place in np.flatnonzero(((found >= 0) & (found != ids)).any(axis=0))[:1]:
        names = " and ".join(repr(spec.name) for spec in specs.values())
        raise RequestError(f"{names} give the key {keys[place][:100]!r} different rows: send 'ids'")
    return next(iter(specs.values())), ids


def _as_entry(key: str, raw: Vocabulary, bits: int) -> str:
    if not 0 < len(key.encode(errors="replace")) <= LONGEST_ENTRY_BYTES:
        raise RequestError(f"a key must have 1 to {LONGEST_ENTRY_BYTES} bytes")
    if not raw.whole_numbers:
        return key.encode(errors="replace").decode()
    if not (found := WHOLE_NUMBER.fullmatch(key)) or not -(2**63) <= int(found[1]) < 2**bits:
        wanted = f"whole numbers below 2^{bits}"
        raise RequestError(f"the vocabulary's keys are {wanted}, not {key[:100]!r}")
    return str(int(found[1]))
