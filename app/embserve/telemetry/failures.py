"""Rate-limits the logging of failures, so that a flood of one kind doesn't hide other kinds."""

import logging
import threading

from embserve.errors import ErrorKind, RequestError
from embserve.synchronized import Synchronized

_WINDOW_SECONDS = 5.0
_RECORDS_IN_A_WINDOW = 5

# The log message, status, error kind and model. Clients can't create new values, so keys are few.
_Kind = tuple[str, int, ErrorKind, str]
# These kinds are logged as errors. Other kinds, such as overload, are logged as warnings.
_SEVERE = (ErrorKind.INTERNAL, ErrorKind.STORAGE, ErrorKind.OUT_OF_MEMORY)


class FailureLog:
    """Logs the first few failures of each kind in a time window, and then a count of the rest.

    Any thread may call `write`. The lock covers only the counting, and not the logging.
    """

    def __init__(self, logger: str) -> None:
        self._log = logging.getLogger(logger)
        self._counts = Synchronized[dict[_Kind, int]]({})

    def write(
        self,
        message: str,
        refusal: RequestError,
        error: BaseException | None = None,
        model: str = "",
        **fields: object,
    ) -> None:
        """Logs `refusal`, which the client received, and the exception that caused it, if any."""
        kind = message, refusal.status, refusal.kind, model
        count = self._counts.with_lock(_count, kind)
        if count <= _RECORDS_IN_A_WINDOW:
            self._write(kind, error, reason=str(refusal), **fields)
        if count == 1:
            self._close_later(kind)

    def _close_later(self, kind: _Kind) -> None:
        timer = threading.Timer(_WINDOW_SECONDS, self._close, [kind])
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # There is no memory for a thread.
            self._close(kind)

    def _close(self, kind: _Kind) -> None:
        count = self._counts.with_lock(lambda counts: counts.pop(kind))
        if count > _RECORDS_IN_A_WINDOW:
            self._write(kind, None, not_logged=count - _RECORDS_IN_A_WINDOW)

    def _write(self, kind: _Kind, error: BaseException | None, **fields: object) -> None:
        message, status, cause, model = kind
        level = logging.ERROR if cause in _SEVERE else logging.WARNING
        about = {"status": status, "cause": cause} | ({"model": model} if model else {})
        self._log.log(level, message, exc_info=error, extra=about | fields)


def _count(counts: dict[_Kind, int], kind: _Kind) -> int:
    counts[kind] = counts.get(kind, 0) + 1
    return counts[kind]
