"""Lends the user's module to an import, and gives it back as it was."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from embserve.convert.export.provenance import Provenance
from embserve.convert.export.recurrent import UNPACKED
from embserve.convert.export.stand_ins import Namespace
from embserve.convert.export.stock_layers import without_fused_attention
from embserve.convert.export.user_lines import calling, frames_of_model

# A larger buffer is a table, which costs too much to copy. Statistics and counters are smaller.
_LARGEST_COPIED_BUFFER = 1 << 20


@contextmanager
def borrowed(module: nn.Module, opaque: Collection[nn.Module] = ()) -> Iterator[None]:
    """Puts the module in eval mode. Afterwards, restores whatever running it may have changed.

    The `opaque` modules get back only their mode. They set themselves up when they first run, and
    would break if that were half undone.
    """
    modes = {part: part.training for part in opaque}
    apart = {inner for part in opaque for inner in nn.Module.modules(part)}
    parts = [part for part in module.modules() if part not in apart]
    attributes = {part: dict(vars(part)) for part in parts}
    buffers = {part: dict(part._buffers.items()) for part in parts}
    parameters = {t for part in parts for t in part._parameters.values() if t is not None}
    filled = {t for own in buffers.values() for t in own.values() if t is not None}
    memory = [(tensor, tensor.data) for tensor in parameters | filled]
    try:
        for buffer in filled:
            if buffer.layout == torch.strided and buffer.numel() <= _LARGEST_COPIED_BUFFER:
                buffer.data = buffer.data.clone()
        module.eval()
        with without_fused_attention(module), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for part, training in modes.items():
            part.train(training)
        for tensor, data in memory:
            tensor.data = data
        for part, own in attributes.items():
            vars(part).clear()
            vars(part).update(own)
            for name, original in buffers[part].items():
                part._buffers[name] = original


class FirstRun(TorchFunctionMode):
    """Watches the first run of a borrowed module.

    A lookup with `max_norm` rescales the rows that it reads, in place. Its table is replaced by a
    copy in which every row is rescaled, which is what the table becomes in use.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_flat_bags = False
        # Names a likely cause, in case the stored model's answers differ from the module's.
        self.suspicion = ""
        # The globals of each Python module whose code the model has run, by their identity.
        self.code: dict[int, Namespace] = {}
        self.provenance = Provenance()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        self.code |= {id(f.f_globals): f.f_globals for f in frames_of_model(sys._getframe())}
        if func is torch._pad_packed_sequence:
            self.suspicion = UNPACKED + calling(sys._getframe())
        if func in (functional.embedding, functional.embedding_bag):
            ids, table = args
            self.has_flat_bags |= func is functional.embedding_bag and ids.dim() == 1
            if kwargs["max_norm"] is not None:
                table.data = table.data.renorm(kwargs["norm_type"], 0, kwargs["max_norm"])
        self.has_flat_bags |= "embedding_bag" in str(func) and func is not functional.embedding_bag
        result = func(*args, **kwargs)
        self.provenance.note(getattr(func, "__name__", ""), [args, *kwargs.values()], result)
        return result
