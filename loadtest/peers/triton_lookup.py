"""A peer for the GPU lookup: an autotuned Triton-language kernel that pools all tables at once."""

import torch
import triton
import triton.language as tl

_CONFIGS = [
    triton.Config({"BAGS": bags, "STEP": step}, num_warps=warps)
    for bags, step, warps in [(1, 4, 1), (1, 16, 2), (1, 32, 4), (4, 4, 4), (8, 1, 4), (16, 1, 4)]
]


@triton.autotune(_CONFIGS, key=["batch", "count", "DIM"])
@triton.jit
def _pool(
    table,
    ids,
    offsets,
    out,
    rows,
    batch,
    count,
    DIM: tl.constexpr,
    BAGS: tl.constexpr,
    STEP: tl.constexpr,
):
    feature = tl.program_id(1).to(tl.int64)
    bag = tl.program_id(0) * BAGS + tl.arange(0, BAGS)
    begin = tl.load(offsets + feature * batch + bag, mask=bag < batch, other=0)
    end = tl.load(offsets + feature * batch + bag + 1, mask=bag < batch, other=0)
    column = tl.arange(0, DIM)
    total = tl.zeros((BAGS, STEP, DIM), tl.float32)
    for done in range(0, tl.max(end - begin), STEP):
        at = begin[:, None] + done + tl.arange(0, STEP)[None, :]
        used = at < end[:, None]
        row = feature * rows + tl.load(ids + at, mask=used, other=0)
        values = tl.load(
            table + row[:, :, None] * DIM + column[None, None, :], mask=used[:, :, None], other=0
        )
        total += values.to(tl.float32)
    place = (bag[:, None] * tl.num_programs(1) + feature) * DIM + column[None, :]
    tl.store(out + place, tl.sum(total, axis=1), mask=(bag < batch)[:, None])


def lookup(
    table: torch.Tensor, features: int, ids: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """Sums each bag, without checking ids. `table` concatenates tables of equal size."""
    batch, dim = (len(offsets) - 1) // features, table.shape[1]
    out = torch.empty(batch, features * dim, device=table.device)
    _pool[lambda config: (triton.cdiv(batch, config["BAGS"]), features)](
        table, ids, offsets, out, len(table) // features, batch, len(ids), dim
    )
    return out
