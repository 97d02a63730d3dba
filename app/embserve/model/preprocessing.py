"""The parts of a manifest that say how raw values become ids and scaled numbers."""

from dataclasses import dataclass
from itertools import pairwise
from math import isfinite
from typing import Any, ClassVar, Literal

HashFunction = Literal["xxh64", "murmur3_32", "sklearn", "spark", "farmhash64"]
_SEEDED = "xxh64", "murmur3_32"


class Strict:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "allow_inf_nan": False}


@dataclass(frozen=True, kw_only=True)
class Vocabulary(Strict):
    kind: Literal["vocabulary"] = "vocabulary"
    file: str
    entries: int
    whole_numbers: bool
    examples: tuple[str, ...]
    # If there are any, each is the default id for `default_span` consecutive whole numbers.
    defaults: tuple[int, ...] = ()
    default_span: int = 1

    def __post_init__(self) -> None:
        if "/" in self.file or not self.file.endswith(".safetensors"):
            raise ValueError("a vocabulary must be in a .safetensors file of this folder")
        numeric = all(example.removeprefix("-").isdecimal() for example in self.examples)
        if not self.examples or (self.whole_numbers and not numeric):
            raise ValueError("a vocabulary needs examples of its entries")
        if not all(0 <= n < 2**63 for n in (*self.defaults, self.default_span - 1)):
            raise ValueError("a vocabulary's defaults must be ids, and their span positive")

    @property
    def is_managed(self) -> bool:
        """Whether it is TorchRec's managed-collision map, which only its trainer may change."""
        return self.file.startswith("managed_")


@dataclass(frozen=True, kw_only=True)
class Modulus(Strict):
    kind: Literal["modulus"] = "modulus"
    parse: Literal["decimal", "hex"] = "decimal"
    size: int
    first_id: int = 0

    def __post_init__(self) -> None:
        _check_span(self.first_id, self.size)


@dataclass(frozen=True, kw_only=True)
class Hash(Strict):
    kind: Literal["hash"] = "hash"
    function: HashFunction
    seed: int = 0
    size: int
    first_id: int = 0

    def __post_init__(self) -> None:
        _check_span(self.first_id, self.size)
        if not 0 <= self.seed < 2**32:
            raise ValueError("a hash's seed must lie between 0 and 2^32 - 1")
        if self.seed and self.function not in _SEEDED:
            raise ValueError(f"the hash {self.function!r} has a fixed seed: leave `seed` out")


@dataclass(frozen=True, kw_only=True)
class Buckets(Strict):
    kind: Literal["buckets"] = "buckets"
    boundaries: tuple[float, ...]
    right: bool = False
    first_id: int = 0

    def __post_init__(self) -> None:
        _check_span(self.first_id, self.size)
        rising = all(low < high for low, high in pairwise(self.boundaries))
        if not (self.boundaries and rising and all(map(isfinite, self.boundaries))):
            raise ValueError("boundaries must be finite numbers in rising order, each once")

    @property
    def size(self) -> int:
        return len(self.boundaries) + 1


RawIds = Vocabulary | Hash | Modulus | Buckets


@dataclass(frozen=True, kw_only=True)
class Length(Strict):
    """Limits a row to `most` ids. With a `padding_id`, shorter rows are padded to that length."""

    most: int
    keep: Literal["first", "last"]
    padding_id: int | None = None
    padding_side: Literal["left", "right"] = "right"

    def __post_init__(self) -> None:
        if not 0 < self.most < 2**31 or abs(self.padding_id or 0) >= 2**63:
            raise ValueError(f"a row can't be {self.most} long, and padded with {self.padding_id}")


@dataclass(frozen=True, kw_only=True)
class Scaling(Strict):
    """The steps that preprocess a column of numbers. They apply in the order of these fields."""

    fill: float | None = None
    min: float | None = None
    max: float | None = None
    log1p: bool = False
    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        if not self.std > 0:
            raise ValueError(f"std must be above 0, not {self.std}; give a constant column 1")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min, {self.min}, is above max, {self.max}")


def _check_span(first_id: int, size: int) -> None:
    if first_id < 0 or size < 1 or first_id + size > 2**62:
        raise ValueError(f"there can't be {size} ids that start at {first_id}")
