"""Decodes and validates a request, and produces the native call that a queue takes."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import torch

from embserve import _native
from embserve.limits import Limits
from embserve.model.parts import Parts
from embserve.model.tensors import Staged, describe
from embserve.runtime.decode.ids_stage import IdsStage
from embserve.runtime.decode.native_schema import build_schema


class Decoder:
    """Any thread may use a decoder. Its methods raise RequestError for an invalid request."""

    def __init__(self, parts: Parts, name: str, version: str, limits: Limits) -> None:
        # The native schema counts rows, ids and kernels into these statistics.
        self.stats = _native.ModelStats(name, version, [t.name for t in parts.manifest.tables])
        self._limits = limits
        self._prepare(parts)

    def renewed(self, parts: Parts) -> Self:
        """Returns a decoder for other weights, which counts into the same statistics."""
        decoder = copy(self)
        decoder._prepare(parts)
        return decoder

    def _prepare(self, parts: Parts) -> None:
        stage = IdsStage(parts)
        self._schema = build_schema(parts, stage, self._limits, self.stats)
        self._unfolded = stage if stage.left.outputs else None

    def decode(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int | None
    ) -> _native.Call:
        """Decodes an HTTP body. `json_bytes` is None for `:predict`, or else the JSON's length."""
        return self._bind(_native.Call(self._schema, guard, body, json_bytes))

    def accept(self, tensors: Mapping[str, Staged], *, raw: bool = False) -> _native.Call:
        """Copies contiguous host tensors into a call. If `raw`, they hold raw values, as a request
        does. Otherwise they hold ids and scaled numbers, as the model reads them."""
        return self._bind(_native.Call(self._schema, describe(tensors), raw))

    def accept_as_is(self, inputs: dict[str, Any], *, raw: bool) -> _native.Call | None:
        """A quicker `accept`, which returns None if some input has to be staged first."""
        call = _native.Call.borrowing(self._schema, inputs, torch.Tensor, raw)
        return call and self._bind(call)

    def _bind(self, call: _native.Call) -> _native.Call:
        if self._unfolded:
            self._unfolded.bind(call, self._limits.max_ids)
        else:
            call.bind([])
        return call
