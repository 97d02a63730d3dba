"""Finds the line of the user's own code that an import's error is about."""

import linecache
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

import embserve

_PACKAGES = tuple(f"{Path(str(own.__file__)).parent}/" for own in (torch, np, embserve))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users(file: str) -> bool:
    """Whether the file may be the model's code, which includes any library of models."""
    if file.startswith(_STANDARD_LIBRARY):
        return "-packages" in file and not file.startswith(_PACKAGES)
    return not file.startswith((*_PACKAGES, "<frozen", "<eval_with_key")) and "sympy" not in file


def quoted(file: str, number: int) -> str:
    """Returns the text that ends an error's message, to show where the problem is."""
    code = linecache.getline(file, number).strip()
    return f" (at {file}:{number}" + (f": `{code}`)" if code else ")")


def innermost(frames: Iterable[tuple[str, int]]) -> str:
    """Quotes the last of the frames that is the user's, or returns ""."""
    own = [frame for frame in frames if is_users(frame[0])]
    return quoted(*own[-1]) if own else ""


def raised_at(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return innermost((frame.f_code.co_filename, number) for frame, number in frames)
