"""Turns the map of one of TorchRec's managed-collision (ZCH) modules into a vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from embserve.convert.converted import Converted
from embserve.errors import ModelError
from embserve.model.preprocessing import Vocabulary
from embserve.storage.vocabulary_file import NO_KEY

# TorchRec's default for the range of raw ids, which it divides evenly among a table's shards.
INPUT_HASH_SIZE = 2**63 - 1
_EXAMPLES = 3


@dataclass(frozen=True)
class ManagedMap:
    keys: NDArray[np.int64]  # Each row's raw id, or NO_KEY.
    # Each shard's last row, which it gives to the unknown ids among `span` consecutive raw ids.
    defaults: tuple[int, ...]
    span: int

    @staticmethod
    def of(
        raw_ids: torch.Tensor, rows: torch.Tensor, shard_ends: Sequence[int], input_hash_size: int
    ) -> "ManagedMap":
        """Takes the module's `_mch_sorted_raw_ids` and `_mch_remapped_ids_mapping`."""
        count = max(shard_ends)
        if raw_ids.shape != (count,) or not torch.equal(rows.sort().values, torch.arange(count)):
            raise ModelError(f"a managed-collision map doesn't cover its table's {count:,} rows")
        keys = np.empty(count, np.int64)
        keys[rows.numpy()] = raw_ids.numpy()
        defaults = tuple(end - 1 for end in sorted(shard_ends))
        return ManagedMap(keys, defaults, -(-input_hash_size // len(defaults)))

    @property
    def sharding(self) -> tuple[tuple[int, ...], int]:
        """A vocabulary's `defaults` and `default_span`. An unsharded map needs neither."""
        return (self.defaults, self.span) if len(self.defaults) > 1 else ((), 1)

    @cached_property
    def _order(self) -> NDArray[np.intp]:
        return self.keys.argsort()

    def shards_of(self, ids: torch.Tensor) -> torch.Tensor:
        unsigned, count = ids.long().numpy().view(np.uint64), np.uint64(len(self.defaults))
        spans = unsigned // np.uint64(self.span)
        return torch.from_numpy(np.where(spans < count, spans, unsigned % count).astype(np.int64))

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        raw, order = ids.long().numpy(), self._order
        rows = order[np.searchsorted(self.keys, raw, sorter=order).clip(max=len(order) - 1)]
        unknown = np.array(self.defaults)[self.shards_of(ids).numpy()]
        return torch.from_numpy(np.where(self.keys[rows] == raw, rows, unknown))

    def vocabulary(self, file: str) -> Vocabulary:
        known = self.keys[self.keys != NO_KEY]
        defaults, default_span = self.sharding
        return Vocabulary(
            file=file,
            entries=len(known),
            whole_numbers=True,
            examples=tuple(map(str, islice(known, _EXAMPLES))) or ("0",),
            defaults=defaults,
            default_span=default_span,
        )


def file_of(index: int) -> str:
    return f"managed_{index}.safetensors"


def with_maps(
    model: Converted, maps: Mapping[str, ManagedMap], files: Mapping[str, str]
) -> Converted:
    """`maps` has the maps by file name, and `files` the file of each input that has a map."""
    inputs = [
        replace(given, raw=own.vocabulary(file), unknown="default", default_id=own.defaults[-1])
        if (file := files.get(given.name)) and (own := maps[file])
        else given
        for given in model.manifest.inputs
    ]
    manifest = replace(model.manifest, inputs=tuple(inputs))
    return replace(model, manifest=manifest, keys={file: own.keys for file, own in maps.items()})
