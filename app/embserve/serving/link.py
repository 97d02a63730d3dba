"""A transport's end of its link to the engine. It needs no torch, and only one event loop uses it.

    exchange = link.ask(operation, model, version, ...)
    await exchange.heard  # The engine has replied, or else wants more of the body.

`csrc/link/frame.h` describes what the two ends say to each other.
"""

import asyncio
from enum import IntEnum
from itertools import count
from typing import Protocol

from embserve import _native
from embserve.errors import ErrorKind, RequestError, failure_of
from embserve.serving.pacing import Pacer

# Each reply lets its caller send another request. So this also bounds the requests that the loop
# reads in one turn, and with them how long a health check or a new connection waits for its own.
_MOST_REPLIES_IN_A_TURN = 32
_KINDS = {kind.value: kind for kind in ErrorKind}


class Operation(IntEnum):
    INFER = 0
    PREDICT = 1
    RECOMMEND = 2
    GRPC = 3


class Exchange:
    """One request. The attributes after `heard` are set once `has_ended` is true."""

    __slots__ = (
        "body",
        "error",
        "has_ended",
        "heard",
        "json_bytes",
        "model",
        "request_id",
        "ticket",
        "version",
    )

    heard: asyncio.Future[None]
    request_id: bytes
    model: str  # Empty if the request has reached none, and then so is `version`.
    version: bytes
    body: bytes
    json_bytes: int  # The length of the reply's JSON if binary tensors follow it, or else 0.

    def __init__(self, ticket: int) -> None:
        self.ticket = ticket
        self.has_ended = False
        self.error: Exception | None = None


class DirectRequest(Protocol):
    """An HTTP request that nothing awaits. Native code writes its reply, with no Python.

    If the reply is an error or is large, or if one of the first three attributes has changed,
    `finish` gets the reply instead.
    """

    keep_alive: bool
    disconnected: bool
    has_follower: bool  # Whether a pipelined request waits for this one to end.
    default_headers: list[tuple[bytes, bytes]]
    transport: asyncio.Transport
    response_complete: bool  # Native code sets this once it has written the reply.

    def finish(self, exchange: Exchange) -> None:
        """It must not raise, because other requests' replies follow."""

    def fail(self, error: BaseException) -> None:
        """Called if the native write raises."""


class Link:
    def __init__(self, files: _native.LinkFiles) -> None:
        self.pacer = Pacer(lambda: self._turn_is_due)
        self._end = _native.TransportEnd(files)
        self._open: dict[int, Exchange] = {}
        self._direct: dict[int, DirectRequest] = {}
        self._tickets = count(1)
        self._turn_is_due = False
        self._port: _native.Port | None = None

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._end.bell, self._hear_bell)

    def drive(self, port: _native.Port) -> None:
        """Makes this loop run the engine's end too, which saves two thread switches a request."""
        self._port = port
        self._loop.add_reader(port.bell, self._hear_bell)
        self._plan_turn()

    def close(self) -> None:
        self._loop.remove_reader(self._end.bell)
        if self._port:
            self._loop.remove_reader(self._port.bell)
        self._port = None

    def ask(
        self,
        operation: Operation,
        model: bytes,
        version: bytes,
        traceparent: bytes,
        size: int,
        json_bytes: int,
        body: bytes | None,
    ) -> Exchange:
        """Begins a request. Without a `body`, send one by `more` once the engine wants it.

        `size` is the body's length, and `json_bytes` that of the JSON before its binary tensors.
        Either is 0 if it is unknown.
        """
        ticket = next(self._tickets)
        self._end.ask(ticket, operation, model, version, traceparent, size, json_bytes, body)
        return self._await_answer(ticket)

    def ask_directly(
        self,
        request: DirectRequest,
        operation: Operation,
        model: bytes,
        version: bytes,
        traceparent: bytes,
        json_bytes: int,
        body: bytes,
    ) -> int:
        """Like `ask`, for a whole body. Returns the request's ticket."""
        ticket = next(self._tickets)
        self._end.ask(ticket, operation, model, version, traceparent, len(body), json_bytes, body)
        self._direct[ticket] = request
        self._plan_turn()
        return ticket

    def abandon(self, ticket: int, error: RequestError) -> None:
        """Ends a direct request whose caller has left, unless it has ended already."""
        if ticket in self._direct:
            self._end.abort(ticket, error.status, error.kind)
            self._plan_turn()

    def more(self, exchange: Exchange, chunk: bytes, ends_body: bool) -> None:
        if not exchange.has_ended:
            self._end.more(exchange.ticket, chunk, ends_body)
            exchange.heard = self._loop.create_future()
            self._plan_turn()

    def refuse(self, error: RequestError, traceparent: bytes) -> Exchange:
        """Has the engine count and trace a request that the transport refuses by itself."""
        ticket = next(self._tickets)
        self._end.refuse(ticket, error.status, error.kind, traceparent)
        exchange = self._await_answer(ticket)
        exchange.error = error
        return exchange

    def abort(self, exchange: Exchange, error: Exception) -> None:
        """Ends a request with the transport's own error. `heard` then waits for its end."""
        if not exchange.has_ended:
            known = error if isinstance(error, RequestError) else failure_of(error)
            self._end.abort(exchange.ticket, known.status, known.kind)
            exchange.error, exchange.heard = error, self._loop.create_future()
            self._plan_turn()

    def hold(self, model: str, size: int) -> None:
        """Counts bytes of unsent replies against the budget. A negative size frees them."""
        if size:
            self._end.hold(model, size)
            self._plan_turn()

    def _await_answer(self, ticket: int) -> Exchange:
        self._open[ticket] = exchange = Exchange(ticket)
        exchange.heard = self._loop.create_future()
        self._plan_turn()
        return exchange

    def _plan_turn(self) -> None:
        """The engine hears of requests after this turn of the loop, so they can share a batch."""
        if not self._turn_is_due:
            self._turn_is_due = True
            self._loop.call_soon(self._turn)

    def _hear_bell(self) -> None:
        self._end.silence_bell()
        if self._port:
            self._port.silence_bell()
        if not self._turn_is_due:
            self._turn()

    def _turn(self) -> None:
        self._turn_is_due = False
        end = self._end
        end.stop_awaiting()
        end.flush()
        if self._port:
            self._port.pump()
        replies, frames = end.receive(_MOST_REPLIES_IN_A_TURN, self._direct)
        refusals = 0
        for ticket, reply in frames:
            direct = self._direct.pop(ticket, None)
            if reply:
                exchange = Exchange(ticket) if direct else self._open.pop(ticket)
                cause, exchange.request_id, exchange.model, exchange.version = reply[:4]
                body, exchange.json_bytes, held = reply[4:]
                exchange.has_ended, exchange.body = True, body or b""
                replies += 1
                if cause or body is None:
                    exchange.error = exchange.error or _error_of(cause, body)
                    refusals += cause == ErrorKind.OVERLOADED
            elif (exchange := self._open[ticket]).error:
                continue  # It has been aborted since the engine said to go on.
            if direct:
                direct.finish(exchange)
            elif not exchange.heard.done():
                exchange.heard.set_result(None)
            if reply and held:  # By then the transport has sent the reply, or holds it itself.
                self._loop.call_soon(self.hold, exchange.model, -held)
        if refusals or self.pacer.share:
            self.pacer.count(replies, refusals)
        if not end.await_frames():
            self._plan_turn()


def _error_of(cause: str, message: bytes | None) -> Exception:
    if message is None:
        return MemoryError()
    # The message may quote strings from a binary request, which may not be valid UTF-8.
    return RequestError(message.decode(errors="backslashreplace"), _KINDS[cause])
