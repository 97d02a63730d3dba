"""Encodes requests for sending, and counts their rows."""

import json
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from embserve.errors import EmbserveError
from embserve.loadgen.scenario import Route

# A request body as parsed JSON. An infer request has each input's values under `data`.
Request = dict[str, Any]

NUMPY_TYPES = {
    "BOOL": "?",
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
_compact_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True, slots=True)
class Body:
    content: bytes
    headers: Mapping[str, object] = field(default_factory=dict)
    route: Route = "infer"
    rows: int | None = None  # It is None if only the server can tell.


def encode(request: Request, route: Route, binary: bool) -> Body:
    rows = rows_in(request, route)
    if not binary:
        return Body(compact(request), route=route, rows=rows)
    tensors = [_packed(tensor) for tensor in request["inputs"]]
    described = [
        {key: tensor[key] for key in ("name", "datatype", "shape")}
        | {"parameters": {"binary_data_size": len(data)}}
        for tensor, data in zip(request["inputs"], tensors, strict=True)
    ]
    parameters = (request.get("parameters") or {}) | {"binary_data_output": True}
    text = compact(request | {"inputs": described, "parameters": parameters})
    headers = {
        "Content-Type": "application/octet-stream",
        "Inference-Header-Content-Length": len(text),
    }
    return Body(b"".join([text, *tensors]), headers, route, rows)


def compact(value: Any) -> bytes:
    return _compact_json(value).encode()


def rows_in(request: Request, route: Route) -> int | None:
    """Returns None for a recommendation, and for a body whose shapes don't show its rows."""
    try:
        if route != "infer":
            return len(request["instances"]) if route == "predict" else None
        sizes = {tensor["name"]: int(tensor["shape"][0]) for tensor in request["inputs"]}
        rows = max(
            sizes.get(f"{name}.lengths", sizes.get(f"{name}.offsets", size + 1) - 1)
            for name, size in sizes.items()
            if not name.endswith((".lengths", ".offsets", ".weights")) and name != "sparse.values"
        )
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return None
    # The lengths of `sparse.values` cover all features, and a lone row beside them may be shared.
    return None if "sparse.values" in sizes and rows == 1 else rows


def as_input_data(requests: Iterable[Request]) -> str:
    """Returns the requests in the format that `perf_analyzer --input-data` reads."""
    try:
        steps = [
            {t["name"]: {"content": _flat(t["data"]), "shape": t["shape"]} for t in r["inputs"]}
            for r in requests
        ]
    except (KeyError, TypeError) as error:
        raise EmbserveError("every input needs a name, a shape and its data") from error
    return json.dumps({"data": steps})


def _flat(data: Any) -> list[Any]:
    if not isinstance(data, list):
        return [data]
    return [x for part in data for x in _flat(part)] if data and type(data[0]) is list else data


def _packed(tensor: Mapping[str, Any]) -> bytes:
    values, datatype = _flat(tensor["data"]), tensor["datatype"]
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, values))
    if datatype == "BF16":  # NumPy has no bf16, so take the upper half of each fp32.
        return np.array(values, "<f4").view("<u2")[1::2].tobytes()
    return np.array(values, NUMPY_TYPES[datatype]).tobytes()
