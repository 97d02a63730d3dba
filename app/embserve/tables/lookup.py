"""Looks up and pools the ids of many features in one native call, on the CPU or a GPU."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn, get_args

import torch

from embserve import _native
from embserve.tables import cuda
from embserve.tables.rows import Table

Pooling = Literal["sum", "mean", "none"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)

_IS_WIDE = {torch.int32: False, torch.int64: True}
_EXCHANGE = _native.TorchExchange(torch.Tensor)
# `torch.cuda.current_stream()` is slower than a small lookup. CPU builds lack this faster function.
_current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


class Feature(NamedTuple):
    table: Table
    pooling: Pooling


class Lookup:
    """An immutable, thread-safe lookup. It skips features whose table is on another device."""

    def __init__(self, features: Sequence[Feature], device: torch.device) -> None:
        self.features = tuple(features)  # Keeps alive the tables that the plan points to.
        self.device = device
        self.plan = _native.LookupPlan()
        for table, pooling in features:
            # Address 0 marks a table on another device, so an empty table gets a dummy address.
            address = (table.data.data_ptr() or 16) if table.data.device == device else 0
            if device.type == "cuda" and address % 16:
                raise ValueError("on a GPU, a table must start at a multiple of 16 bytes")
            self.plan.add(address, table.rows, table.dim, table.dtype, pooling)
        self._unpooled = any(feature.pooling == "none" for feature in features)
        self._width = sum(feature.table.dim for feature in features)
        # `new_empty` is a microsecond faster than `torch.empty` with a dtype and a device.
        self._new_result = torch.empty(0, dtype=torch.float32, device=device).new_empty

        self.on_gpu = device.type == "cuda"
        self._pools_on_cpu = bool(features) and not (self.on_gpu or self._unpooled)
        if self.on_gpu:
            if reason := cuda.why_unusable(device.index):
                raise RuntimeError(f"the tables can't move to {device}: {reason}")
            from embserve import _cuda

            packed = self.plan.packed()
            self._on_device = torch.tensor(list(packed), dtype=torch.uint8, device=device)
            self.device_plan = _cuda.DevicePlan(packed, self._on_device.data_ptr(), device.index)

    def __call__(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor,
        weights: torch.Tensor | None = None,
        status: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """See `EmbeddingTables.forward`."""
        # The fast path checks the tensors natively, because Python's checks outlast a small lookup.
        if self._pools_on_cpu and weights is None and status is None:
            pooled = self.plan.pool_plain(_EXCHANGE, ids, offsets, torch.get_num_threads())
            if pooled is not None:
                return pooled
        device = self.device
        wide_ids, wide_offsets = _IS_WIDE.get(ids.dtype), _IS_WIDE.get(offsets.dtype)
        if wide_ids is None or wide_offsets is None:
            raise TypeError(
                f"ids and offsets must be int32 or int64, not {ids.dtype} and {offsets.dtype}"
            )
        if ids.device != device or offsets.device != device:
            raise ValueError(f"ids and offsets must be on {device}, where the tables are")
        count = ids.numel()
        batch, extra = divmod(offsets.numel() - 1, len(self.features))
        if extra or batch < 0 or ids.dim() != 1 or offsets.dim() != 1:
            raise ValueError(
                f"ids must be flat, and offsets {len(self.features)} features x rows + 1 long; "
                f"their shapes are {list(ids.shape)} and {list(offsets.shape)}"
            )
        ids, offsets = ids.contiguous(), offsets.contiguous()
        if weights is not None:
            if weights.shape != ids.shape or weights.device != device:
                raise ValueError(f"weights must be one for each id, on {device}")
            weights = weights.to(torch.float32).contiguous()
        if status is not None and (
            status.dtype != torch.int32 or status.numel() != 1 or status.device != device
        ):
            raise ValueError(f"status must be one int32, on {device}")

        if self._unpooled:
            rows, width, stride = count, self.features[0].table.dim, 0
        else:
            rows, width, stride = batch, self._width, self._width
        out = self._new_result(rows, width)
        call = (
            ids.data_ptr(),
            wide_ids,
            count,
            offsets.data_ptr(),
            wide_offsets,
            0 if weights is None else weights.data_ptr(),
            out.data_ptr(),
            stride,
        )
        if self.on_gpu:
            assert _current_stream is not None
            wait = status is None and not torch.cuda.is_current_stream_capturing()
            report = 0 if status is None else status.data_ptr()
            stream = _current_stream(device.index)
            fault = self.device_plan.lookup(batch, 0, *call, stream, wait, report)
        else:
            fault = self.plan.lookup(batch, *call, torch.get_num_threads())
            if status is not None:
                status.fill_(fault)
                return out.fill_(torch.nan) if fault else out
        if fault:
            self._explain(ids.cpu(), offsets.cpu(), batch)
        return out

    def _explain(self, ids: torch.Tensor, offsets: torch.Tensor, batch: int) -> NoReturn:
        """Finds the first bad offset or id and raises, since kernels don't report where it is."""
        if offsets[0] != 0 or offsets[-1] != len(ids):
            raise ValueError(
                f"offsets must run from 0 to the number of ids, {len(ids)}, "
                f"but run from {int(offsets[0])} to {int(offsets[-1])}"
            )
        if (falls := offsets[1:] < offsets[:-1]).any():
            raise ValueError(f"offsets decrease at element {int(falls.nonzero()[0]) + 1}")
        for index, (table, _) in enumerate(self.features):
            bounds = offsets[index * batch : (index + 1) * batch + 1]
            own = ids[bounds[0] : bounds[-1]].long()
            if (bad := (own < 0) | (own >= table.rows)).any():
                first = int(bad.nonzero()[0])
                row = int((bounds[1:] <= bounds[0] + first).sum())
                raise IndexError(
                    f"feature {index}, row {row}: id {int(own[first])} is out of range; "
                    f"its table has ids 0 to {table.rows - 1}"
                )
        raise RuntimeError("the ids or offsets were changed during the lookup")


def check_unpooled(dims: Sequence[int], poolings: Sequence[str]) -> None:
    """Checks that the features fit one output matrix. An unpooled output has a row for each id."""
    if "none" in poolings and (set(poolings) != {"none"} or len(set(dims)) > 1):
        raise ValueError(
            "with pooling 'none', all features must be unpooled and equally wide: "
            "put the others in tables of their own"
        )
