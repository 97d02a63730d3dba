"""Finds the line of the user's own code that an import's error is about."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

import embserve

_PACKAGES = tuple(f"{Path(str(own.__file__)).parent}/" for own in (torch, embserve))
_TORCHS_HELPERS = re.compile(r"-packages/(torch|numpy|sympy|mpmath|optree|typing_extensions)[/.]")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users(file: str) -> bool:
    """Whether the file may be the model's code, which includes any library of models."""
    is_pythons = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    is_generated = file.startswith(("<frozen", "<eval_with_key", "<string>"))
    return not (
        is_pythons or is_generated or file.startswith(_PACKAGES) or _TORCHS_HELPERS.search(file)
    )


def quoted(file: str, number: int) -> str:
    """Returns the text that ends an error's message, to show where the problem is."""
    code = linecache.getline(file, number).strip()
    return f" (at {file}:{number}" + (f": `{code}`)" if code else ")")


def raised_at(error: BaseException) -> str:
    """Quotes the user's line that raised the error, or returns ""."""
    frames = [(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if is_users(frame[0])]
    return quoted(*own[-1]) if own else ""


def last_in(stack: str) -> str:
    """Quotes the last of the user's lines in a formatted stack, or returns ""."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack)
    own = [(file, int(number)) for file, number in frames if is_users(file)]
    return quoted(*own[-1]) if own else ""


def calling(frame: FrameType) -> str:
    """Quotes the user's line that led to the frame."""
    for caller, number in traceback.walk_stack(frame):
        # The code that called `embserve.save` is no part of the model.
        if caller.f_globals.get("__name__") == "torch.export":
            break
        if is_users(caller.f_code.co_filename):
            return quoted(caller.f_code.co_filename, number)
    return ""


@contextmanager
def watching(has_happened: Callable[[], bool], found: list[str]) -> Iterator[None]:
    """Steps through the user's code, and adds the line after which `has_happened` to `found`."""
    last: list[tuple[str, int]] = []

    def step(frame: FrameType, event: str, _: Any) -> Any:
        if found or not is_users(frame.f_code.co_filename):
            return None
        if last and has_happened():
            found.append(quoted(*last[0]))
        place = frame.f_back if event == "return" and frame.f_back else frame
        if is_users(place.f_code.co_filename):
            last[:] = [(place.f_code.co_filename, place.f_lineno)]
        return step

    before = sys.gettrace()
    sys.settrace(step)
    try:
        yield
    finally:
        sys.settrace(before)
