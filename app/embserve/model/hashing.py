"""`embserve.hash_ids`, which lets training code hash values exactly as the server does."""

from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from embserve import _native
from embserve.model.preprocessing import Hash, HashFunction
from embserve.model.staging import stage
from embserve.model.tensors import describe


def hash_ids(
    values: Any, size: int, *, function: HashFunction = "xxh64", seed: int = 0, first_id: int = 0
) -> NDArray[np.int64]:
    """Returns the ids that a served feature with this `hash` gives the values, for use in training.

    `values` is a string or a whole number, or an array, tensor or nested list of them. An id is
    `first_id` plus one of `size` buckets. `function` chooses the bucket from the value's text,
    which for a number is its decimal digits.
    """
    if function not in get_args(HashFunction):
        raise ValueError(f"function must be one of {get_args(HashFunction)}, not {function!r}")
    rule = Hash(function=function, seed=seed, size=size, first_id=first_id)
    given = stage("values", values)
    ids = np.empty(given.shape, np.int64)
    mapping = _native.IdMapping.hash(rule.first_id, rule.size, rule.function, rule.seed)
    _native.map_ids(mapping, describe({"values": given})[0], ids.ctypes.data)
    return ids
