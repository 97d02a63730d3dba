"""Hashes rows, so that a trainer can tell which have changed without keeping a copy of them."""

import numpy as np
import torch
from numpy.typing import NDArray

from embserve import _native

Ids = NDArray[np.int64]
Digests = NDArray[np.uint64]
_CHUNK_BYTES = 16 << 20


def digests_of(rows: torch.Tensor) -> Digests:
    """Takes a matrix on any device."""
    digests, row_bytes = np.empty(len(rows), np.uint64), rows.shape[1] * rows.element_size()
    step, threads = max(1, _CHUNK_BYTES // row_bytes), torch.get_num_threads()
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step].cpu().contiguous()
        into = digests[start:].ctypes.data
        _native.digest_rows(chunk.data_ptr(), len(chunk), row_bytes, into, threads)
    return digests


def distinct(parts: list[Ids]) -> Ids:
    """Returns the ids in rising order, each once."""
    ids = np.sort(np.concatenate([np.empty(0, np.int64), *parts]))
    return np.compress(np.diff(ids, prepend=-1) != 0, ids)
