"""Reads and decompresses request bodies, within the server's limits."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from starlette.types import Receive

from embserve.errors import ErrorKind, RequestError
from embserve.http.transport.refusals import HttpError
from embserve.serving.caller import caller_left

JSON_LENGTH = b"inference-header-content-length"
ENCODING = b"content-encoding"
_PLAIN = (b"", b"identity")
_INFLATED_CHUNK_BYTES = 256 << 10

# Some bytes of a body, and whether they are its last.
Chunks = AsyncIterator[tuple[bytes, bool]]

# The loop's own executor also stores updates, which must not hold up a request.
_inflaters = ThreadPoolExecutor(2, thread_name_prefix="embserve-inflate")


def stated_size(headers: Mapping[bytes, bytes], limit: int) -> int:
    """Returns the Content-Length, or 0 if there is none. Raises if it is over the limit."""
    if (size := int(headers.get(b"content-length", 0))) > limit:
        raise _too_large(limit)
    return size


def chunks_of(headers: Mapping[bytes, bytes], receive: Receive, limit: int) -> Chunks:
    """Returns the decompressed body's chunks as they arrive. Reading them raises past the limit."""
    chunks = _limited(_received(receive), limit)
    if (encoding := headers.get(ENCODING, b"").lower()) in _PLAIN:
        return chunks
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        raise HttpError("Content-Encoding must be gzip or deflate, or left out", 415)
    return _limited(_inflated(chunks, encoding.decode()), limit)


async def read_body(
    headers: Mapping[bytes, bytes],
    receive: Receive,
    limit: int,
    reserve: Callable[[int], None] = lambda _: None,
) -> bytes:
    """Returns a whole body. `reserve` gets each chunk's size, and may raise."""
    stated_size(headers, limit)
    parts = []
    async for chunk, _ in chunks_of(headers, receive, limit):
        reserve(len(chunk))
        parts.append(chunk)
    return b"".join(parts)


def json_length(header: bytes) -> int:
    if not header.isdigit() or len(header) > 18 or int(header) == 0:
        message = "Inference-Header-Content-Length must be the length of the body's leading JSON"
        raise RequestError(message, ErrorKind.MALFORMED)
    return int(header)


async def _received(receive: Receive) -> Chunks:
    is_last = False
    while not is_last:
        message = await receive()
        if message["type"] != "http.request":
            raise caller_left()
        is_last = not message.get("more_body")
        yield message["body"], is_last


async def _limited(chunks: Chunks, limit: int) -> Chunks:
    size = 0
    async for chunk, is_last in chunks:
        if (size := size + len(chunk)) > limit:
            raise _too_large(limit)
        yield chunk, is_last


async def _inflated(chunks: Chunks, encoding: str) -> Chunks:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It accepts a gzip or a zlib header.
    run_in = asyncio.get_running_loop().run_in_executor
    async for packed, is_last in chunks:
        is_spent = False
        while not is_spent:
            try:
                plain = await run_in(_inflaters, inflater.decompress, packed, _INFLATED_CHUNK_BYTES)
            except zlib.error as error:
                message = f"the body is not valid {encoding}: {error}"
                raise RequestError(message, ErrorKind.MALFORMED) from error
            packed = inflater.unconsumed_tail
            is_spent = inflater.eof or len(plain) < _INFLATED_CHUNK_BYTES
            if inflater.unused_data or (is_last and is_spent and not inflater.eof):
                message = f"the body's {encoding} stream is cut off, or has bytes after its end"
                raise RequestError(message, ErrorKind.MALFORMED)
            yield plain, is_last and is_spent


def _too_large(limit: int) -> RequestError:
    message = f"the body is larger than the limit of {limit} bytes: split the request"
    return RequestError(message, ErrorKind.TOO_LARGE)
