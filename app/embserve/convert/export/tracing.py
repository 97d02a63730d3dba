"""Exports a module with `torch.export`, and explains why that failed."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from embserve import torch_errors
from embserve.convert.export.sparse_weights import without_sparse_tensors
from embserve.convert.export.stock_layers import traceable
from embserve.convert.export.user_lines import raised_at
from embserve.errors import ModelError, first_line

DATA_DEPENDENT = (
    "a shape or a branch in the model depends on its data, as `h[:, :lengths.max()]` does, so a "
    "row's answer would depend on its batch: use a mask or `torch.where`, and leave out any "
    "`assert` about values"
)
_NOISY_LOGS = "torch.fx.experimental.symbolic_shapes", "torch._subclasses.fake_tensor"
# A list of ids may hold a candidate or a start token that its mask lacks.
_MOST_SURPLUS = 2
K = TypeVar("K")


def export(
    module: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    with_lengths: bool = True,
) -> ExportedProgram:
    """Exports in eval mode, with a dynamic batch size and dynamic lengths for likely sequences."""
    # Export treats a tensor that is passed twice as one input, so each argument is cloned.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.clone, (tuple(args), dict(kwargs or {}))
    )
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    sequences = sequences_among(dict(enumerate(tensors))) if with_lengths else []
    free: Any = torch.export.ShapesCollection()
    for index, tensor in enumerate(tensors):
        if tensor.dim() and len(tensor) > 1:
            # The last axis of a sequence of floats is its vectors' width.
            is_vectors = tensor.is_floating_point() and tensor.dim() > 2
            axes = range(tensor.dim() - is_vectors if index in sequences else 1)
            free[tensor] = {axis: Dim.AUTO for axis in axes if tensor.shape[axis] > 1}
    try:
        with _in_eval_mode(module), without_sparse_tensors(module), traceable(), _quietly():
            return torch.export.export(module, args, kwargs, dynamic_shapes=free)
    except Exception as error:
        raise ModelError(_explained(error) + raised_at(error)) from error


def sequences_among(tensors: Mapping[K, torch.Tensor]) -> list[K]:
    """Returns the keys of the lists of ids or vectors, and of the tensors that run beside one."""
    lists = {key: t for key, t in tensors.items() if t.dim() > 1 and t.shape[1] > 1}
    sure = [t for t in lists.values() if not t.is_floating_point() or t.dim() > 2]
    return [
        key
        for key, own in lists.items()
        if any(len(own) == len(t) and abs(own.shape[1] - t.shape[1]) <= _MOST_SURPLUS for t in sure)
    ]


def _explained(error: Exception) -> str:
    if isinstance(error, ModelError):
        return str(error)
    if torch_errors.is_data_dependent(error):
        return DATA_DEPENDENT
    if torch_errors.is_about_numpy(error):
        return (
            "the model computes with NumPy, which export can't follow: use torch's operations, as "
            "in `torch.arange(n).expand(x.shape[0], -1)` for `np.tile`"
        )
    return f"torch.export can't trace the model: {first_line(error)}"


@contextmanager
def _quietly() -> Iterator[None]:
    """A failed export prints its whole graph and logs tracebacks, although a retry may succeed."""
    with ExitStack() as stack, redirect_stderr(io.StringIO()), warnings.catch_warnings():
        # Export warns of attributes that stock layers assign, such as a GRU's flat weights.
        warnings.filterwarnings("ignore", "The tensor attribute")
        for name in _NOISY_LOGS:
            stack.enter_context(patch.object(logging.getLogger(name), "disabled", True))
        yield


@contextmanager
def _in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, training in modes.items():
            part.training = training
