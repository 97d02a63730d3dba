"""The lookup as a torch op, `torch.ops.embserve.lookup`, for `torch.compile` and `torch.export`."""

from typing import cast

import torch

from embserve.tables.lookup import Feature, Lookup, Pooling, check_unpooled
from embserve.tables.rows import RowType, Table


# Lists of strings aren't allowed in an op's schema, so `dtypes` and `poolings` are comma-separated.
@torch.library.custom_op("embserve::lookup", mutates_args=())
def lookup(
    tables: list[torch.Tensor],
    dims: list[int],
    dtypes: str,
    feature_tables: list[int],
    poolings: str,
    ids: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    if any(data.device != ids.device for data in tables):
        raise ValueError(f"all tables must be on {ids.device}, where the ids are")
    check_unpooled([dims[table] for table in feature_tables], poolings.split(","))
    held = [
        Table(data, dim, cast(RowType, dtype))
        for data, dim, dtype in zip(tables, dims, dtypes.split(","), strict=True)
    ]
    features = [
        Feature(held[table], cast(Pooling, pooling))
        for table, pooling in zip(feature_tables, poolings.split(","), strict=True)
    ]
    return Lookup(features, ids.device)(ids, offsets, weights)


@lookup.register_fake
def _shape_only(
    tables: list[torch.Tensor],
    dims: list[int],
    dtypes: str,
    feature_tables: list[int],
    poolings: str,
    ids: torch.Tensor,
    offsets: torch.Tensor,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    if poolings.startswith("none"):
        shape = ids.shape[0], dims[feature_tables[0]]
    else:
        rows = (offsets.shape[0] - 1) // len(feature_tables)
        shape = rows, sum(dims[table] for table in feature_tables)
    return ids.new_empty(shape, dtype=torch.float32)
