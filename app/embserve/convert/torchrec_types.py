"""Recognizes TorchRec's objects without importing TorchRec, which is optional and slow to load."""

from functools import cache
from typing import Any

JAGGED = "JaggedTensor", "KeyedJaggedTensor"


def is_torchrec(value: Any, *classes: str) -> bool:
    """Whether the value's class, or one of its bases, is TorchRec's and has one of these names."""
    return not _names_in(type(value)).isdisjoint(classes)  # type: ignore[arg-type]


def is_quantized(module: Any) -> bool:
    """TorchRec's quantized collections have the names of the plain ones."""
    return any(c.__module__ == "torchrec.quant.embedding_modules" for c in type(module).__mro__)


@cache
def _names_in(kind: type) -> frozenset[str]:
    return frozenset(c.__name__ for c in kind.__mro__ if c.__module__.startswith("torchrec."))
