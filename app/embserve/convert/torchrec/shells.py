"""Replaces the modules that export can't trace by plain ones whose tables take no memory."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torchrec.distributed.types import LazyNoWait
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    get_embedding_names_by_table,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from embserve.convert.inventory import MANAGED, Inventory, has_kernel_tables
from embserve.convert.torchrec.example import keyed
from embserve.convert.torchrec_types import is_torchrec
from embserve.errors import ModelError

# Takes ids and the path of a managed-collision module, and returns what stands for their rows.
_Mapper = Callable[[torch.Tensor, str], torch.Tensor]


class Shells:
    def __init__(
        self,
        inventory: Inventory,
        device: torch.device,
        mapped: _Mapper,
    ) -> None:
        self._inventory, self._device, self._mapped = inventory, device, mapped
        self.tables: dict[str, torch.Tensor] = {}  # The stand-in for each kernel table, by path.

    @contextmanager
    def in_place(self, root: nn.Module) -> Iterator[nn.Module]:
        """Yields the root, or its shell if the root itself needs one."""
        with ExitStack() as stack:
            shells: dict[nn.Module, nn.Module] = {}

            def replaced(module: nn.Module) -> nn.Module:
                if module not in shells:
                    own = shells[module] = self._shell(module).eval()
                    # Under row-wise sharding, a processor expects positions in place of weights.
                    if getattr(own, "_pre_processed", False):
                        stack.enter_context(patch.object(own, "_pre_processed", False))
                    for name, child in list(own._modules.items()):
                        if child is not None and (new := replaced(child)) is not child:
                            stack.enter_context(patch.dict(own._modules, {name: new}))
                return shells[module]

            yield replaced(root)

    def _shell(self, module: Any) -> Any:
        if is_torchrec(module, "DistributedModelParallel"):
            return self._shell(module.module)
        if is_torchrec(module, *MANAGED):
            paths = {own: path for path, own in self._inventory.maps.items()}
            maps = module._managed_collision_modules
            return _Maps(
                {f: paths[maps[t]] for f, t in module._feature_to_table.items()}, self._mapped
            )
        if is_torchrec(module, "BaseShardedManagedCollisionEmbeddingCollection"):
            collection = self._collection(module._embedding_module)
            maps, is_shown = module._managed_collision_collection, module._return_remapped_features
            return _Managed(collection, maps, lambda *pair: tuple(map(LazyNoWait, pair)), is_shown)
        if is_torchrec(module, "ShardedFeatureProcessedEmbeddingBagCollection"):
            collection, own = (
                self._collection(module._embedding_bag_collection),
                module._feature_processors,
            )
            shell = FeatureProcessedEmbeddingBagCollection(
                collection, own if module._is_collection else dict(own)
            )
        elif has_kernel_tables(module):
            shell = self._collection(module)
            if hasattr(module, "_managed_collision_collection"):
                return _Managed(
                    shell, module._managed_collision_collection, lambda *pair: pair, True
                )
            if hasattr(module, "feature_processor"):
                shell = FeatureProcessedEmbeddingBagCollection(shell, module.feature_processor)
        else:
            return module
        if is_torchrec(module, "ShardedModule"):
            shell.register_forward_hook(lambda _, __, result: LazyNoWait(result))
        return shell

    def _collection(self, real: Any) -> Any:
        if getattr(real, "_output_dtype", torch.float32) != torch.float32:
            raise ModelError(
                "a quantized collection must give floats: set `output_dtype=torch.float`"
            )
        tables = {p: t for p, t in self._inventory.kernel_tables.items() if t.collection is real}
        configs, meta = (
            _in_order_of_results(real, [t.config for t in tables.values()]),
            torch.device("meta"),
        )
        if hasattr(real, "_embedding_bag_configs"):
            shell = EmbeddingBagCollection(configs, real._is_weighted, meta)
        else:
            shell = EmbeddingCollection(configs, meta, real._need_indices)
        for path, table in tables.items():
            ones = torch.ones(1, 1, device=self._device).expand(table.shape)
            self.tables[path] = nn.Parameter(ones, requires_grad=False)
            shell.get_submodule(table.key.removesuffix(".weight")).weight = self.tables[path]
        return shell


class _Maps(nn.Module):
    """Stands for a managed-collision collection. The server will have mapped the ids already."""

    def __init__(self, paths: dict[str, str], mapped: _Mapper) -> None:
        super().__init__()
        self._paths, self._mapped = paths, mapped

    def forward(self, features: KeyedJaggedTensor, **_: Any) -> KeyedJaggedTensor:
        bags, rows = features.to_dict(), {}
        for key, path in self._paths.items():
            ids = self._mapped(bags[key].values(), path)
            rows[key] = JaggedTensor(ids, bags[key].weights_or_none(), bags[key].lengths())
        return keyed(rows)

    def evict(self) -> dict[str, None]:
        return {}


class _Managed(nn.Module):
    def __init__(
        self, collection: nn.Module, maps: nn.Module, pack: Callable[..., Any], shows_ids: bool
    ) -> None:
        super().__init__()
        self.collection, self.maps, self._pack, self._shows_ids = collection, maps, pack, shows_ids

    def forward(self, features: KeyedJaggedTensor) -> Any:
        mapped = self.maps(features)
        return self._pack(self.collection(mapped), mapped if self._shows_ids else None)


def _in_order_of_results(real: Any, configs: list[Any]) -> list[Any]:
    """A collection groups its tables by kernel, and a model may read the results by position."""
    groups = getattr(real, "_embedding_names_per_sharding", None)
    groups = groups or getattr(real, "_embedding_names_by_batched_tables", {}).values()
    order = list(chain(*groups) if groups else real._embedding_names)
    names = get_embedding_names_by_table(configs)
    places = [order.index(own[0]) if own and own[0] in order else 0 for own in names]
    return [configs[index] for index in sorted(range(len(configs)), key=places.__getitem__)]
