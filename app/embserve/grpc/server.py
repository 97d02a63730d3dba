"""Runs grpcio's server on the event loop that also serves HTTP."""

import math
import os
from functools import partial

# gRPC's core would write lines of its own to stderr, among the log's. It reads this when imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from starlette.types import ASGIApp

from embserve.errors import EmbserveError
from embserve.grpc.handlers import Handlers
from embserve.grpc.messages import HEALTH, INFERENCE, Method
from embserve.grpc.routes import ANSWERS, check_health
from embserve.http.access import Access
from embserve.http.transport.listening import Tls
from embserve.http.transport.server import ConnectionLimits
from embserve.serving.link import Link

_UNLIMITED = 2**31 - 1


class GrpcServer:
    """Make it and use it on one event loop."""

    def __init__(
        self,
        address: str,
        link: Link,
        api: ASGIApp,
        access: Access,
        limits: ConnectionLimits,
        tls: Tls | None,
    ) -> None:
        """`address` must have been reserved, as `listening.reserve` does."""
        self._handlers = Handlers(link, api, access, limits)
        self._server = grpc.aio.server(handlers=_services(self._handlers), options=_options(limits))
        try:
            if tls:
                credentials = grpc.ssl_server_credentials([(tls.key, tls.certificate)])
                self._server.add_secure_port(address, credentials)
            else:
                self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise EmbserveError(f"gRPC can't listen on {address}: change --grpc-port") from error

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, patience_seconds: float) -> None:
        self._handlers.stopping.set()
        await self._server.stop(patience_seconds)


def _services(handlers: Handlers) -> list[grpc.GenericRpcHandler]:
    handler_of = grpc.stream_unary_rpc_method_handler
    inference = {
        name: handler_of(partial(handlers.call, Method(INFERENCE, name), *answer))
        for name, answer in ANSWERS.items()
    }
    inference["ModelInfer"] = handler_of(handlers.infer)
    check, watch = Method(HEALTH, "Check"), Method(HEALTH, "Watch")
    health = {
        "Check": handler_of(partial(handlers.call, check, "ready", check_health)),
        "Watch": grpc.unary_stream_rpc_method_handler(partial(handlers.watch_health, watch)),
    }
    return [
        grpc.method_handlers_generic_handler(INFERENCE, inference),
        grpc.method_handlers_generic_handler(HEALTH, health),
    ]


def _options(limits: ConnectionLimits) -> list[tuple[str, int]]:
    def milliseconds(seconds: float) -> int:
        return math.ceil(min(1000 * seconds, _UNLIMITED))

    return [
        ("grpc.so_reuseport", 1),
        ("grpc.max_receive_message_length", min(limits.largest_body, _UNLIMITED)),
        ("grpc.max_connection_age_ms", milliseconds(limits.most_seconds)),
        ("grpc.max_connection_idle_ms", milliseconds(limits.idle_seconds)),
        ("grpc.server_handshake_timeout_ms", milliseconds(limits.transfer_seconds)),
        # grpcio can't give up on a reply that isn't read, so pings find the callers that froze.
        *(
            (f"grpc.{name}_ms", milliseconds(limits.transfer_seconds / 2))
            for name in ("keepalive_time", "keepalive_timeout", "http2.ping_timeout")
        ),
        ("grpc.http2.max_pings_without_data", 0),
        # By default, the core cancels calls once 1,000 of them wait for the event loop.
        ("grpc.server.max_pending_requests", _UNLIMITED),
        ("grpc.server.max_pending_requests_hard_limit", _UNLIMITED),
    ]
