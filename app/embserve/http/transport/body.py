"""Reads and inflates request bodies, within the server's limits."""

import asyncio
import zlib
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor

from starlette.types import Receive

from embserve.errors import RequestError
from embserve.serving.batcher import caller_left, overloaded

JSON_LENGTH = b"inference-header-content-length"
_PLAIN = (b"", b"identity")


def too_large(limit: int) -> RequestError:
    message = f"the body is larger than the limit of {limit} bytes: split the request"
    return RequestError(message, 413, "too_large")


class Bodies:
    """Counts the bytes of bodies, outputs and unsent replies. For the event loop only.

    Each owner, which is a model's name or "", may hold half, so that none shuts out the others.
    A request that is larger than that by itself is let in only while the server holds little else.
    """

    def __init__(self, largest: int, most_in_flight: int) -> None:
        self.largest = largest
        self._most_in_flight, self._share = most_in_flight, most_in_flight // 2
        self._in_flight = 0
        self._held: dict[str, int] = defaultdict(int)

    async def read(
        self,
        owner: str,
        headers: Mapping[bytes, bytes],
        receive: Receive,
        limit: int,
        codec: Executor | None = None,
    ) -> bytes:
        """Inflated. The caller must `release` its length when done. A failure holds nothing."""
        if int(headers.get(b"content-length", 0)) > limit:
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
                self.hold(owner, len(chunk), size)
                size += len(chunk)
                chunks.append(chunk)
                if not message.get("more_body"):
                    break
            body = b"".join(chunks)
            if (encoding := headers.get(b"content-encoding", b"").lower()) not in _PLAIN:
                chunks.clear()
                run_in = asyncio.get_running_loop().run_in_executor
                body = await run_in(codec, inflate, body, encoding, limit)
                self.hold(owner, len(body) - size, size)
            return body
        except BaseException:
            self.release(owner, size)
            raise

    def charge(self, owner: str, size: int) -> None:
        """For what is in memory already, and can't be refused."""
        self._in_flight += size
        self._held[owner] += size

    def release(self, owner: str, size: int) -> None:
        self._in_flight -= size
        self._held[owner] -= size

    def hold(self, owner: str, size: int, already: int) -> None:
        """Adds `size` bytes to a request that holds `already`, or raises a 503."""
        in_flight, held = self._in_flight + size, self._held[owner] + size
        if (held > self._share or in_flight > self._most_in_flight) and size > 0:
            # One owner's oversized request doesn't count against the other owners.
            within_shares = sum(min(each, self._share) for each in self._held.values())
            fits = held <= self._share and within_shares + size <= self._most_in_flight
            if not fits and self._in_flight - already > self._most_in_flight // 8:
                raise overloaded("the server holds too many bytes of requests and replies")
        self._in_flight, self._held[owner] = in_flight, held


def json_length(header: bytes) -> int:
    if not header.isdigit() or len(header) > 18 or int(header) == 0:
        message = "Inference-Header-Content-Length must be the length of the body's leading JSON"
        raise RequestError(message, 400, "malformed")
    return int(header)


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
