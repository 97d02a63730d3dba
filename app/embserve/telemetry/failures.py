"""Logs failures at a bounded rate, so that a flood of one kind hides no other kind."""

import logging
import threading

from embserve.errors import ErrorKind, RequestError
from embserve.synchronized import Synchronized

_WINDOW_SECONDS = 5.0
_RECORDS_IN_A_WINDOW = 5

# The log's message, the status, the error's kind and the model. No caller can add values to these.
_Kind = tuple[str, int, ErrorKind, str]
# The other failures of the server, such as overload, are logged as warnings.
_SEVERE = (ErrorKind.INTERNAL, ErrorKind.STORAGE, ErrorKind.OUT_OF_MEMORY)


class FailureLog:
    """Writes the first few failures of each kind in a window, and then a count of the rest.

    Any thread may call it. Only the counting takes a lock; writing a record takes none.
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
        """`refusal` is what the caller was told, and `error` the exception behind it, if any."""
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
