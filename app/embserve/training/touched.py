"""Notes which rows the optimizers have touched, for those that are known to touch no others."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from embserve.convert.export.lowering import memory_of
from embserve.convert.inventory import Inventory
from embserve.convert.torchrec_types import is_torchrec
from embserve.training.digests import Ids, distinct

# The settings with which each of these optimizers would also move rows that have no gradient.
_SPARSE: dict[type, tuple[str, ...]] = {
    torch.optim.SGD: ("momentum", "weight_decay"),
    torch.optim.Adagrad: ("weight_decay",),
    torch.optim.SparseAdam: (),
}


@dataclass
class _Record:
    block: torch.Tensor  # Holding it keeps another tensor from getting its address.
    version: int  # Torch counts a tensor's changes in place, apart from those through `.data`.
    is_known: bool = True  # Nothing but a sparse step has changed the block.
    has_stepped: bool = False
    ids: list[torch.Tensor] = field(default_factory=list)
    count: int = 0

    def add(self, ids: torch.Tensor) -> None:
        self.ids.append(ids)
        self.count += len(ids)
        if self.count > 2 * len(self.block):
            self.ids = [torch.cat(self.ids).unique()]
            self.count = len(self.ids[0])


class Touched:
    """Its hooks go when it does. Autograd may call them on threads of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[object, _Record] = {}
        self._of_parameter: dict[int, _Record] = {}
        self._of_kernel: dict[Any, list[_Record | None]] = {}
        self._hooks = [
            optimizers.register_optimizer_step_pre_hook(_weakly(self._before_step)),
            optimizers.register_optimizer_step_post_hook(_weakly(self._after_step)),
        ]
        weakref.finalize(self, _remove, self._hooks)

    def take(self, block: torch.Tensor) -> Ids | None:
        """Returns the rows that may have changed since `watch`, or None if any may have."""
        with self._lock:
            own = self._records.pop(memory_of(block), None)
        if not (own and own.is_known and own.has_stepped and own.version == block._version):
            return None
        return distinct([ids.long().cpu().numpy() for ids in own.ids])

    def watch(self, blocks: Iterable[torch.Tensor], inventory: Inventory) -> None:
        """Starts again from the blocks as they are now."""
        records = {memory_of(block): _Record(block, block._version) for block in blocks}
        matrices = [
            t for t in inventory.tensors.values() if t.dim() == 2 and t.layout == torch.strided
        ]
        with self._lock:
            self._records = records
            self._of_parameter = {
                id(t): own for t in matrices if (own := records.get(memory_of(t)))
            }
            for kernel in _fused_kernels(inventory):
                if kernel not in self._of_kernel:
                    hook = _weakly(self._after_lookup)
                    self._hooks.append(kernel.register_forward_hook(hook, with_kwargs=True))
                tables = kernel.split_embedding_weights()
                self._of_kernel[kernel] = [records.get(memory_of(table)) for table in tables]

    def _before_step(self, optimizer: Any, *arguments: Any) -> None:
        with self._lock:
            for own, _, _ in self._watched_by(optimizer):
                own.is_known &= own.version == own.block._version

    def _after_step(self, optimizer: Any, *arguments: Any) -> None:
        # The optimizer's own hooks have just run, and may have cleared the gradients.
        spreading = None if optimizer._optimizer_step_post_hooks else _SPARSE.get(type(optimizer))
        with self._lock:
            for own, gradient, group in self._watched_by(optimizer):
                # A step writes once. A second write came from a closure or a hook.
                own.is_known &= own.block._version <= own.version + (gradient is not None)
                own.is_known &= spreading is not None and not any(map(group.get, spreading))
                own.is_known &= gradient is None or gradient.is_sparse
                own.has_stepped, own.version = True, own.block._version
                if own.is_known and gradient is not None:
                    own.add(gradient._indices()[0].clone())

    def _watched_by(self, optimizer: Any) -> Iterator[tuple[_Record, Any, dict[str, Any]]]:
        # TorchRec's optimizers only pass the step on, to torch's own or to none.
        for group in () if is_torchrec(optimizer, "KeyedOptimizer") else optimizer.param_groups:
            for parameter in group["params"]:
                if own := self._of_parameter.get(id(parameter)):
                    yield own, parameter.grad, group

    def _after_lookup(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """A fused kernel updates the rows in its backward pass, which may come after a push."""
        if result.requires_grad and kernel in self._of_kernel:
            given = dict(zip(("indices", "offsets"), args, strict=False)) | kwargs
            is_even = given.get("batch_size_per_feature_per_rank") is None
            offsets = given["offsets"].clone() if is_even else None
            result.register_hook(
                partial(_weakly(self._before_update), kernel, given["indices"].clone(), offsets)
            )

    def _before_update(self, kernel: Any, ids: torch.Tensor, offsets: Any, _: Any) -> None:
        tables = kernel.feature_table_map
        bags = 0 if offsets is None else (len(offsets) - 1) // len(tables)
        parts = ids.tensor_split(offsets[bags:-1:bags].tolist()) if bags else [ids] * len(tables)
        with self._lock:
            for table, part in zip(tables, parts, strict=True):
                if own := self._of_kernel[kernel][table]:
                    own.has_stepped = True
                    # The kernel takes row 0 for an id that is out of range.
                    own.add(part.where((part >= 0) & (part < len(own.block)), 0))


def _fused_kernels(inventory: Inventory) -> Iterator[Any]:
    for collection in {table.collection for table in inventory.kernel_tables.values()}:
        for lookup in getattr(collection, "_lookups", [collection]):
            for holder in getattr(lookup, "_emb_modules", ()):
                kernel = getattr(holder, "_emb_module", None)
                if type(kernel).__name__ == "SplitTableBatchedEmbeddingBagsCodegen":
                    yield kernel


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> None:
        if alive := reference():
            alive(*args)

    return call


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
