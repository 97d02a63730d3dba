"""Finds a state dict's managed-collision (ZCH) maps, and gives them to their tables' inputs."""

import torch

from embserve.convert import managed
from embserve.convert.converted import Converted
from embserve.convert.managed import ManagedMap
from embserve.convert.spec.schema import Spec, TableSpec
from embserve.convert.state_dict.unused import not_ignored, shared_depth
from embserve.convert.state_dict.weights import Weights
from embserve.errors import ModelError
from embserve.storage.vocabulary_file import NO_KEY

_RAW_IDS, _ROWS, _SEGMENTS = (
    "_mch_sorted_raw_ids",
    "_mch_remapped_ids_mapping",
    "_output_segments_tensor",
)


def with_managed_maps(model: Converted, weights: Weights, spec: Spec) -> Converted:
    maps: dict[str, ManagedMap] = {}
    files: dict[str, str] = {}
    for table in model.manifest.tables:
        module = module_of(weights, weights.table_key(table.name))
        if module and not_ignored([module + _RAW_IDS], spec.ignore, weights.state):
            file = managed.file_of(len(maps))
            own = spec.tables.get(table.name, TableSpec())
            maps[file] = _read(weights, module, table.name, table.rows, own.input_hash_size)
            files |= {f.ids: file for f in model.manifest.features if f.table == table.name}
            weights.used |= keys_of(weights, module)
    return managed.with_maps(model, maps, files)


def module_of(weights: Weights, table_key: str) -> str | None:
    """Returns the prefix of the keys of the table's map, if the state dict has the whole map."""
    name = table_key.removesuffix(".weight").rpartition(".")[2]
    namesakes = [key for key in weights.matrices if key.endswith(f".{name}.weight")]
    for key in weights.state:
        if f".{key}".endswith(f"._managed_collision_modules.{name}.{_RAW_IDS}"):
            depths = {table: shared_depth(key, table) for table in namesakes}
            nearest = [table for table, depth in depths.items() if depth == max(depths.values())]
            if nearest == [table_key] and key.removesuffix(_RAW_IDS) + _ROWS in weights.state:
                return key.removesuffix(_RAW_IDS)
    return None


def keys_of(weights: Weights, module: str) -> set[str]:
    return {key for key in weights.state if key.startswith(module)}


def _read(
    weights: Weights, module: str, table: str, rows: int, hash_size: int | None
) -> ManagedMap:
    state = weights.state
    segments = state[module + _SEGMENTS][:].tolist() if module + _SEGMENTS in state else []
    ends = sorted({end for end in segments if 0 < end < rows} | {rows})
    raw_ids, places = (state[module + name][:].long() for name in (_RAW_IDS, _ROWS))
    found = ManagedMap.of(raw_ids, places, ends, hash_size or managed.INPUT_HASH_SIZE)
    # A shard holds only ids that were sent to it, so the known ids bear the range out.
    is_known = raw_ids != NO_KEY
    holders = torch.bucketize(places[is_known], torch.tensor(ends), right=True)
    if not torch.equal(holders, found.shards_of(raw_ids[is_known])):
        raise ModelError(
            f"the managed-collision map of {table!r} was sharded, and its ids don't lie as "
            f"{'that' if hash_size else 'the default'} range would divide them: give the module's "
            f"`input_hash_size` under [tables.{table}] in the spec"
        )
    return found
