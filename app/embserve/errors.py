"""Errors whose message is meant for the user, and says what to change."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class EmbserveError(Exception):
    """The base of embserve's own errors."""


class ModelError(EmbserveError):
    """A model can't be imported or loaded."""


class RequestError(EmbserveError, ValueError):
    """A request can't be answered. `status` is what HTTP would say."""

    def __init__(self, message: str, status: int = 400, cause: str = "bad_input") -> None:
        super().__init__(message)
        self.status = status
        # A fixed word for traces and logs, which must not keep the values that a message quotes.
        self.cause = cause


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a name that isn't one of `known`."""
    choices = list(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"did you mean {nearest[0]!r}?"
    listed = ", ".join(choices[:12]) + (", ..." if len(choices) > 12 else "")
    return f"the choices are: {listed}" if choices else "there are none"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Python, the kernel and torch each report it in a way of their own."""
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    phrases = "can't allocate memory", "bad_alloc", "out of memory", "can't start new thread"
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )


def failure_of(error: BaseException, message: str) -> RequestError:
    """What a caller is told of an exception that no code expected."""
    if is_out_of_memory(error):
        return RequestError("memory ran out: try again shortly", 503, "out_of_memory")
    return RequestError(message, 500, "internal")


def describe_invalid(problems: Iterable[Any]) -> str:
    """Pydantic's list of errors, as one line."""
    described = []
    for problem in list(problems)[:5]:
        place = ".".join(str(part) for part in problem["loc"])
        described.append(f"{place}: {problem['msg']}" if place else problem["msg"])
    return "; ".join(described)
