"""Sends Python's `logging`, uvicorn's records included, through the native lock-free log."""

import atexit
import logging
import os
import sys
import traceback
from collections.abc import Callable
from typing import Literal

from embserve import _native

_EXIT_PATIENCE_SECONDS = 2.0
# Every other attribute of a record came from its `extra`, and is logged as a field.
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message"}
_STANDARD |= {"time", "level", "logger"}  # The native log writes these fields itself.


# A level, a logger's name, a message and its fields.
Record = tuple[int, bytes, bytes, dict[str, bytes | int | float]]


def write(record: Record) -> None:
    _native.write_log(*record)


class _RingHandler(logging.Handler):
    def __init__(self, write: Callable[[Record], object] = write) -> None:
        super().__init__()
        self._write = write

    def handle(self, record: logging.LogRecord) -> bool:
        """Skips the base class's lock, because each thread writes to its own ring buffer."""
        try:
            message = record.getMessage()
        except (TypeError, ValueError):
            message = f"{record.msg} {record.args}"
        fields = {key: _field(value) for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info and record.exc_info[1]:
            fields["exception"] = _utf8("".join(traceback.format_exception(record.exc_info[1])))
        self._write((min(record.levelno, 255), _utf8(record.name), _utf8(message.rstrip()), fields))
        return True


def forward(least: int, send: Callable[[Record], object]) -> None:
    """Passes this process's records to `send`, so that the engine's log is the only one."""
    logging.basicConfig(level=least, handlers=[_RingHandler(send)], force=True)
    logging.captureWarnings(True)


def start(level: str, style: Literal["auto", "json", "text"]) -> None:
    stream = sys.stderr.fileno()
    least = logging.getLevelNamesMapping()[level.upper()]
    _native.start_log(stream, style == "json" or (style == "auto" and not os.isatty(stream)), least)
    logging.basicConfig(level=least, handlers=[_RingHandler()], force=True)
    logging.captureWarnings(True)
    # Replaces libraries' own handlers, which write to stderr directly and stall if it blocks.
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger) and not logger.propagate:
            logger.handlers = [_RingHandler()] if logger.handlers else []
    atexit.register(flush)


def flush() -> None:
    _native.flush_log(_EXIT_PATIENCE_SECONDS)


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _field(value: object) -> bytes | int | float:
    if type(value) is float or (type(value) is int and abs(value) < 2**63):
        return value
    return _utf8(str(value))
