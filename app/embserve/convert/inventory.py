"""Lists what a live module holds, under paths that are the same however it is sharded."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from embserve.convert.attributes import tensors_under
from embserve.convert.bands import Blocks, Place, whole
from embserve.convert.managed import ManagedMap
from embserve.convert.team import Team
from embserve.convert.torchrec_types import is_quantized, is_torchrec
from embserve.errors import ModelError

SHARDED = "ShardedEmbeddingBagCollection", "ShardedEmbeddingCollection"
_FUSED = "FusedEmbeddingBagCollection", "FusedEmbeddingCollection"
MANAGED = "ManagedCollisionCollection", "ShardedManagedCollisionCollection"
_PRUNED = "ITEPEmbeddingBagCollection", "ITEPEmbeddingCollection"
_SHARDED_WRAPPERS = (
    "ShardedFeatureProcessedEmbeddingBagCollection",
    "BaseShardedManagedCollisionEmbeddingCollection",
)
# Of the children of a quantized collection, only these are no part of its tables.
_BEFORE_LOOKUPS = "feature_processor", "_managed_collision_collection"
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_STEP = re.compile(r"[.\[]|$")


@dataclass(frozen=True)
class KernelTable:
    """A table of a sharded, fused or quantized collection, which only FBGEMM's kernels read."""

    collection: Any
    config: Any
    key: str  # In the collection's state dict.

    @property
    def shape(self) -> tuple[int, int]:
        return self.config.num_embeddings, self.config.embedding_dim


class Inventory:
    """Making one takes no collective call, and no time in proportion to the tables."""

    def __init__(self, module: nn.Module, wanted: Collection[str] | None = None) -> None:
        """Given `wanted`, it looks for no other paths among the module's plain attributes."""
        # The parameters, the buffers and the other tensors that attributes hold.
        self.tensors: dict[str, torch.Tensor] = {}
        self.kernel_tables: dict[str, KernelTable] = {}
        self.maps: dict[str, Any] = {}  # The managed-collision modules.
        self.table_names: dict[str, str] = {}  # TorchRec's name for each of its tables.
        self.opaque: list[nn.Module] = []  # The modules that `torch.export` must not see.
        self.process_group: Any = None
        self.is_pipelined = False  # A training pipeline has taken over a collection's `forward`.
        self.empty_buffers: set[str] = set()
        self._holders: dict[str, nn.Module] = {}
        self._parameters: dict[int, tuple[str, nn.Parameter]] = {}
        self._seen: set[int] = set()
        self._states: dict[nn.Module, dict[str, Any]] = {}
        self._walk(module, "")
        self._take_attributes(wanted)

    def keep_unchanged(self, later: "Inventory") -> None:
        """Drops what running the module has replaced or filled, since that is a cache."""
        self.tensors = {p: t for p, t in self.tensors.items() if later.tensors.get(p) is t}
        self.empty_buffers &= later.empty_buffers

    @property
    def learnt_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each table and parameter. Tied ones are listed once."""
        shapes = {path: tuple(own.shape) for path, own in self._parameters.values()}
        return shapes | {path: table.shape for path, table in self.kernel_tables.items()}

    def require_runnable(self, has_jagged_example: bool) -> None:
        if self.is_pipelined:
            raise ModelError("a training pipeline holds the model: call `pipeline.detach()` first")
        for path in self.table_names.keys() & self.tensors.keys():
            if self.tensors[path].is_meta:
                raise ModelError(
                    f"table {path!r} is on the meta device: save the model once it has weights, "
                    "as it does after `DistributedModelParallel`"
                )
        if self.opaque and not has_jagged_example:
            raise ModelError(
                f"a model with a {type(self.opaque[0]).__name__} that is sharded, quantized or "
                "managed must take its ids as a KeyedJaggedTensor: give one in the example"
            )

    def state_of(self, table: KernelTable) -> dict[str, Any]:
        """Returns the state dict of the table's collection, which is taken once for all its tables.

        Taking it writes back the rows that a GPU has cached.
        """
        if table.collection not in self._states:
            self._states[table.collection] = table.collection.state_dict()
        return self._states[table.collection]

    def blocks(self) -> dict[str, Blocks]:
        """Returns this rank's blocks of each kernel table that isn't quantized."""
        tables = {p: t for p, t in self.kernel_tables.items() if not is_quantized(t.collection)}
        return {path: _blocks_of(path, self.state_of(t)[t.key]) for path, t in tables.items()}

    def managed_map(self, path: str, team: Team) -> ManagedMap | None:
        """Returns the whole map on the leader. Every rank must call it."""
        own = self.maps[path]
        end = own._output_global_offset + own._zch_size
        buffers = own._mch_sorted_raw_ids.cpu(), own._mch_remapped_ids_mapping.cpu()
        if not (shards := dict(reversed(team.gathered((end, buffers))))):
            return None
        raw_ids, rows = map(torch.cat, zip(*shards.values(), strict=True))
        with team.postponing():
            return ManagedMap.of(raw_ids, rows, list(shards), own.input_size())
        return None

    def _walk(self, module: Any, prefix: str) -> None:
        if id(module) in self._seen:
            return None
        self._seen.add(id(module))
        if is_torchrec(module, "DistributedModelParallel", "ShardedModule"):
            self._take_sharded(module, prefix)
        if is_torchrec(module, "DistributedModelParallel"):
            return self._walk(module.module, prefix)
        if is_torchrec(module, *MANAGED):
            return self._take_maps(module, prefix)
        if is_torchrec(module, *_PRUNED):
            raise _refusal(module, prefix, "its pruned rows can't be served: train it without ITEP")
        children = dict(module._modules)
        if has_kernel_tables(module):
            self.opaque.append(module)
            for key, config in _tables_of(module):
                self.kernel_tables[prefix + key] = KernelTable(module, config, key)
            children = {name: children.get(name) for name in _BEFORE_LOOKUPS}
        elif not is_torchrec(module, *_SHARDED_WRAPPERS):
            self._take_tensors(module, prefix)
        if is_torchrec(
            module, *SHARDED, "EmbeddingBagCollectionInterface", "EmbeddingCollectionInterface"
        ):
            self.table_names |= {prefix + key: config.name for key, config in _tables_of(module)}
        for name, child in children.items():
            if child is not None:
                self._walk(child, prefix if name == "_orig_mod" else f"{prefix}{name}.")
        return None

    def _take_sharded(self, module: Any, prefix: str) -> None:
        known = "DistributedModelParallel", *SHARDED, *MANAGED, *_SHARDED_WRAPPERS
        if not is_torchrec(module, *known):
            cure = "shard only plain, position-weighted or managed-collision collections, or save"
            raise _refusal(module, prefix, f"{cure} the model before it is sharded")
        if type(vars(module).get("forward")).__name__.endswith("PipelinedForward"):
            self.is_pipelined = True
        if is_torchrec(module, *_SHARDED_WRAPPERS):
            self.opaque.append(module)
        self.process_group = self.process_group or module._env.process_group

    def _take_maps(self, collection: Any, prefix: str) -> None:
        self.opaque.append(collection)
        for table, own in collection._managed_collision_modules.items():
            path = f"{prefix}_managed_collision_modules.{table}"
            if not is_torchrec(own, "MCHManagedCollisionModule"):
                raise _refusal(own, path, "use an MCHManagedCollisionModule, whose map is a list")
            if own._input_hash_func is not None:
                cure = (
                    "leave out its `input_hash_func`, and hash the ids before the model gets them"
                )
                raise _refusal(own, path, cure)
            self.maps[path] = own

    def _take_tensors(self, module: nn.Module, prefix: str) -> None:
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                self.tensors[prefix + name] = tensor
            if isinstance(tensor, nn.Parameter):
                self._parameters.setdefault(id(tensor), (prefix + name, tensor))
            if tensor is None and name in module._buffers:
                self.empty_buffers.add(prefix + name)
        self._holders[prefix] = module

    def _take_attributes(self, wanted: Collection[str] | None) -> None:
        starts = {path[: end.start()] for path in wanted or () for end in _STEP.finditer(path)}

        def is_wanted(path: str) -> bool:
            return wanted is None or path in starts

        for prefix, module in self._holders.items():
            for name, value in vars(module).items():
                if name not in _OF_EVERY_MODULE:
                    self.tensors.update(tensors_under(prefix + name, value, is_wanted, self._seen))


def has_kernel_tables(module: nn.Module) -> bool:
    return is_torchrec(module, *SHARDED, *_FUSED) or is_quantized(module)


def _tables_of(collection: Any) -> Iterator[tuple[str, Any]]:
    """Yields each table's key in the collection's state dict, and its config."""
    is_pooled = hasattr(collection, "_embedding_bag_configs")
    for config in collection._embedding_bag_configs if is_pooled else collection._embedding_configs:
        yield f"{'embedding_bags' if is_pooled else 'embeddings'}.{config.name}.weight", config


def _blocks_of(path: str, stored: Any) -> Blocks:
    if hasattr(stored, "local_shards"):
        shards = [(shard.metadata.shard_offsets, shard.tensor) for shard in stored.local_shards()]
    elif hasattr(stored, "to_local"):
        shards = list(
            zip(stored.to_local().local_offsets(), stored.to_local().local_shards(), strict=True)
        )
    else:
        return whole(stored)
    if not all(torch.is_tensor(own) and own.is_floating_point() for _, own in shards):
        raise ModelError(
            f"table {path!r} is not held as floats in memory: give it a float `data_type`, and a "
            "dense or fused compute kernel"
        )
    return {Place(top, len(own), left): own.detach() for (top, left), own in shards if own.numel()}


def _refusal(module: nn.Module, path: str, cure: str) -> ModelError:
    where = f" at {path.rstrip('.')!r}" if path else ""
    return ModelError(f"embserve can't import the {type(module).__name__}{where}: {cure}")
