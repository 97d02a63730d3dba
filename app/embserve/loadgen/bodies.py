"""Reads infer or `:recommend` requests from a file, and encodes requests for sending."""

import gzip
import json
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from embserve.errors import EmbserveError, first_line
from embserve.loadgen.scenario import ROUTE_NAMES, Route

# A request body as parsed JSON. An infer request has each input's values under `data`.
Request = dict[str, Any]

NUMPY_TYPES = {
    "BOOL": "?",
    **{f"INT{bits}": f"<i{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"<u{bits // 8}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
}
_RECOMMEND_KEYS = {
    *("context", "top_k", "filter", "exclude", "include", "retrieve", "similar_to", "rank_by"),
    *("limit_per", "fields", "outputs", "exact", "timeout", "trace"),
}


@dataclass(frozen=True)
class Body:
    content: bytes
    headers: Mapping[str, object] = field(default_factory=dict)


def encode(request: Request, binary: bool) -> Body:
    if not binary:
        return Body(_json(request))
    tensors = [_packed(tensor) for tensor in request["inputs"]]
    described = [
        {key: tensor[key] for key in ("name", "datatype", "shape")}
        | {"parameters": {"binary_data_size": len(data)}}
        for tensor, data in zip(request["inputs"], tensors, strict=True)
    ]
    parameters = (request.get("parameters") or {}) | {"binary_data_output": True}
    text = _json(request | {"inputs": described, "parameters": parameters})
    headers = {
        "Content-Type": "application/octet-stream",
        "Inference-Header-Content-Length": len(text),
    }
    return Body(b"".join([text, *tensors]), headers)


class Recording:
    """A file of requests. The keys of the first request tell which route they are all for."""

    def __init__(self, file: Path) -> None:
        self._texts = _texts(file)
        _, self.route = _parsed(*self._texts[0])

    def requests(self) -> Iterator[Request]:
        for place, text in self._texts:
            request, route = _parsed(place, text)
            if route != self.route:
                raise EmbserveError(
                    f"{place} is for {ROUTE_NAMES[route]}, but the first request is for "
                    f"{ROUTE_NAMES[self.route]}: give each route its own file"
                )
            yield request

    def bodies(self, binary: bool) -> list[Body]:
        """Unless `binary` is set, each body is the request's JSON text, unchanged."""
        bodies = []
        for (place, text), request in zip(self._texts, self.requests(), strict=True):
            try:
                bodies.append(encode(request, binary) if binary else Body(text))
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                raise EmbserveError(f"{place} has no binary form: {error!r}") from error
        return bodies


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


def _parsed(place: str, text: bytes) -> tuple[Request, Route]:
    try:
        request = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise EmbserveError(f"{place} is not JSON: {first_line(error)}") from error
    match request:
        case {"inputs": list()}:
            return request, "infer"
        case {"inputs": _} | {"instances": _}:  # A `:predict` body may have a `context` too.
            pass
        case dict() if not request or request.keys() & _RECOMMEND_KEYS:
            return request, "recommend"
    raise EmbserveError(
        f'{place} must be a request body for the infer route, {{"inputs": [...]}}, or for '
        ':recommend, such as {"context": {...}}'
    )


def _texts(file: Path) -> list[tuple[str, bytes]]:
    raw = file.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        raw = raw.decode(json.detect_encoding(raw)).encode()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise EmbserveError(f"{file} can't be read as text: {first_line(error)}") from error
    lines = [(f"{file}, line {n}", line) for n, line in enumerate(raw.splitlines(), 1)]
    lines = [(place, line) for place, line in lines if line.strip()]
    if not lines:
        raise EmbserveError(f"{file} holds no requests")
    is_one_indented_body = lines[0][1].strip() == b"{"
    return [(str(file), raw)] if is_one_indented_body else lines


def _json(request: Request) -> bytes:
    return json.dumps(request, separators=(",", ":")).encode()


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
