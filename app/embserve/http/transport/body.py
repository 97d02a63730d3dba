"""Reads and decompresses request bodies, within the server's limits."""

import asyncio
import zlib
from collections.abc import Mapping
from concurrent.futures import Executor

from starlette.types import Receive

from embserve.errors import ErrorKind, RequestError
from embserve.http.transport.refusals import HttpError
from embserve.serving.budget import Reservation
from embserve.serving.caller import caller_left

JSON_LENGTH = b"inference-header-content-length"
_PLAIN = (b"", b"identity")


async def read_body(
    headers: Mapping[bytes, bytes],
    receive: Receive,
    limit: int,
    reservation: Reservation,
    codec: Executor | None = None,
) -> bytes:
    """Reads a body, decompresses it on `codec`, and counts its bytes in `reservation`."""
    if int(headers.get(b"content-length", 0)) > limit:
        raise _too_large(limit)
    chunks, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise caller_left()
        chunk: bytes = message["body"]
        if (size := size + len(chunk)) > limit:
            raise _too_large(limit)
        reservation.grow(len(chunk))
        chunks.append(chunk)
        if not message.get("more_body"):
            break
    body = b"".join(chunks)
    if (encoding := headers.get(b"content-encoding", b"").lower()) not in _PLAIN:
        chunks.clear()
        run_in = asyncio.get_running_loop().run_in_executor
        body = await run_in(codec, _inflate, body, encoding, limit)
        reservation.grow(len(body) - size)
    return body


def json_length(header: bytes) -> int:
    if not header.isdigit() or len(header) > 18 or int(header) == 0:
        message = "Inference-Header-Content-Length must be the length of the body's leading JSON"
        raise RequestError(message, ErrorKind.MALFORMED)
    return int(header)


def _inflate(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        raise HttpError("Content-Encoding must be gzip or deflate, or left out", 415)
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # It accepts a gzip or a zlib header.
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        message = f"the body is not valid {encoding.decode()}: {error}"
        raise RequestError(message, ErrorKind.MALFORMED) from error
    if len(plain) > limit:
        raise _too_large(limit)
    if not inflater.eof or inflater.unused_data:
        message = f"the body's {encoding.decode()} stream is cut off, or has bytes after its end"
        raise RequestError(message, ErrorKind.MALFORMED)
    return plain


def _too_large(limit: int) -> RequestError:
    message = f"the body is larger than the limit of {limit} bytes: split the request"
    return RequestError(message, ErrorKind.TOO_LARGE)
