"""Reads a model's inputs from its metadata, and gives each the shape that the scenario asks for."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from embserve.errors import EmbserveError, describe_invalid, suggest
from embserve.loadgen.bodies import NUMPY_TYPES
from embserve.loadgen.scenario import ALL_INPUTS, USUAL_BAG, Scenario, Span, flag
from embserve.loadgen.values import Values

Setting = TypeVar("Setting")


class Hints(BaseModel):
    id_count: int | None = Field(None, ge=1)
    examples: list[Any] = []
    longer_by: int = Field(0, ge=0)
    ids_per_row: tuple[int, int] | None = None


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    parameters: Hints | None = None


class Metadata(BaseModel):
    inputs: list[Tensor] = Field(min_length=1)
    outputs: list[Tensor] = []
    context: list[Tensor] | None = None  # It is None if the model has no items to recommend.
    composed: bool | None = None


class Input:
    """One of the model's inputs, with its `.lengths` and `.weights` if it has them."""

    def __init__(
        self,
        tensor: Tensor,
        tensors: Mapping[str, Tensor],
        scenario: Scenario,
        random: np.random.Generator,
    ) -> None:
        self._random, self._shape = random, tensor.shape
        hints = tensor.parameters or Hints()
        self._longer_by = hints.longer_by
        self._lengths = tensors.get(f"{tensor.name}.lengths")
        self._shared = any(_matches(tensor.name, pattern) for pattern in scenario.shared)
        self._length = for_input(scenario.bag_length, tensor.name) or USUAL_BAG
        if hints.ids_per_row:
            fewest, most = hints.ids_per_row
            self._length = Span(*(min(max(end, fewest), most) for end in self._length))
        self.name = tensor.name
        self.parts = [tensor, *filter(None, [tensors.get(f"{tensor.name}.weights")])]
        self.values: list[Values] = []  # The workload draws these, one for each of the parts.

    def tensors(self, rows: int, free_sizes: Mapping[Span, int]) -> list[dict[str, Any]]:
        rows = 1 if self._shared else rows
        made = []
        if self._lengths and self._length.low < self._length.high:
            lengths = self._random.integers(*self._length, size=rows, endpoint=True).tolist()
            made.append(_described(self._lengths, [rows], lengths))
            shape = [sum(lengths)]
        else:
            shape = self._filled(rows, free_sizes.get(self._length, self._length.low))
        size = math.prod(shape)
        parts = zip(self.parts, self.values, strict=True)
        return [_described(part, shape, values.take(size)) for part, values in parts] + made

    def row(self, free_sizes: Mapping[Span, int]) -> dict[str, Any]:
        """Returns one row, as the entries of a `context`."""
        row = {}
        for made in self.tensors(1, free_sizes)[: len(self.parts)]:
            shape = [len(made["data"])] if self._lengths else made["shape"][1:]
            row[made["name"]] = np.array(made["data"], object).reshape(shape).tolist()
        return row

    def most_values(self, rows: int) -> int:
        return math.prod(self._filled(1 if self._shared else rows, self._length.high))

    def _filled(self, rows: int, length: int) -> list[int]:
        if self._lengths:
            return [rows, length]
        free = {0: rows, 1: length + self._longer_by}
        return [n if n >= 0 else free.get(axis, length) for axis, n in enumerate(self._shape)]


def checked(metadata: Any, scenario: Scenario) -> Metadata:
    try:
        described = Metadata.model_validate(metadata)
    except ValidationError as error:
        problems = describe_invalid(error.errors()[:1])
        raise EmbserveError(
            f"the metadata doesn't describe the model's inputs ({problems}): give --requests FILE"
        ) from error
    for tensor in described.inputs + (described.context or []):
        if tensor.datatype not in (*NUMPY_TYPES, "BF16", "BYTES"):
            raise EmbserveError(f"no {tensor.datatype!r} can be made up: give --requests FILE")
    outputs = [tensor.name for tensor in described.outputs] + ["index"] * bool(scenario.top_k)
    for name in scenario.output:
        if name not in outputs:
            raise EmbserveError(f"--output: the model has no {name!r}; {suggest(name, outputs)}")
    return described


def context_of(described: Metadata, scenario: Scenario) -> list[Tensor]:
    if described.context is None:
        raise EmbserveError(
            f"model {scenario.model!r} has no items to recommend: give it a catalog with "
            "`embserve catalog`, or call the infer route with --no-recommend"
        )
    return described.context


def _described(tensor: Tensor, shape: list[int], data: list[Any]) -> dict[str, Any]:
    return {"name": tensor.name, "datatype": tensor.datatype, "shape": shape, "data": data}


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def for_input(settings: Mapping[str, Setting], name: str) -> Setting | None:
    """Returns the setting of the last pattern that matches `name`, or else that for all inputs."""
    matching = [s for p, s in settings.items() if p != ALL_INPUTS and _matches(name, p)]
    return matching[-1] if matching else settings.get(ALL_INPUTS)


def require_matches(setting: str, patterns: Iterable[str], names: list[str]) -> None:
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in names):
            raise EmbserveError(
                f"{flag(setting)}: the model has no input {pattern!r}; {suggest(pattern, names)}"
            )
