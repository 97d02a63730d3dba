"""Runs a dense stage's operations on a GPU so that they behave as they do on the CPU.

On a GPU, an index that is out of range triggers an assertion that stops every model in the process,
and an integer divided by zero gives an arbitrary number. Checking either on the host would make it
wait for the GPU, which a CUDA graph can't do. So a step runs on harmless values instead, and leaves
a flag on the GPU that the caller reads together with the outputs.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from embserve.compiler.index_origins import INDEX_ARGUMENT
from embserve.compiler.interpreter import Interpreter, Kernel, TorchStep, Values
from embserve.errors import BadIndexError
from embserve.model.graph import Node, Ref, Stage

_CHECKS = Ref("rows", "checks")  # Steps find the run's list of checks under this unused name.
_DIVISIONS = ("div", "divide", "floor_divide", "fmod", "remainder")
_IN_CUDNN = ("conv1d", "conv2d", "convolution", "gru", "lstm", "rnn_relu", "rnn_tanh")
_precision_lock = threading.Lock()

# The warning advises a call on an nn.Module, and a stored model has none.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


class Check(NamedTuple):
    failed: torch.Tensor  # One bool on the stage's device.
    error: Callable[[], Exception]


class CheckedStage:
    """A stage that no request can crash. It never changes, so many threads may call it at once."""

    def __init__(
        self, stage: Stage, constants: Mapping[str, torch.Tensor], device: torch.device
    ) -> None:
        self._run = Interpreter(stage, constants, device, partial(_CheckedStep, constants))

    def __call__(
        self, inputs: Values, ran: list[Kernel]
    ) -> tuple[dict[str, torch.Tensor], list[Check]]:
        """Returns the outputs, which mean nothing if one of the checks has failed."""
        checks: list[Check] = []
        return self._run(inputs | {_CHECKS: checks}, ran), checks


class _CheckedStep(TorchStep):
    def __init__(self, constants: Mapping[str, torch.Tensor], node: Node) -> None:
        super().__init__(node)
        self._family = node.family
        # The host checks constant indices, since it can know their smallest and largest value.
        self._ranges: dict[Ref, tuple[int, int]] = {}
        for ref in node.reads() if self._family in INDEX_ARGUMENT else ():
            known = constants[ref.name] if ref.kind == "constant" else None
            if known is not None and known.numel() and _holds_indices(known):
                self._ranges[ref] = int(known.min()), int(known.max())

    def _call(self, args: list[Any], kwargs: dict[str, Any], values: Values) -> Any:
        family, checks = self._family, values[_CHECKS]
        if family in INDEX_ARGUMENT:
            args[INDEX_ARGUMENT[family]] = self._safe_indices(args, kwargs, checks)
        elif family in _DIVISIONS and _divides_integers(family, args, kwargs):
            checks.append(Check(torch.as_tensor(args[1] == 0).any(), _division_by_zero))
        elif family in _IN_CUDNN:
            with _full_precision():
                return self._function(*args, **kwargs)
        if fill := _as_masked_fill(family, args, kwargs):
            return torch.where(*fill, args[0])
        return self._function(*args, **kwargs)

    def _safe_indices(self, args: list[Any], kwargs: dict[str, Any], checks: list[Check]) -> Any:
        indexed, position = args[0], INDEX_ARGUMENT[self._family]
        indices, refs = args[position], self.node.args[position]
        if not isinstance(indices, list):
            if self._family == "one_hot":
                size = args[1] if args[1:] else kwargs.get("num_classes", 0)
            else:
                size = indexed.shape[0 if self._family == "embedding" else args[1]]
            return self._within(indices, refs, 0, size, checks)
        safe, axis = [], 0
        for index, ref in zip(indices, refs, strict=True):
            is_mask = index is not None and not _holds_indices(index)
            if index is not None and not is_mask:
                index = self._within(index, ref, -indexed.shape[axis], indexed.shape[axis], checks)
            safe.append(index)
            axis += index.dim() if is_mask else 1
        return safe

    def _within(
        self, indices: torch.Tensor, ref: Ref, least: int, size: int, checks: list[Check]
    ) -> torch.Tensor:
        if not indices.numel():
            return indices
        problem = f"an index is out of bounds for a dimension with size {size}"
        if size < 1 or ref in self._ranges:
            if size < 1 or self._ranges[ref][0] < least or self._ranges[ref][1] >= size:
                raise IndexError(problem)
            return indices
        safe = indices.clamp(least, size - 1)
        failed = safe.ne(indices).any()
        checks.append(Check(failed, partial(BadIndexError, self.node.name, problem)))
        return safe


def _holds_indices(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _divides_integers(family: str, args: list[Any], kwargs: dict[str, Any]) -> bool:
    if family in ("div", "divide") and not kwargs.get("rounding_mode"):
        return False
    return isinstance(args[1], torch.Tensor) and not torch.result_type(*args[:2]).is_floating_point


def _division_by_zero() -> Exception:
    return ZeroDivisionError("an integer was divided by zero")


def _as_masked_fill(
    family: str, args: list[Any], kwargs: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns the mask and the value, if the operation fills a mask with one value.

    Torch would copy that value, which is a tensor, or the mask to the host, and wait for it.
    """
    if family not in ("masked_fill", "index_put") or kwargs or any(args[3:]):
        return None
    filled, mask, value = args[:3]
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        return None
    if family == "index_put":
        *skipped, mask = mask
        if any(index is not None for index in skipped) or mask is None or mask.dtype != torch.bool:
            return None
        if mask.shape != filled.shape[len(skipped) : len(skipped) + mask.dim()]:
            return None
        mask = mask.view(*mask.shape, *[1] * (filled.dim() - len(skipped) - mask.dim()))
    return mask, value.reshape(()).to(filled.dtype)


@contextmanager
def _full_precision() -> Iterator[None]:
    """Stops cuDNN from rounding fp32 operands to TF32, as it does by default.

    Torch has only a setting for the whole process, which may be a caller's own, so this changes the
    setting for one operation.
    """
    cudnn: Any = torch.backends.cudnn
    with _precision_lock:
        before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
        cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        try:
            yield
        finally:
            cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before
