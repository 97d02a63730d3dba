"""Checks that the key column holds distinct texts or whole numbers."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embserve.catalog.source.arrays import TEXT, describe, standard
from embserve.catalog.source.table import Array, CellError, first_true


def checked(given: Array, place: Callable[[int], str]) -> Array:
    keys = standard(_exactly(given))
    if pa.types.is_floating(keys.type):
        keys = _whole(keys)
    if keys.type not in (TEXT, pa.int64()):
        kind = describe("", keys)
        raise ValueError(f"keys must be text or whole numbers, not {kind}: give another --key")
    is_missing = keys.is_null()
    if keys.type == TEXT:
        is_missing = pc.equal(pc.utf8_trim_whitespace(keys), "").fill_null(True)
    if (row := first_true(is_missing)) is not None:
        raise CellError(row, "the key is missing: fill it in, or remove the row")
    # Codes are given in order of first appearance, so they equal the rows until a key repeats.
    codes = np.asarray(keys.dictionary_encode().indices)
    if (row := first_true(pa.array(codes != np.arange(len(codes))))) is not None:
        raise CellError(
            row,
            f"the key {keys[row].as_py()!r} is also on {place(int(codes[row]))}: "
            "remove one of the two, or give another --key",
        )
    return keys


def _exactly(keys: Array) -> Array:
    """Keeps every digit of the types whose whole numbers may not fit int64."""
    if pa.types.is_dictionary(keys.type):
        keys = keys.dictionary_decode()
    if keys.type != pa.uint64() and not (pa.types.is_decimal(keys.type) and keys.type.scale == 0):
        return keys
    try:
        return keys.cast(pa.int64())
    except pa.ArrowInvalid:
        return keys.cast(TEXT)


def _whole(keys: Array) -> Array:
    exact_below = 2.0 ** (np.finfo(f"float{keys.type.bit_width}").nmant + 1)
    is_bad = pc.or_(pc.not_equal(pc.floor(keys), keys), pc.greater_equal(pc.abs(keys), exact_below))
    if (row := first_true(is_bad)) is not None:
        raise CellError(
            row,
            f"the key {keys[row].as_py()} has a fraction or may have been rounded: "
            "store keys as text or integers, or give another --key",
        )
    return keys.cast(pa.int64())
