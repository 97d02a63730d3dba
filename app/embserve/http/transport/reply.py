"""Turns the end of an inference request into an HTTP reply.

`csrc/bindings/http_reply.h` writes the same headers for a request that takes the shortcut.
"""

from embserve.http.transport.body import JSON_LENGTH
from embserve.http.transport.refusals import JSON, Headers, error_reply, refusal_for
from embserve.serving.caller import Caller
from embserve.serving.link import Exchange

_BINARY = (b"content-type", b"application/octet-stream")


def reply_to(exchange: Exchange, caller: Caller) -> tuple[int, Headers, bytes]:
    """Returns the status, headers and body, and notes on the caller what it has yet to read."""
    if exchange.error:
        refusal = refusal_for(exchange.error, exchange.request_id, exchange.model)
        # The traceback would keep the body in memory until the next garbage collection.
        exchange.error.__traceback__ = None
        status, (body, headers) = refusal.status, error_reply(refusal)
    elif exchange.json_bytes:
        status, body = 200, exchange.body
        headers = [_BINARY, (JSON_LENGTH, b"%d" % exchange.json_bytes)]
    else:
        status, body, headers = 200, exchange.body, [JSON]
    headers += (b"content-length", b"%d" % len(body)), (b"x-request-id", exchange.request_id)
    if exchange.version:
        headers.append((b"x-model-version", exchange.version))
    caller.model, caller.reply_bytes = exchange.model, len(body)
    return status, headers, body
