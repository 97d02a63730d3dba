"""Chooses the device that runs a model, and the tables that go into the GPU's memory."""

import logging

import torch

from embserve.errors import ModelError
from embserve.model.manifest import TOWER, Manifest
from embserve.tables import cuda

_log = logging.getLogger("embserve.model")
# GPU memory that is kept free for activations, CUDA graphs and cuBLAS.
_RESERVED_BYTES = 2 << 30


def choose_device(wanted: str | torch.device) -> torch.device:
    """`wanted` is cpu, cuda, cuda:N or auto."""
    kind, _, number = str(wanted).partition(":")
    if kind not in ("cpu", "cuda", "auto") or (number and not number.isdigit()):
        raise ModelError(f"the device must be cpu, cuda, cuda:N or auto, not {str(wanted)!r}")
    if kind == "cpu":
        return torch.device("cpu")
    reason = cuda.why_unusable(int(number) if number else None)
    if reason is None:
        return torch.device("cuda", int(number) if number else torch.cuda.current_device())
    if kind == "cuda":
        raise ModelError(f"no GPU can be used: {reason}")
    _log.warning("using the CPU, since no GPU can be used", extra={"reason": reason})
    return torch.device("cpu")


def free_table_bytes(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(0, free + cached - _RESERVED_BYTES)


def stages_on_gpu(whole: Manifest, budget: int) -> dict[str, frozenset[str]]:
    """Shares the budget among a version's stages. The item tower stays on the host."""
    chosen: dict[str, frozenset[str]] = dict.fromkeys(whole.stages, frozenset())
    for stage, own in whole.stages.items():
        if stage != TOWER:
            # The dense stage reads a scored table, so that table must be where that stage runs.
            chosen[stage] = tables_on_gpu(own, budget) | {*filter(None, [own.scored_table])}
            budget -= sum(table.bytes for table in own.tables if table.name in chosen[stage])
    return chosen


def tables_on_gpu(manifest: Manifest, budget: int) -> frozenset[str]:
    """Picks the smallest tables first, because each table saves the host about the same work."""
    chosen = []
    for table in sorted(manifest.tables, key=lambda table: table.bytes):
        budget -= table.bytes
        if budget < 0:
            break
        chosen.append(table.name)
    return frozenset(chosen)
