"""Converts Python lists by the server's rules for JSON, where the input decides a number's type."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np

from embserve.errors import RequestError
from embserve.model.manifest import Input, Manifest
from embserve.model.preprocessing import Buckets

WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,20})(\.0*)?")


def typed(manifest: Manifest, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns `inputs`, with each list rewritten so that it becomes the intended tensor."""
    lists = {name: own for name, value in inputs.items() if (own := _rows_in(value)) is not None}
    if not lists:
        return inputs
    specs, result = {spec.name: spec for spec in manifest.inputs}, dict(inputs)
    for name, value in lists.items():
        owner = specs.get(name) or specs.get(name.removesuffix(".weights"))
        if owner and (owner.kind == "bag" or owner.length) and _is_ragged(value):
            rows = [row if isinstance(row, list | tuple) else [row] for row in value]
            value = [item for row in rows for item in row]
            lengths = [len(row) for row in rows]
            if not np.array_equal(result.setdefault(f"{owner.name}.lengths", lengths), lengths):
                raise RequestError(
                    f"the values, weights and lengths of {owner.name!r} must agree in every row"
                )
        result[name] = _converted(value, _reader_for(name, specs.get(name)))
    return result


def as_json(body: Mapping[str, Any]) -> bytes:
    """Encodes a body that may hold tensors, arrays, dates, and the missing values of pandas."""
    try:
        return _ENCODER.encode(body).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"a value has no form in JSON: {error}") from error


def _plain(value: Any) -> Any:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Decimal):
        return float(value)
    if hasattr(value, "columns") and hasattr(value, "to_dict"):
        return value.to_dict("records")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return dict(value) if isinstance(value, Mapping) else list(value)
    raise TypeError(f"{value!r:.100} is of the type {type(value).__name__}")


_ENCODER = json.JSONEncoder(default=_plain, separators=(",", ":"))


def _rows_in(value: Any) -> list[Any] | None:
    """Returns a sequence of Python objects as nested lists, or None for an array of one type."""
    if hasattr(value, "to_pylist"):
        value = value.to_pylist()
    elif getattr(getattr(value, "dtype", None), "kind", None) == "O":
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return None
    return [row.tolist() if getattr(row, "ndim", 0) else row for row in value]


def _is_ragged(rows: list[Any] | tuple[Any, ...]) -> bool:
    return len({len(row) if isinstance(row, list | tuple) else None for row in rows}) > 1


def _reader_for(name: str, spec: Input | None) -> Callable[[Any], Any]:
    if spec is None:
        return _whole if name.endswith((".values", ".lengths", ".offsets")) else _number
    if isinstance(spec.raw, Buckets):
        return _bucketed
    if spec.datatype == "BOOL":
        return _flag
    if spec.datatype.startswith("FP"):
        return _number
    return _raw if spec.raw else _whole


def _converted(value: Any, read: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return [_converted(item, read) for item in value]
    return read(value)


def _raw(value: Any) -> Any:
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def _whole(value: Any) -> Any:
    found = WHOLE_NUMBER.fullmatch(value) if isinstance(value, str) else None
    return int(found[1]) if found else _raw(value)


def _number(value: Any) -> Any:
    return np.nan if value is None else float(value) if isinstance(value, bool) else value


def _bucketed(value: Any) -> Any:
    """Rounds to fp32, as training does. See `find_buckets` in `csrc/schema/id_mapping.cpp`."""
    is_narrow = isinstance(value, float) and abs(value) < 2**24
    return float(np.float32(value)) if is_narrow else _number(value)


def _flag(value: Any) -> Any:
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else value
