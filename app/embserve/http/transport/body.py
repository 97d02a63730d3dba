"""Reads and decompresses request bodies, within the server's limits."""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from starlette.types import Receive

from embserve.errors import ErrorKind, RequestError
from embserve.http.transport.refusals import HttpError
from embserve.serving.caller import caller_left

JSON_LENGTH = b"inference-header-content-length"
ENCODING = b"content-encoding"
_PLAIN = ("", "identity")
_INFLATED_CHUNK_BYTES = 256 << 10

# The loop's own executor also stores updates, which must not hold up a request.
_inflaters = ThreadPoolExecutor(2, thread_name_prefix="embserve-inflate")


def content_length(headers: Mapping[bytes, bytes]) -> int:
    """The parser allows any number of leading zeros, and `int` refuses thousands of digits."""
    return int(headers.get(b"content-length", b"").lstrip(b"0").strip() or 0)


def stated_size(headers: Mapping[bytes, bytes], limit: int) -> int:
    """Returns the Content-Length, or 0 if there is none. Raises if it is over the limit."""
    if (size := content_length(headers)) > limit:
        raise _too_large(limit)
    return size


class BodyReader:
    """Reads a body in chunks as it arrives, and decompresses them. It raises past the limit."""

    def __init__(self, headers: Mapping[bytes, bytes], receive: Receive, limit: int) -> None:
        self.has_ended = False
        self._receive, self._limit = receive, limit
        self._received = self._inflated = 0
        self._has_all = False
        self._encoding = headers.get(ENCODING, b"").lower().decode("latin-1")
        if self._encoding not in _PLAIN:
            if self._encoding not in ("gzip", "x-gzip", "deflate"):
                raise HttpError("Content-Encoding must be gzip or deflate, or left out", 415)
            # It accepts a gzip or a zlib header.
            self._inflater, self._is_spent = zlib.decompressobj(zlib.MAX_WBITS | 32), True

    async def read(self) -> bytes:
        if self._encoding not in _PLAIN:
            return await self._inflate()
        chunk = await self._next_chunk()
        self.has_ended = self._has_all
        return chunk

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            raise caller_left()
        chunk: bytes = message["body"]
        self._received += len(chunk)
        if self._received > self._limit:
            raise _too_large(self._limit)
        self._has_all = not message.get("more_body")
        return chunk

    async def _inflate(self) -> bytes:
        inflater, run_in = self._inflater, asyncio.get_running_loop().run_in_executor
        packed = await self._next_chunk() if self._is_spent else inflater.unconsumed_tail
        try:
            plain = await run_in(_inflaters, inflater.decompress, packed, _INFLATED_CHUNK_BYTES)
        except zlib.error as error:
            message = f"the body is not valid {self._encoding}: {error}"
            raise RequestError(message, ErrorKind.MALFORMED) from error
        self._inflated += len(plain)
        if self._inflated > self._limit:
            raise _too_large(self._limit)
        self._is_spent = inflater.eof or len(plain) < _INFLATED_CHUNK_BYTES
        self.has_ended = self._has_all and self._is_spent
        if inflater.unused_data or (self.has_ended and not inflater.eof):
            message = f"the body's {self._encoding} stream is cut off, or has bytes after its end"
            raise RequestError(message, ErrorKind.MALFORMED)
        return plain


async def read_body(
    headers: Mapping[bytes, bytes],
    receive: Receive,
    limit: int,
    reserve: Callable[[int], None] = lambda _: None,
) -> bytes:
    """Returns a whole body. `reserve` gets each chunk's size, and may raise."""
    stated_size(headers, limit)
    reader, chunks = BodyReader(headers, receive, limit), []
    while not reader.has_ended:
        chunks.append(await reader.read())
        reserve(len(chunks[-1]))
    return b"".join(chunks)


def json_length(header: bytes) -> int:
    if not header.isdigit() or len(header) > 18 or int(header) == 0:
        message = "Inference-Header-Content-Length must be the length of the body's leading JSON"
        raise RequestError(message, ErrorKind.MALFORMED)
    return int(header)


def _too_large(limit: int) -> RequestError:
    message = f"the body is larger than the limit of {limit} bytes: split the request"
    return RequestError(message, ErrorKind.TOO_LARGE)
