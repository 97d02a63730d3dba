"""Makes the stock layers of `torch.nn` export as the plain operations that they stand for."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode

from embserve.convert.export import recurrent, user_lines
from embserve.errors import ModelError

_WHOLE_POOLS: dict[str, Callable[..., Tensor]] = {
    "max_pool1d": torch.amax,
    "avg_pool1d": torch.mean,
}


@contextmanager
def traceable() -> Iterator[None]:
    """Holds while a model is exported."""

    # Torch compares a mask's values with a causal mask, only to choose a faster kernel.
    def trust_the_hint(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
        return is_causal is True

    causal = patch.object(transformer, "_detect_is_causal_mask", trust_the_hint)
    # If opt_einsum is installed, torch plans an einsum with it, and that fixes every size.
    unplanned = torch.backends.opt_einsum.flags(enabled=False)
    with causal, unplanned, torch.fx.traceback.preserve_node_meta():
        yield


class Tracing(TorchFunctionMode):
    """Keeps the lengths of sequences free, and notes the user's line on each operation."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch._pack_padded_sequence:
            raise ModelError(recurrent.PACKED)
        with torch.fx.traceback.annotate({"line": user_lines.calling(sys._getframe())}):
            replaced = _replaced(func, args, kwargs or {})
            return func(*args, **kwargs or {}) if replaced is None else replaced


def _replaced(func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Computes a call that export would mishandle in another way. Returns None for any other."""
    name = getattr(func, "__name__", "")
    if func in recurrent.KINDS and not kwargs and not (args[5] and args[6]):
        steps, state, weights, biased, layers, _, _, *layout = args
        states = [state] if torch.is_tensor(state) else list(state)
        return tuple(recurrent.recur(name, steps, states, weights, biased, layers, *layout))
    if func is functional.embedding_bag and kwargs and args[0].dim() == 2:
        return _pool_rows(*args, **kwargs)
    if name in _WHOLE_POOLS and _is_whole_window(*args, **kwargs):
        return _WHOLE_POOLS[name](args[0], -1, keepdim=True)
    if name == "max_pool1d" and "ceil_mode" in kwargs:
        return _max_pool(*args, **kwargs)
    if func is functional.rrelu and kwargs and not kwargs["training"]:
        return functional.leaky_relu(args[0], (kwargs["lower"] + kwargs["upper"]) / 2)
    if func is torch.linspace:
        return _spaced(*args, **kwargs)
    return None


def _is_whole_window(
    steps: Tensor, kernel_size: Any, stride: Any = None, padding: Any = 0, *_: Any, **__: Any
) -> bool:
    """Whether a pool's one window is the whole sequence, whose length torch's pools would fix."""
    is_free = isinstance(kernel_size, torch.SymInt)
    return is_free and str(kernel_size) == str(steps.shape[-1]) and not padding


def _spaced(start: Any, end: Any, steps: Any, **options: Any) -> Tensor | None:
    """Computes `linspace` for a free number of steps, which export would fix."""
    if not isinstance(steps, torch.SymInt):
        return None
    count: Any = steps
    places = torch.arange(count, dtype=torch.float32)
    spaced: Tensor = start + (end - start) * places / places[-1].clamp(min=1)
    return spaced.to(options.get("device"), options.get("dtype"))


def _max_pool(steps: Tensor, window: Any, **options: Any) -> Tensor:
    """Pools an image of one line, because export fixes the length that `max_pool1d` is given."""

    def pair(height: int, width: Any) -> list[int]:
        return [height, *([width] if isinstance(width, int) else width)]

    stride, padding, dilation = options["stride"] or window, options["padding"], options["dilation"]
    sizes = pair(1, window), pair(1, stride), pair(0, padding), pair(1, dilation)
    return torch.max_pool2d(steps.unsqueeze(-2), *sizes, options["ceil_mode"]).squeeze(-2)


def _pool_rows(ids: Tensor, table: Tensor, **options: Any) -> Tensor:
    """Pools a matrix as torch does, with offsets whose count export can tell is the batch size."""
    options["offsets"] = (
        torch.arange(ids.shape[0], dtype=ids.dtype, device=ids.device) * ids.shape[1]
    )
    options["include_last_offset"] = False
    if options["per_sample_weights"] is not None:
        options["per_sample_weights"] = options["per_sample_weights"].reshape(-1)
    return functional.embedding_bag(ids.reshape(-1), table, **options)


@contextmanager
def without_fused_attention(module: nn.Module) -> Iterator[None]:
    """Turns off torch's fused transformer kernels, and keeps the answers that they give a row."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    with ExitStack() as stack:
        for part in module.modules() if was_enabled else ():
            if isinstance(part, nn.TransformerEncoder) and getattr(
                part, "use_nested_tensor", False
            ):
                stack.enter_context(_zeroing_padding(part))
        stack.callback(torch.backends.mha.set_fastpath_enabled, was_enabled)
        torch.backends.mha.set_fastpath_enabled(False)
        yield


@contextmanager
def _zeroing_padding(encoder: nn.TransformerEncoder) -> Iterator[None]:
    """At inference, the encoder gives zeros for the padding of a row that is padded at its end."""
    forward = nn.TransformerEncoder.forward

    def run(*args: Any, **kwargs: Any) -> Tensor:
        given = inspect.signature(forward).bind(encoder, *args, **kwargs).arguments
        padding = given.get("src_key_padding_mask")
        if padding is None or given.get("mask") is not None or given["src"].dim() != 3:
            return forward(encoder, *args, **kwargs)
        kept = (padding == 0).float()
        places = torch.arange(kept.shape[1], device=kept.device)
        is_past_end = (places >= kept.sum(1, keepdim=True)).float()
        has_no_gaps = ((kept * is_past_end).sum(1, keepdim=True) == 0).float()
        dropped = (is_past_end * has_no_gaps != 0).unsqueeze(2)
        with encoder.layers[-1].register_forward_hook(lambda _, __, y: y.masked_fill(dropped, 0)):
            return forward(encoder, *args, **kwargs)

    is_stock = getattr(encoder.forward, "__func__", None) is forward
    with patch.object(encoder, "forward", run if is_stock else encoder.forward):
        yield
