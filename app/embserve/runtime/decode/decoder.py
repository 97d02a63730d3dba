from collections.abc import Mapping

from embserve import _native
from embserve.limits import Limits
from embserve.model.parts import Parts
from embserve.model.tensors import Staged, describe
from embserve.runtime.decode.ids_stage import IdsStage
from embserve.runtime.decode.native_schema import build_schema


class Decoder:
    """Makes checked calls of what arrives, or raises RequestError. Any thread may use it."""

    def __init__(self, parts: Parts, name: str, version: str, limits: Limits) -> None:
        # The native schema counts rows, ids and kernels into these statistics.
        self.stats = _native.ModelStats(name, version, [t.name for t in parts.manifest.tables])
        stage = IdsStage(parts)
        self._schema = build_schema(parts, stage, limits, self.stats)
        self._unfolded = stage if stage.left.outputs else None
        self._max_ids = limits.max_ids

    def decode(
        self, guard: _native.ContextGuard, body: bytes, json_bytes: int | None
    ) -> _native.Call:
        """A body with no `json_bytes` is that of `:predict`."""
        return self._bind(_native.Call(self._schema, guard, body, json_bytes))

    def accept(self, tensors: Mapping[str, Staged], *, raw: bool = False) -> _native.Call:
        """Copies contiguous host tensors: `raw` ones as requests hold them, or else as the model
        reads them, with ids for values and numbers already scaled."""
        return self._bind(_native.Call(self._schema, describe(tensors), raw))

    def _bind(self, call: _native.Call) -> _native.Call:
        if self._unfolded:
            self._unfolded.bind(call, self._max_ids)
        else:
            call.bind([])
        return call
