"""embserve's exceptions, whose messages are written for the user and say what to change."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from enum import StrEnum, auto
from typing import Any

from embserve.torch_errors import is_failed_allocation

_SEE_THE_LOG = "the server failed; its log tells why, by X-Request-Id"


class EmbserveError(Exception):
    """The base of embserve's own errors."""


class ModelError(EmbserveError):
    """A model can't be imported or loaded."""


class ErrorKind(StrEnum):
    """Why a request failed. Each transport maps a kind to a code of its own.

    Traces and logs record the kind as `cause`, because a message may contain users' data.
    """

    BAD_INPUT = auto()
    MALFORMED = auto()
    UNKNOWN_ID = auto()
    UNAUTHORIZED = auto()
    FORBIDDEN = auto()
    NOT_FOUND = auto()
    CONFLICT = auto()
    TOO_LARGE = auto()
    NON_FINITE_OUTPUT = auto()
    DISCONNECTED = auto()
    INTERNAL = auto()
    STORAGE = auto()
    OVERLOADED = auto()
    OUT_OF_MEMORY = auto()
    UNAVAILABLE = auto()
    NOT_READY = auto()
    SHARD_UNAVAILABLE = auto()
    TIMEOUT = auto()


# This table is here, and not in `http/`, because `RequestError.status` is public.
_HTTP_STATUSES = {
    ErrorKind.BAD_INPUT: 400,
    ErrorKind.MALFORMED: 400,
    ErrorKind.UNKNOWN_ID: 400,
    ErrorKind.UNAUTHORIZED: 401,
    ErrorKind.FORBIDDEN: 403,
    ErrorKind.NOT_FOUND: 404,
    ErrorKind.CONFLICT: 409,
    ErrorKind.TOO_LARGE: 413,
    ErrorKind.NON_FINITE_OUTPUT: 422,
    ErrorKind.DISCONNECTED: 499,
    ErrorKind.INTERNAL: 500,
    ErrorKind.STORAGE: 500,
    ErrorKind.OVERLOADED: 503,
    ErrorKind.OUT_OF_MEMORY: 503,
    ErrorKind.UNAVAILABLE: 503,
    ErrorKind.NOT_READY: 503,
    ErrorKind.SHARD_UNAVAILABLE: 503,
    ErrorKind.TIMEOUT: 504,
}


class RequestError(EmbserveError, ValueError):
    """A request can't be answered."""

    def __init__(self, message: str, kind: ErrorKind = ErrorKind.BAD_INPUT) -> None:
        super().__init__(message)
        self.kind = kind

    @property
    def status(self) -> int:
        """The status that the HTTP server would answer with."""
        return _HTTP_STATUSES[self.kind]

    @property
    def is_servers_fault(self) -> bool:
        return self.status >= 500

    @property
    def may_be_inputs_fault(self) -> bool:
        """A model may also raise for one row's values, as when it divides by zero."""
        return not self.is_servers_fault or self.kind is ErrorKind.INTERNAL


class BadIndexError(IndexError):
    """A node of a model's graph met an index that is out of range."""

    def __init__(self, node: str, problem: str) -> None:
        super().__init__(problem)
        self.node = node


@contextmanager
def as_model_error(about: str = "") -> Iterator[None]:
    """Turns the ValueError with which a manifest or a table rejects a value into a ModelError."""
    try:
        yield
    except ValueError as error:
        raise ModelError(f"{about}{error}") from error


@contextmanager
def only_model_errors(failure: str) -> Iterator[None]:
    """For work that runs the user's code, much of torch and a disk, which may raise anything."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{failure}: {type(error).__name__}: {first_line(error)}") from error


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a hint, such as "did you mean ...?", for a name that isn't in `known`."""
    choices = list(dict.fromkeys(known))
    if nearest := get_close_matches(name, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    listed = ", ".join(choices[:12]) + (", ..." if len(choices) > 12 else "")
    return f"the choices are: {listed}" if choices else "there are none"


def missing_extra(user: str, extra: str) -> str:
    return f"{user} needs the extra {extra!r}: pip install 'embserve[{extra}]'"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Python, the kernel and torch each report a lack of memory in their own way."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    has_no_stack = isinstance(error, RuntimeError) and "can't start new thread" in str(error)
    return isinstance(error, MemoryError) or has_no_stack or is_failed_allocation(error)


def failure_of(error: BaseException, message: str = _SEE_THE_LOG) -> RequestError:
    """Converts an unexpected exception into the error that the client receives."""
    if is_out_of_memory(error):
        return RequestError("memory ran out: try again shortly", ErrorKind.OUT_OF_MEMORY)
    return RequestError(message, ErrorKind.INTERNAL)


def describe_invalid(problems: Iterable[Any]) -> str:
    """Joins pydantic's list of errors into one line."""
    described = []
    for problem in list(problems)[:5]:
        place = ".".join(str(part) for part in problem["loc"])
        described.append(f"{place}: {problem['msg']}" if place else problem["msg"])
    return "; ".join(described)
