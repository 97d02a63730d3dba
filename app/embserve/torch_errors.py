"""Recognizes the failures that torch reports only in the text of a general exception.

No other module reads that text, so a torch release that rewords a message needs changes here alone.
This module doesn't import torch.
"""

import errno
import os
import re

_NO_MEMORY = re.compile("can't allocate memory|bad_alloc|out of memory")
_BAD_INDEX = re.compile("is out of bounds for dimension|out of DATA bounds|Class values must be")
# A sequence is longer than a table of positions, or shorter than a convolution's or pool's window.
_BAD_LENGTH = re.compile(
    "must match the (existing )?size|Kernel size can't be"
    "|utput size is too small|Invalid computed output size"
)


def is_failed_allocation(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


def is_bad_index(error: BaseException) -> bool:
    """Whether an index or a sequence's length doesn't fit what the model applies it to."""
    text = str(error)
    return isinstance(error, IndexError) or bool(
        _BAD_INDEX.search(text) or _BAD_LENGTH.search(text)
    )


def is_data_dependent(error: BaseException) -> bool:
    """Whether `torch.export` failed because a branch or a shape depends on a tensor's values."""
    return "data-dependent" in str(error)


def is_about_numpy(error: BaseException) -> bool:
    """Whether `torch.export` failed because the model passes a tensor or a size to NumPy."""
    return "numpy" in str(error).partition("\n")[0]


def is_too_large_to_map(error: BaseException) -> bool:
    """Whether `torch.load` failed because the kernel refused to map the file."""
    return os.strerror(errno.ENOMEM) in str(error)


def is_unknown_pickle_instruction(error: BaseException) -> bool:
    """Whether torch's weights-only unpickler met an instruction of a newer pickle protocol."""
    return "Unsupported operand" in str(error)


def refused_global(error: BaseException) -> str | None:
    """Returns the class or function that torch's weights-only unpickler refused, if any."""
    named = re.search(r"GLOBAL (\S+)", str(error))
    return named[1] if named else None
