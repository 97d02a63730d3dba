"""The operation with which a graph scores every row of one of the model's tables.

The graph reads the table where it lies, so the table is stored once, and row updates reach it.
"""

from collections.abc import Sequence

import torch

from embserve.tables.rows import RowType, Table

TABLE_PRODUCT = "embserve.table_product"
# The constant that holds the table's encoded rows. It is never stored: each load binds it.
TABLE_CONSTANT = "scored table"
_ROWS_DECODED_AT_ONCE = 1 << 16


def table_product(
    vectors: torch.Tensor,
    data: torch.Tensor,
    *,
    row_type: RowType,
    start: int,
    stop: int,
    rows: int,
    padding: Sequence[int],
) -> torch.Tensor:
    """Returns `vectors @ table[start:stop].T`.

    Only `:recommend` uses the last two arguments: how many rows the table had at the import, and
    which of them the model treats as padding.
    """
    if not 0 <= start < stop <= rows <= len(data):
        raise IndexError(f"a table of {len(data)} rows has no rows {start} to {stop}")
    if row_type == "fp32":
        return vectors @ data[start:stop].view(torch.float32).T
    chunks = data[start:stop].split(_ROWS_DECODED_AT_ONCE)
    decoded = (Table(chunk, vectors.shape[-1], row_type).dequantize() for chunk in chunks)
    return torch.cat([vectors @ chunk.T for chunk in decoded], dim=-1)
