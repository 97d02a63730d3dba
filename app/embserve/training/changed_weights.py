"""Finds the constants and the managed-collision maps that differ from what is stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embserve.convert.inventory import Inventory
from embserve.convert.managed import ManagedMap
from embserve.errors import ModelError
from embserve.model.origins import CONSTANT
from embserve.model.preprocessing import Vocabulary
from embserve.updates.weights import Weights


def changed_constants(constants: Weights, stored: Weights) -> Weights:
    """Returns copies. An infinity passes only where the stored constant has it, as a mask does."""
    changed = {}
    for name, new in constants.items():
        old, about = stored[name], repr(name.removesuffix(CONSTANT))
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ModelError(
                f"the weight {about} is {new.dtype} {list(new.shape)}, but {old.dtype} "
                f"{list(old.shape)} in the version: save the model as a new version"
            )
        if not (same := new == old).all():
            if not (same | np.isfinite(new)).all():
                raise ModelError(f"the weight {about} holds a NaN or an infinity")
            changed[name] = new.copy()
    return changed


def map_stamps(inventory: Inventory, paths: Mapping[str, str]) -> dict[str, Any]:
    """Takes each vocabulary file's module. A stamp changes whenever this rank's map does."""
    buffers = {
        file: (own._mch_sorted_raw_ids, own._mch_remapped_ids_mapping)
        for file, path in paths.items()
        for own in [inventory.maps[path]]
    }
    return {file: [(t.data_ptr(), t._version) for t in own] for file, own in buffers.items()}


def keys_of(managed: ManagedMap, about: Vocabulary) -> NDArray[np.int64]:
    if managed.sharding != (about.defaults, about.default_span):
        raise ModelError(
            "a managed-collision table is sharded otherwise than when it was saved, which gives "
            "unknown ids other rows: save the model as a new version"
        )
    return managed.keys
