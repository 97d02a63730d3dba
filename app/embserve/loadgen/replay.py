"""Reads a file of recorded request bodies, and finds the route that each one is for."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embserve.errors import EmbserveError, first_line
from embserve.loadgen.bodies import Body, Request, compact, encode, rows_in
from embserve.loadgen.scenario import ROUTE_NAMES, Route, Scenario

_RECOMMEND_KEYS = {
    *("context", "top_k", "filter", "exclude", "include", "retrieve", "similar_to", "rank_by"),
    *("limit_per", "fields", "outputs", "exact", "timeout", "trace"),
}
# Files that were joined with `cat` may have a byte order mark before any body.
_BETWEEN_BODIES = re.compile(r"[\s,\ufeff]*")


def is_prediction_log(path: Path) -> bool:
    if not path.is_file():  # Looking into a pipe would consume its first bytes.
        return path.is_dir()
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


class Recording:
    def __init__(self, file: Path, scenario: Scenario) -> None:
        self._file, self._scenario, self._text = file, scenario, _read(file)

    def requests(self) -> Iterator[Request]:
        """Yields the requests, which must all be for the infer route."""
        for place, _, request in self._values():
            if (route := _route_of(place, request)) != "infer":
                raise EmbserveError(
                    f"{place} is for {ROUTE_NAMES[route]}, which perf_analyzer can't call"
                )
            yield request

    def bodies(self) -> list[Body]:
        scenario, bodies = self._scenario, []
        for place, text, request in self._values():
            route = _route_of(place, request)
            if scenario.recommend not in (None, route == "recommend"):
                given = "--recommend" if scenario.recommend else "--no-recommend"
                raise EmbserveError(f"{place} is for {ROUTE_NAMES[route]}: leave out {given}")
            if scenario.binary and route == "infer":
                bodies.append(_binary(place, request))
            else:
                # Indentation would make the server parse far more bytes than a client sends.
                content = compact(request) if "\n" in text else text.encode(errors="surrogatepass")
                bodies.append(Body(content, route=route, rows=rows_in(request, route)))
        if scenario.binary and all(body.route != "infer" for body in bodies):
            raise EmbserveError(
                f"--binary applies only to the infer route, and {self._file} has no request for "
                "it: leave it out"
            )
        return bodies

    def _values(self) -> Iterator[tuple[str, str, Any]]:
        """Yields each body's place, text and value. The bodies may be inside an array."""
        text, decoder = self._text, json.JSONDecoder()
        start = end = count = 0
        line, open_array = 1, ""
        while (found := _BETWEEN_BODIES.match(text, end)) and found.end() < len(text):
            line += text.count("\n", start, found.end())
            start, place = found.end(), f"{self._file}, line {line}"
            if text[start] == ("]" if open_array else "["):
                open_array, end = "" if open_array else place, start + 1
                continue
            count += 1
            place += f" (request {count})" if open_array else ""
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise EmbserveError(f"{place} is not JSON: {first_line(error)}") from error
            yield place, text[start:end], value
        if open_array:
            raise EmbserveError(
                f"{open_array} opens an array that never ends: is the file cut off?"
            )
        if not count:
            raise EmbserveError(f"{self._file} holds no requests")


def _route_of(place: str, request: Any) -> Route:
    match request:
        case {"instances": _}:
            return "predict"
        case {"inputs": list()}:
            return "infer"
        case dict() if "inputs" not in request and (
            not request or request.keys() & _RECOMMEND_KEYS
        ):
            return "recommend"
    raise EmbserveError(
        f'{place} must be a request body: {{"instances": [ROW, ...]}} for :predict, '
        '{"context": {...}} for :recommend, or {"inputs": [TENSOR, ...]} for the infer route'
    )


def _binary(place: str, request: Request) -> Body:
    try:
        return encode(request, "infer", binary=True)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise EmbserveError(f"{place} has no binary form: {error!r}") from error


def _read(file: Path) -> str:
    raw = file.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise EmbserveError(f"{file}, line {line} is not UTF-8: save the file as UTF-8") from error
    except (OSError, EOFError, zlib.error) as error:
        raise EmbserveError(f"{file} can't be read as text: {first_line(error)}") from error
