"""The shapes that lookups are measured on, and the same tables in embserve's and FBGEMM's forms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from embserve import EmbeddingTables, _native
from embserve.tables.memory import allocate
from embserve.tables.rows import FLOAT_TYPES, RowType, Table

DTYPES: tuple[RowType, ...] = ("fp32", "fp16", "int8", "int4")
Lookup = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# The bag lengths of MLPerf's DLRM-v2.
_MULTIHOT = (3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1)


@dataclass(frozen=True)
class Shape:
    name: str
    rows: int
    dim: int
    batch: int
    lengths: tuple[int, ...]  # The bag length of each table.

    def offsets(self, device: str) -> torch.Tensor:
        lengths = torch.tensor(self.lengths).repeat_interleave(self.batch)
        return torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)]).int().to(device)

    def fresh_ids(self, calls: int, device: str) -> torch.Tensor:
        size = calls, self.batch * sum(self.lengths)
        return torch.randint(self.rows, size, dtype=torch.int32, device=device)

    def first_rows(self, device: str) -> torch.Tensor:
        """Returns the offset to add to each id, so that it indexes the concatenated tables."""
        starts = torch.arange(len(self.lengths), dtype=torch.int32) * self.rows
        return starts.repeat_interleave(torch.tensor(self.lengths) * self.batch).to(device)


SHAPES = (
    Shape("single", 200_000, 64, 1, (4,) * 26),
    Shape("onehot", 200_000, 64, 256, (1,) * 26),
    Shape("multihot", 200_000, 128, 128, _MULTIHOT),
    Shape("heavy", 500_000, 64, 64, (80,) * 8),
)


def random_tables(shape: Shape, dtype: RowType, device: str) -> list[Table]:
    """Returns random tables whose scales and biases fit fp16, so FBGEMM holds the same values."""
    sizes = [(shape.rows, _native.row_bytes(dtype, shape.dim))] * len(shape.lengths)
    if device == "cpu":
        matrices = allocate(sizes)  # The same allocator that the server uses.
    else:
        matrices = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
    for data in matrices:
        if dtype in FLOAT_TYPES:
            data.view(FLOAT_TYPES[dtype]).copy_(
                torch.rand(shape.rows, shape.dim, device=device) - 0.5
            )
        else:
            data.view(torch.int32).random_()
            affine = torch.rand(shape.rows, 2, device=device).half().float()
            data[:, -8:] = affine.view(torch.uint8)
    return [Table(data, shape.dim, dtype) for data in matrices]


def as_embserve(tables: Sequence[Table]) -> EmbeddingTables:
    return EmbeddingTables(tables, range(len(tables)), ["sum"] * len(tables))


def as_fbgemm(tables: Sequence[Table]) -> Lookup:
    """Returns FBGEMM's lookup with fp32 output like embserve's. Bounds checks are off for speed."""
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
        BoundsCheckMode,
        EmbeddingLocation,
    )
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    device = tables[0].data.device
    place = EmbeddingLocation.HOST if device.type == "cpu" else EmbeddingLocation.DEVICE
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", table.rows, table.dim, SparseType(table.dtype), place) for table in tables],
        device=device,
        output_dtype=SparseType.FP32,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    module.initialize_weights()
    for table, (codes, affine) in zip(tables, module.split_embedding_weights(), strict=True):
        codes.copy_(table.data[:, : codes.shape[1]])
        if affine is not None:
            affine.copy_(
                table.data[:, -8:].contiguous().view(torch.float32).half().view(torch.uint8)
            )
    return module


def concatenated(tables: Sequence[Table]) -> torch.Tensor:
    return torch.cat([table.data for table in tables]).view(FLOAT_TYPES[tables[0].dtype])


def by_row(feature_major: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Rearranges `embedding_bag`'s result to match the other lookups. This is never timed."""
    return feature_major.view(-1, shape.batch, shape.dim).transpose(0, 1).flatten(1)
