"""Reads and inflates request bodies, within the server's limits."""

import zlib

from starlette.types import Receive

from embserve.errors import RequestError
from embserve.serving.batcher import caller_left


def too_large(limit: int) -> RequestError:
    message = f"the body is larger than the limit of {limit} bytes: split the request"
    return RequestError(message, 413, "too_large")


class Bodies:
    """Counts the bytes that open requests hold. For the event loop only."""

    def __init__(self, largest: int, most_in_flight: int) -> None:
        self.largest = largest
        self._most_in_flight = max(most_in_flight, largest)
        self._in_flight = 0

    async def read(self, receive: Receive, declared: int, limit: int) -> bytes:
        """The caller must `release` the body's length when done. A failure holds nothing."""
        if declared > limit:
            raise too_large(limit)
        chunks, size = [], 0
        try:
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise caller_left()
                chunk: bytes = message["body"]
                if size + len(chunk) > limit:
                    raise too_large(limit)
                self.hold(len(chunk))
                size += len(chunk)
                chunks.append(chunk)
                if not message["more_body"]:
                    return b"".join(chunks)
        except BaseException:
            self.release(size)
            raise

    def hold(self, size: int) -> None:
        if self._in_flight + size > self._most_in_flight:
            message = "the server holds too many requests' bodies: try again shortly"
            raise RequestError(message, 503, "overloaded")
        self._in_flight += size

    def release(self, size: int) -> None:
        self._in_flight -= size


def inflate(body: bytes, encoding: bytes, limit: int) -> bytes:
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        message = "Content-Encoding must be gzip or deflate, or left out"
        raise RequestError(message, 415, "malformed")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Takes either header.
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        message = f"the body is not valid {encoding.decode()}: {error}"
        raise RequestError(message, 400, "malformed") from error
    if len(plain) > limit:
        raise too_large(limit)
    if not inflater.eof or inflater.unused_data:
        message = f"the body's {encoding.decode()} stream is cut off, or has bytes after its end"
        raise RequestError(message, 400, "malformed")
    return plain
