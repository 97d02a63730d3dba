"""Chooses the dtype of the weights and inputs of fused linear layers."""

import logging
from typing import Literal

import torch

from embserve import _native

DenseDtype = Literal["fp32", "bf16"]
_log = logging.getLogger("embserve.model")


def usable_dense_dtype(wanted: DenseDtype, device: torch.device) -> DenseDtype:
    """Falls back to fp32 without bf16 instructions, where bf16 would be slower and less exact."""
    if wanted == "fp32":
        return wanted
    if device.type != "cpu":
        reason = "it is only for the CPU"
    elif not _native.has_bf16_instructions():
        reason = f"it needs AVX512-BF16, which this CPU's {_native.isa()} kernels lack"
    else:
        return wanted
    _log.warning("the dense layers run in fp32, not bf16: %s", reason)
    return "fp32"
