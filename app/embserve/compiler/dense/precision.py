"""The type in which fused linear layers hold their weights and take their inputs."""

import logging
from typing import Literal

import torch

from embserve import _native

DenseDtype = Literal["fp32", "bf16"]
_log = logging.getLogger("embserve.model")


def usable_dense_dtype(wanted: DenseDtype, device: torch.device) -> DenseDtype:
    """Without the instructions, bf16 would be both slower and less exact than fp32."""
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
