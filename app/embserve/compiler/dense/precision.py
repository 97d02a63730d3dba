"""Chooses the dtype of the weights and inputs of fused linear layers."""

import logging
from dataclasses import dataclass
from typing import Literal

import torch

from embserve import _native

DenseDtype = Literal["fp32", "bf16", "int8"]
_log = logging.getLogger("embserve.model")
# In a smaller layer, quantizing the inputs and scaling the results cost as much as int8 saves.
_LEAST_INT8_SIDE, _LEAST_INT8_WEIGHTS = 32, 2048


@dataclass(frozen=True)
class Precision:
    dtype: DenseDtype = "fp32"
    lossy: frozenset[str] = frozenset()  # The names of the weights that int8 leaves in fp32.

    def quantizes(self, name: str) -> bool:
        """Whether a layer whose weights have this name runs in int8, if it is large enough."""
        return self.dtype == "int8" and name not in self.lossy

    def of_layer(self, name: str, inputs: int, outputs: int) -> DenseDtype:
        if self.dtype != "int8":
            return self.dtype
        gains = min(inputs, outputs) >= _LEAST_INT8_SIDE and inputs * outputs >= _LEAST_INT8_WEIGHTS
        fits = inputs <= _native.MOST_INT8_INPUTS
        return "int8" if self.quantizes(name) and gains and fits else "fp32"


FP32 = Precision()


def usable_dense_dtype(wanted: DenseDtype, device: torch.device) -> DenseDtype:
    """Falls back to fp32 on a GPU, and where bf16 would be slower for lack of instructions."""
    if wanted == "fp32":
        return wanted
    if device.type != "cpu":
        reason = "it is only for the CPU"
    elif wanted == "bf16" and not _native.has_bf16_instructions():
        reason = f"it needs AVX512-BF16, which this CPU's {_native.isa()} kernels lack"
    else:
        return wanted
    _log.warning("the dense layers run in fp32, not %s: %s", wanted, reason)
    return "fp32"
