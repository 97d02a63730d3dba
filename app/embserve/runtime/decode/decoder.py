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
        self.stats = _native.ModelStats(name, version, [t.name for t in parts.manifest.all_tables])
        # It fills in the inputs that a request leaves out. It must not change during a decode.
        self.catalog: _native.Catalog | None = None
        self.growth = 1.0  # About how many times larger the catalog's cells can make a body.
        self._limits, self._first_table = limits, 0
        self._prepare(parts)

    def join(self, catalog: _native.Catalog | None) -> None:
        """Call it again when the catalog's items have changed."""
        self.catalog = catalog
        # A key takes at least two bytes of a body.
        self.growth = 1 + _native.values_joined(self.schema, catalog) / 2 if catalog else 1.0

    def count_in(self, stats: _native.ModelStats, stage: str, parts: Parts) -> None:
        """Makes the decoder of a composition's stage count into the statistics of the whole."""
        self.stats = stats
        self._first_table = stats.tables.index(stage + parts.manifest.tables[0].name)
        self._prepare(parts)

    def renewed(self, parts: Parts) -> Self:
        """Returns a decoder for other weights, which counts into the same statistics."""
        decoder = copy(self)
        decoder._prepare(parts)
        return decoder

    def _prepare(self, parts: Parts) -> None:
        stage = IdsStage(parts)
        self.schema = build_schema(parts, stage, self._limits, self.stats, self._first_table)
        self.ids_stage = stage if stage.left.outputs else None

    def decode(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int | None
    ) -> _native.Call:
        """Decodes an HTTP body. `json_bytes` is None for `:predict`, or else the JSON's length."""
        return self.bind(_native.Call(self.schema, guard, body, json_bytes, self.catalog))

    def accept(self, tensors: Mapping[str, Staged], *, raw: bool = False) -> _native.Call:
        """Copies contiguous host tensors into a call. If `raw`, they hold raw values, as a request
        does. Otherwise they hold ids and scaled numbers, as the model reads them."""
        return self.bind(_native.Call(self.schema, describe(tensors), raw, self.catalog))

    def accept_as_is(self, inputs: dict[str, Any], *, raw: bool) -> _native.Call | None:
        """A quicker `accept`, which returns None if some input has to be staged first."""
        call = _native.Call.borrowing(self.schema, inputs, torch.Tensor, raw, self.catalog)
        return call and self.bind(call)

    def bind(self, call: _native.Call) -> _native.Call:
        """Computes the ids of a call that was made from this decoder's schema, and checks them."""
        if self.ids_stage:
            self.ids_stage.bind(call, self._limits.max_ids)
        else:
            call.bind([])
        return call
