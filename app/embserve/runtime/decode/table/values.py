"""Converts a flat Arrow array to the kind of value that an input takes, with no loop in Python.

A value that doesn't fit becomes null, which is how the caller finds the rows to refuse.
"""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from embserve.catalog.source.arrays import TEXT
from embserve.catalog.source.table import Array, null_where
from embserve.model.manifest import Input
from embserve.model.preprocessing import Buckets

NUMBER = r"[+-]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|(?i:inf|infinity|nan))"
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_WIDE = pa.decimal128(38, 0)


class Kind(Enum):
    """What an input takes. Each member's value completes the sentence "... is not"."""

    KEY = "text or an exact whole number"
    ID = "an exact whole number that fits int64"
    NUMBER = "a number"
    FLAG = "true or false"

    @staticmethod
    def of(spec: Input) -> "Kind":
        if spec.datatype.startswith("FP") or isinstance(spec.raw, Buckets):
            return Kind.NUMBER
        return Kind.KEY if spec.raw else Kind.FLAG if spec.datatype == "BOOL" else Kind.ID


def unwrapped(values: Array) -> Array:
    """Returns one array in a plain encoding: no chunks, categories, views or extension type."""
    if isinstance(values, pa.ChunkedArray):
        return unwrapped(values.chunk(0) if values.num_chunks == 1 else values.combine_chunks())
    if isinstance(values, pa.ExtensionArray):
        return unwrapped(values.storage)
    if types.is_dictionary(values.type):
        return unwrapped(values.dictionary).take(values.indices)
    if types.is_run_end_encoded(values.type):
        return unwrapped(pc.run_end_decode(values))
    if values.type in (pa.string(), pa.string_view()):
        return values.cast(TEXT)
    return values.cast(pa.float32()) if types.is_float16(values.type) else values


def convert(values: Array, kind: Kind) -> Array:
    """Takes an unwrapped array. Keys become text or integers, and numbers float32 or float64."""
    if types.is_decimal(values.type):  # Text keeps every digit, and gives the nearest float.
        values = pc.replace_substring_regex(values.cast(TEXT), r"\.0*$|^(0)E.*", r"\1")
        values = _only(values, matches(values, r"-?\d+")) if kind is Kind.KEY else values
    return _CONVERTERS[kind](values)


def matches(texts: Array, pattern: str) -> Array:
    """Tests each whole text against an RE2 pattern. A null doesn't match."""
    return pc.match_substring_regex(texts, rf"^(?:{pattern})$").fill_null(False)


def rounded_for_buckets(numbers: Array) -> Array:
    """Rounds to fp32, as training does. See `find_buckets` in `csrc/schema/id_mapping.cpp`."""
    wide = numbers.cast(pa.float64())
    narrow = wide.cast(pa.float32(), safe=False).cast(pa.float64())
    return pc.if_else(pc.less(pc.abs(wide), 2.0**24), narrow, wide)


def _keys(values: Array) -> Array:
    if values.type in (TEXT, pa.uint64()):
        return values
    if values.type in (pa.binary(), pa.large_binary()) or types.is_fixed_size_binary(values.type):
        return values.cast(pa.large_binary()).view(TEXT)
    return _ids(values)


def _ids(values: Array) -> Array:
    if values.type == TEXT:
        if pc.all(pc.ascii_is_decimal(values)).as_py():  # The cast alone would also read 0x10.
            with suppress(pa.ArrowInvalid):
                return values.cast(pa.int64())
        return _within_int64(_only(values, matches(values, r"-?\d{1,30}(\.0{0,8})?")).cast(_WIDE))
    if types.is_floating(values.type):
        # A larger float may be another id that was rounded.
        exact_below = 2.0 ** (np.finfo(f"float{values.type.bit_width}").nmant + 1)
        is_exact = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), exact_below))
        return _only(values, is_exact).cast(pa.int64())
    if values.type == pa.uint64():
        return _within_int64(values.cast(_WIDE))
    is_whole = types.is_integer(values.type)
    return values.cast(pa.int64()) if is_whole else pa.nulls(len(values), pa.int64())


def _within_int64(wide: Array) -> Array:
    fits = pc.and_(pc.greater_equal(wide, -(2**63)), pc.less_equal(wide, 2**63 - 1))
    return _only(wide, fits).cast(pa.int64())


def _numbers(values: Array) -> Array:
    if types.is_floating(values.type):
        return values
    if values.type == TEXT:
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.float64())
        flags = pc.index_in(pc.ascii_lower(values), pa.array(["false", "true"], TEXT))
        numbers = _only(values, matches(values, NUMBER)).cast(pa.float64())
        return pc.coalesce(numbers, flags.cast(pa.float64()))
    if types.is_date(values.type):
        values = values.cast(pa.timestamp("s"))
    if types.is_timestamp(values.type):  # It counts as seconds since 1970, as in a catalog.
        return pc.divide(_numbers(values.cast(pa.int64())), _TICKS_PER_SECOND[values.type.unit])
    if types.is_integer(values.type) or types.is_boolean(values.type):
        return values.cast(pa.float64(), safe=False)
    return pa.nulls(len(values), pa.float64())


def _flags(values: Array) -> Array:
    numbers = _numbers(values)
    return _only(pc.equal(numbers, 1), pc.or_(pc.equal(numbers, 0), pc.equal(numbers, 1)))


def _only(values: Array, is_fit: Array) -> Array:
    return null_where(pc.invert(is_fit.fill_null(False)), values)


_CONVERTERS: dict[Kind, Callable[[Array], Array]] = {
    Kind.KEY: _keys,
    Kind.ID: _ids,
    Kind.NUMBER: _numbers,
    Kind.FLAG: _flags,
}
