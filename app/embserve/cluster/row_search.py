"""Both ends of a search on shards. Requests and replies are safetensors, with these tensors.

request   table, token   UTF-8: the table, and the name of the index to use
          cosine, biases sent only if the shard has answered that it lacks that index
          I.vector, I.allowed, I.count   for query I, with a bit for each of the shard's rows
reply     I.rows, I.scores               the best rows, counted from the shard's first
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from itertools import count, takewhile
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from embserve import _native
from embserve.errors import ErrorKind, RequestError, first_line
from embserve.model.remote import RowIndex, RowQuery
from embserve.retrieval.indexing import build_index
from embserve.tables.rows import Table

Arrays = dict[str, NDArray[Any]]
_SECONDS_TO_BUILD = 300


class SliceIndex:
    """A shard's index of its rows of one table. Only one thread may use it at a time."""

    def __init__(self, table: Table, rows: int, request: Arrays, threads: int) -> None:
        self.token, self._biases, self._threads = (
            request["token"].tobytes(),
            request["biases"],
            threads,
        )
        self._vectors = _native.TableVectors(table.dim, bool(self._biases.any()))
        self._use(table, rows, every := np.arange(rows, dtype=np.int32))
        cosine = bool(request["cosine"][0])
        self._index, _ = build_index(self._vectors, every, cosine, "exact", np.empty, threads)

    def follow(self, table: Table, rows: int, changed: NDArray[np.int64]) -> None:
        """Call it after the table has grown to `rows` rows, or some of its rows have changed."""
        items = np.union1d(changed, np.arange(self._rows, rows)).astype(np.int32)
        self._use(table, rows, items)
        self._index.put(items, self._threads)

    def answer(self, request: Arrays) -> bytes:
        numbers = list(takewhile(lambda i: f"{i}.vector" in request, count()))
        searches = [
            _native.Search(
                request[f"{i}.vector"], request[f"{i}.allowed"], int(request[f"{i}.count"][0])
            )
            for i in numbers
        ]
        self._index.search(searches, self._threads)
        reply: Arrays = {}
        for i, search in enumerate(searches):
            reply[f"{i}.rows"], reply[f"{i}.scores"] = search.found()
        return safetensors.numpy.save(reply)

    def _use(self, table: Table, rows: int, items: NDArray[np.int32]) -> None:
        self._table, self._rows = table, rows
        self._vectors.use(
            _native.TableRows(table.data.data_ptr(), rows, table.dim, table.dtype), self._biases
        )
        self._vectors.assign(items, items.astype(np.int64))


def request_for(
    table: str, rows: range, index: RowIndex, queries: Sequence[RowQuery]
) -> tuple[Arrays, Arrays]:
    """Returns a request for the shard with these rows, and what it needs to build the index."""
    request: Arrays = {"table": _text(table), "token": _text(index.token)}
    for i, query in enumerate(queries):
        first, skipped = divmod(rows.start, 64)
        words = query.allowed[first : rows.stop // 64 + 1]
        bits = np.unpackbits(words.view(np.uint8), bitorder="little")[skipped:][: len(rows)]
        packed = np.packbits(np.pad(bits, (0, -len(bits) % 64)), bitorder="little")
        request[f"{i}.vector"], request[f"{i}.allowed"] = query.vector, packed.view(np.uint64)
        request[f"{i}.count"] = np.array([query.count])
    return request, {
        "cosine": np.array([index.cosine]),
        "biases": index.biases[rows.start : rows.stop],
    }


def ask(
    address: tuple[str, int],
    path: str,
    headers: Mapping[str, str],
    request: tuple[Arrays, Arrays],
    seconds: float,
) -> Arrays:
    """Asks one replica. Raises RequestError if it doesn't answer."""
    search, to_build = request
    try:
        for arrays, patience in (search, seconds), (search | to_build, _SECONDS_TO_BUILD):
            with closing(HTTPConnection(*address, timeout=patience)) as connection:
                connection.request("POST", path, safetensors.numpy.save(arrays), dict(headers))
                reply = connection.getresponse()
                content = reply.read()
            if reply.status == 200:
                return safetensors.numpy.load(content)
            if reply.status != 409:
                break
        problem = content[:200].decode(errors="replace")
    except (OSError, HTTPException) as error:
        problem = first_line(error)
    raise RequestError(problem, ErrorKind.SHARD_UNAVAILABLE)


def _text(text: str) -> NDArray[np.uint8]:
    return np.frombuffer(text.encode(), np.uint8)
