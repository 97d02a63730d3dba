"""Finds the line of the user's own code that an import's error is about."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

import torch

import embserve

_PACKAGES = tuple(f"{Path(str(own.__file__)).parent}/" for own in (torch, embserve))
_TORCHS_HELPERS = re.compile(r"-packages/(torch|numpy|sympy|mpmath|optree|typing_extensions)[/.]")
# TorchRec's models and dense layers count as the user's code, but not its sparse machinery.
_TORCHRECS_HELPERS = re.compile(
    r"/(fbgemm_gpu/|torchrec/(sparse|distributed|quant|pt2|modules/\w*(embedding|processor|mc_)))"
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users(file: str) -> bool:
    """Whether the file may be the model's code, which includes any library of models."""
    is_pythons = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    is_generated = file.startswith(("<frozen", "<eval_with_key"))
    is_helper = _TORCHS_HELPERS.search(file) or _TORCHRECS_HELPERS.search(file)
    return not (is_pythons or is_generated or file.startswith(_PACKAGES) or is_helper)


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


def frames_of_model(frame: FrameType) -> Iterator[FrameType]:
    """Yields the frames of the user's code that led to the frame, with the innermost first."""
    for caller, _ in traceback.walk_stack(frame):
        # The code that called `embserve.save` is no part of the model.
        if caller.f_globals.get("__name__") == "embserve.convert.export.entry":
            return
        if is_users(caller.f_code.co_filename):
            yield caller


def calling(frame: FrameType) -> str:
    """Quotes the user's line that led to the frame."""
    caller = next(frames_of_model(frame), None)
    return quoted(caller.f_code.co_filename, caller.f_lineno) if caller else ""


@contextmanager
def watching(
    code: Collection[dict[str, Any]], has_happened: Callable[[], bool], found: list[str]
) -> Iterator[None]:
    """Steps through the modules whose globals are in `code`, until `has_happened`.

    It adds the line that ran last to `found`.
    """
    watched = set(map(id, code))
    last: list[tuple[str, int]] = []

    def step(frame: FrameType, event: str, _: Any) -> Any:
        if found or id(frame.f_globals) not in watched:
            return None
        if last and has_happened():
            found.append(quoted(*last[0]))
        place = frame.f_back if event == "return" and frame.f_back else frame
        if id(place.f_globals) in watched:
            last[:] = [(place.f_code.co_filename, place.f_lineno)]
        return step

    before = sys.gettrace()
    sys.settrace(step)
    try:
        yield
    finally:
        sys.settrace(before)
