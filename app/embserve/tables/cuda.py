"""Whether this installation and this machine can use a GPU."""

from importlib.util import find_spec

import torch


def is_built() -> bool:
    return find_spec("embserve._cuda") is not None


def why_unusable(index: int | None = None) -> str | None:
    if not is_built():
        return "embserve was built without CUDA: reinstall it with nvcc on the PATH"
    from embserve import _cuda

    if reason := _cuda.why_unusable():
        return reason
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA: install a CUDA build of it"
    if not torch.cuda.is_available():
        return "torch finds no usable GPU"
    if index is not None and index >= torch.cuda.device_count():
        return f"there is no cuda:{index}, only {torch.cuda.device_count()} GPUs"
    return None


def private_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals its own streams out in turn, so two users of one could spoil a graph capture.

    It is never destroyed, since torch records events on it when it frees pinned memory.
    """
    from embserve import _cuda

    return torch.cuda.ExternalStream(_cuda.create_stream(device.index), device)
