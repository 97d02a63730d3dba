"""Checks whether this installation and this machine can use a GPU."""

from importlib.util import find_spec
from pathlib import Path

import torch

from embserve import _native


def is_built() -> bool:
    return find_spec("embserve._cuda") is not None


def _why_not_built() -> str:
    record = Path(_native.__file__).with_name("why_no_cuda.txt")  # The build installs it there.
    cause = f", because {record.read_text('utf-8')}" if record.is_file() else ""
    cure = "To add it, reinstall with EMBSERVE_CUDA=ON and nvcc 12 or newer"
    return f"embserve was built without CUDA{cause.rstrip('.')}. {cure}"


def why_unusable(index: int | None = None) -> str | None:
    """Returns why GPU `index` (by default the current one) can't be used, or None if it can."""
    if not is_built():
        return _why_not_built()
    from embserve import _cuda

    if reason := _cuda.why_no_device():
        return reason
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA: install a CUDA build of it"
    if not torch.cuda.is_available():
        return "torch finds no usable GPU"
    if index is None:
        index = torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        return f"there is no cuda:{index}, only {torch.cuda.device_count()} GPUs"
    if reason := _cuda.why_unusable(index):
        return f"cuda:{index} can't run embserve's kernels: {reason}"
    return None
