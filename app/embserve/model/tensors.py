"""Describes torch tensors to the native code, which borrows their memory and doesn't own it."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np
import torch

DATATYPES = {
    torch.bool: "BOOL",
    torch.uint8: "UINT8",
    torch.uint16: "UINT16",
    torch.uint32: "UINT32",
    torch.uint64: "UINT64",
    torch.int8: "INT8",
    torch.int16: "INT16",
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    torch.float32: "FP32",
    torch.float64: "FP64",
}


class Strings:
    """A BYTES tensor, in the layout that `message_of` in `csrc/bindings/requests.cpp` reads."""

    def __init__(self, shape: tuple[int, ...], strings: Iterable[bytes]) -> None:
        self._hold(shape, b"".join(len(own).to_bytes(4, "little") + own for own in strings))

    @classmethod
    def of_packed(cls, shape: tuple[int, ...], packed: memoryview) -> Self:
        """Takes strings that each already follow their 4-byte length."""
        strings = cls.__new__(cls)
        strings._hold(shape, packed)
        return strings

    def _hold(self, shape: tuple[int, ...], packed: bytes | memoryview) -> None:
        self.shape = shape
        self._memory = np.frombuffer(len(packed).to_bytes(8, "little") + packed, np.uint8)

    def data_ptr(self) -> int:
        return self._memory.ctypes.data


Staged = torch.Tensor | Strings


def describe(tensors: Mapping[str, Staged]) -> list[tuple[str, str, list[int], int]]:
    """The tensors must be contiguous and on the host, and must outlive any use of the result."""
    return [
        (name, "BYTES" if isinstance(t, Strings) else DATATYPES[t.dtype], [*t.shape], t.data_ptr())
        for name, t in tensors.items()
    ]


def describe_rows(tensor: torch.Tensor) -> tuple[str, list[int], int, int]:
    """Returns the datatype, row shape, address and stride of a host tensor with contiguous rows."""
    # An empty tensor has a null address, to which the native code must not add a stride.
    stride = tensor.stride(0) * tensor.element_size() if tensor.numel() else 0
    return DATATYPES[tensor.dtype], list(tensor.shape[1:]), tensor.data_ptr(), stride
