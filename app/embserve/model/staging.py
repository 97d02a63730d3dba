"""Converts the tensors, arrays and lists of an in-process call to contiguous host tensors."""

import operator
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embserve.errors import RequestError
from embserve.model.tensors import DATATYPES, Staged, Strings

Array = torch.Tensor | NDArray[Any]


class TensorList(UserDict[str, Array]):
    """Named tensors or NumPy arrays, registered once and edited in place between calls.

    The list only ever holds the caller's own objects. A call that needs another device, dtype or
    layout makes temporary copies outside the list, so every call sees the latest edits.
    """

    def __setitem__(self, name: str, tensor: Array) -> None:
        if not isinstance(tensor, torch.Tensor | np.ndarray):
            raise TypeError(
                f"{name!r} must be a tensor or a NumPy array, not {type(tensor).__name__}"
            )
        self.data[name] = tensor

    def __repr__(self) -> str:
        listed = (f"{name}: {t.dtype} {list(t.shape)}" for name, t in self.items())
        return f"TensorList({', '.join(listed)})"


@contextmanager
def staged(*lists: Mapping[str, Any] | None) -> Iterator[dict[str, Staged]]:
    """Yields the tensors of all the lists, contiguous and on the host, where requests are checked.

    The copies are released when the block ends, even if it raises.
    """
    tensors: dict[str, Staged] = {}
    try:
        for name, value in (item for given in lists if given for item in given.items()):
            if name in tensors:
                raise RequestError(f"input {name!r} appears twice: pass it once")
            tensors[name] = stage(name, value)
        yield tensors
    finally:
        tensors.clear()


def stage(name: str, value: Any) -> Staged:
    try:
        if not isinstance(value, torch.Tensor):
            array = np.asarray(value)
            if array.dtype.kind in "OSTU" or _lost_digits(value, array):
                # Use `value` itself: NumPy would turn 17.0 into "17.0", and drop trailing NULs.
                return Strings(array.shape, map(_text, np.asarray(value, object).flat))
            # Copy the array, because torch rejects read-only, byte-swapped and reversed arrays.
            value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError) as error:
        raise RequestError(
            f"input {name!r} must be a rectangular array of numbers or strings"
        ) from error
    if value.dtype not in DATATYPES or value.layout != torch.strided:
        raise RequestError(f"input {name!r} can't be {value.dtype} in the layout {value.layout}")
    staged: torch.Tensor = value.detach().cpu().resolve_neg().contiguous()
    return staged


def _lost_digits(value: Any, array: NDArray[Any]) -> bool:
    """Whether NumPy rounded a list of integers to floats because they don't all fit in int64."""
    if array is value or array.dtype.kind != "f" or array.max(initial=0) < 2**63:
        return False
    return all(isinstance(item, int) for item in np.asarray(value, object).flat)


def _text(value: Any) -> bytes:
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    return b"%d" % operator.index(value)
