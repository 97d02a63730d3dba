"""Extends uvicorn's HTTP protocol with timeouts, memory limits and a fast path for inference."""

import asyncio
import math
import random
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import httptools
from uvicorn import Config
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from embserve import _native
from embserve.errors import is_out_of_memory
from embserve.http.transport.body import content_length
from embserve.http.transport.infer_paths import plain_inference
from embserve.http.transport.outlet import Outlet, TlsOutlet
from embserve.http.transport.quick_request import CLOSE, QuickRequest, Shortcut, head
from embserve.http.transport.refusals import HttpError, error_reply, refusal_for
from embserve.serving.caller import Caller

_LARGEST_HEAD = _LARGEST_BODY_AWAITED = 64 << 10


class _Phase(Enum):
    IDLE = auto()
    RECEIVING = auto()
    WORKING = auto()
    SENDING = auto()
    DISCARDING = auto()


class _Flow(FlowControl):
    """Stops reading while pipelined requests wait, since one read may bring thousands more."""

    def __init__(self, transport: asyncio.Transport, pipeline: object) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


class Connection(HttpToolsProtocol):
    """One connection. It has no timer, because the server calls `sweep` on all connections."""

    def __init__(
        self,
        config: Config,
        state: ServerState,
        shortcut: Shortcut | None,
        largest_body: int,
        most_seconds: float,
        hold: Callable[[str, int], None],
        on_lost: Callable[[], None],
    ) -> None:
        super().__init__(config, state, {})
        # Tells a waiting request of a disconnect. Plain ASGI would need a task for each request.
        self._caller = Caller()
        self.app_state = {"caller": self._caller}
        self._shortcut = shortcut
        self._largest_body, self._hold, self._on_lost = largest_body, hold, on_lost
        # The spread keeps connections that opened together from all reconnecting together.
        self._too_old_at = self.loop.time() + most_seconds * random.uniform(1, 1.1)
        self._unsent = "", 0
        self._head_bytes = 0
        self._answered = 0
        self._is_unstarted = False
        self._quick: QuickRequest | None = None  # Set while such a request's body arrives.
        self._discarding = False
        self._left_to_discard = math.inf
        self._seen: _Phase | None = None
        self._seen_answered, self._seen_since = 0, 0.0

    def sweep(self, now: float, idle_seconds: float, transfer_seconds: float) -> None:
        """Times out the connection if it has been in one phase of one request for too long."""
        if self._quick:
            self._wake(self._quick)
        if self._answered != self._seen_answered:  # A busy connection needs no closer look.
            self._seen, self._seen_answered = None, self._answered
            return
        if (phase := self._phase()) is not self._seen:
            self._seen, self._seen_since = phase, now
        patience = idle_seconds if phase is _Phase.IDLE else transfer_seconds
        if phase is _Phase.DISCARDING:
            patience = min(idle_seconds, transfer_seconds)
        if phase is _Phase.WORKING or now - self._seen_since < patience:
            return
        if phase is _Phase.SENDING or self.transport.is_closing():
            self.transport.abort()
        elif phase is _Phase.RECEIVING:
            self._refuse(HttpError(f"the request took over {patience:g} seconds to arrive", 408))
        else:
            self.transport.close()

    def close_after_reply(self) -> None:
        if self.cycle and not self.cycle.response_started:
            self.cycle.keep_alive = False

    def shutdown(self) -> None:
        """Closes an idle connection. One that awaits its first request is left to `sweep`."""
        if self._answered and self._phase() is _Phase.IDLE:
            self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        flow = self.flow = _Flow(transport, self.pipeline)
        self._outlet: Any = (
            TlsOutlet(transport, self._close_after_cycle, lambda: flow.write_paused)
            if self.scheme == "https"
            else Outlet(transport, self._close_after_cycle)
        )

    def connection_lost(self, exc: Exception | None) -> None:
        if self._quick:
            self._wake(self._quick)  # A request must have started to be counted as abandoned.
        super().connection_lost(exc)
        self._count_unsent(0)
        self._caller.leave()
        self._outlet.release()
        self._on_lost()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._count_unsent(max(self.transport.get_write_buffer_size(), self._caller.reply_bytes))

    def resume_writing(self) -> None:
        super().resume_writing()
        self._count_unsent(0)
        self._outlet.resume()

    def data_received(self, data: bytes) -> None:
        if self._discarding:
            self._left_to_discard -= len(data)
            if self._left_to_discard < 0:
                self.transport.close()
            return
        earlier = self.scope
        self._head_bytes += len(data)  # Counts as header bytes until `on_body` resets the count.
        while True:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserError as error:
                # The parser wraps whatever one of this class's callbacks has raised.
                if isinstance(cause := error.__context__, Exception) and is_out_of_memory(cause):
                    self._refuse(cause)
                    return
                self.logger.warning("a request was not valid HTTP")
                self._refuse(HttpError("this is not valid HTTP/1.1", 400))
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    self._refuse(HttpError("the server is not a proxy", 400))
                    return
                # Ignores the upgrade, as HTTP allows. A new parser reads the request without it.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
        # Many clients write the head and the body apart. A head alone waits for the body or for the
        # next sweep, so that such a request can take the shortcut too.
        if self._quick and (not self._is_unstarted or self._quick.has_unread or self._is_large()):
            self._wake(self._quick)
        if self.scope is not earlier:
            self._head_bytes = 0
        elif self._head_bytes > _LARGEST_HEAD:
            self._refuse(
                HttpError(f"the request's headers or trailers are over {_LARGEST_HEAD} bytes", 431)
            )

    def on_headers_complete(self) -> None:
        parser, cycle = self.parser, self.cycle
        if (
            (target := plain_inference(self.url))
            and (cycle is None or cycle.response_complete)
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and not (parser.should_upgrade() or self.flow.write_paused or self.expect_100_continue)
            and CLOSE not in self.server_state.default_headers
            and self.loop.time() < self._too_old_at
        ):
            scope: Any = self.scope
            scope["method"], (scope["path"], self._route) = "POST", target
            headers, done = self.server_state.default_headers, self.on_response_complete
            self._quick = QuickRequest(scope, self._outlet, self.flow, headers, done)
            self.cycle, self._is_unstarted = self._quick, True  # type: ignore[assignment]
        else:
            self._start_cycle()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._quick:
            self._quick.take(body)
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        request, self._quick = self._quick, None
        if not request:
            return super().on_message_complete()
        request.more_body = False
        if self._is_unstarted and self._shortcut and request.offer(self._shortcut, self._route):
            self._is_unstarted = False
            self._answered += 1  # Native code will answer it, without telling this connection.
            return None
        return self._wake(request)

    def on_response_complete(self) -> None:
        self._answered += 1
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused:  # Does what the base class does, but starts no idle timer.
            self._resume_reading()

    def _wake(self, request: QuickRequest) -> None:
        if self._is_unstarted:
            self._is_unstarted = False
            request.start(self.app)
        else:
            request.message_event.set()

    def _is_large(self) -> bool:
        """Returns whether the engine should admit or refuse the request before its body is sent."""
        size = content_length(dict(self.headers))
        return size > min(_LARGEST_BODY_AWAITED, self._largest_body)

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _start_cycle(self) -> None:
        earlier = self.cycle
        super().on_headers_complete()
        if isinstance(earlier, QuickRequest):
            earlier.has_follower = True
        if self.cycle is not earlier:
            self.cycle.transport = self._outlet
            self.cycle.keep_alive &= self.loop.time() < self._too_old_at

    def _close_after_cycle(self) -> None:
        if self.cycle.more_body or self.pipeline:
            self._close_gently()
        else:
            self._outlet.close_when_sent()

    def _close_gently(self) -> None:
        """Stops sending, and discards what arrives until the caller closes or `sweep` does.

        Closing a socket with unread bytes resets it, and the caller would lose the last reply.
        """
        if self._discarding or self.transport.is_closing():
            return
        self._discarding, self._quick = True, None
        self._outlet.shut()
        self.pipeline.clear()
        if self.cycle and not self.cycle.response_complete:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self._caller.leave()
        # The request gets a turn to free its body first, in case memory is what has run out.
        self.flow.pause_reading()
        self.loop.call_soon(self._resume_reading)
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def _should_upgrade(self) -> bool:
        """Keeps the base class from starting a request whose body the parser is about to skip."""
        return True

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        start = b"%b %b HTTP/%b\r\n" % (self.parser.get_method(), self.url, version)
        return head(start, [header for header in self.headers if header[0] != b"upgrade"])

    def _phase(self) -> _Phase:
        cycle = self.cycle
        if self.transport.get_write_buffer_size():
            return _Phase.SENDING
        if self._discarding:
            return _Phase.DISCARDING
        if cycle and not cycle.response_complete:
            return _Phase.RECEIVING if cycle.more_body and not self.pipeline else _Phase.WORKING
        return _Phase.RECEIVING if self._in_head() else _Phase.IDLE

    def _in_head(self) -> bool:
        return self.scope is not (self.cycle.scope if self.cycle else None)

    def _count_unsent(self, size: int) -> None:
        model, held = self._unsent
        self._hold(model, -held)
        self._unsent, self._caller.is_behind = (self._caller.model, size), size > 0
        self._hold(*self._unsent)

    def _refuse(self, error: Exception) -> None:
        """Sends the usual JSON error for a request that fails in the transport, and closes."""
        refusal = refusal_for(error, request_id := _native.new_request_id())
        body, headers = error_reply(refusal)
        headers += [CLOSE, (b"content-length", b"%d" % len(body)), (b"x-request-id", request_id)]
        self._outlet.write(head(STATUS_LINE[refusal.status], headers) + body)
        self._left_to_discard = self._largest_body  # The request's real length is unknown.
        self._close_gently()
