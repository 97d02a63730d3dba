"""Turns an exception into an error reply, and logs it if the fault is the server's."""

from json.encoder import encode_basestring_ascii

from embserve.errors import ErrorKind, RequestError, failure_of
from embserve.telemetry.failures import FailureLog

Headers = list[tuple[bytes, bytes]]

JSON = (b"content-type", b"application/json")

_failures = FailureLog("embserve.http")
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class HttpError(RequestError):
    """An error in the use of HTTP itself, such as a wrong method. It carries its own status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message, ErrorKind.MALFORMED)
        self._status = status

    @property
    def status(self) -> int:
        return self._status


def refusal_for(error: Exception, request_id: bytes, model: str = "") -> RequestError:
    """Returns the error to send, and logs it if it is a 5xx. Every 5xx reply must call this."""
    if isinstance(error, RequestError):
        refusal, unexpected = error, None
    else:
        refusal, unexpected = failure_of(error), error
    if refusal.is_servers_fault:
        _failures.write(
            "a request failed", refusal, unexpected, model, request_id=request_id.decode()
        )
    return refusal


def error_reply(error: RequestError) -> tuple[bytes, Headers]:
    body = b'{"error": %b}' % encode_basestring_ascii(str(error)).encode()
    return body, [JSON, *_HEADERS_BY_STATUS.get(error.status, ())]
