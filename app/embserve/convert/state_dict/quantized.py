"""Reads quantized tables that TorchRec or torch's `prepack` operations saved as bytes."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from embserve.convert.checkpoints.matrices import (
    BITS,
    Layout,
    Matrix,
    Quantized,
    Stored,
    code_bytes,
)
from embserve.convert.checkpoints.pickled import PackedCodes
from embserve.convert.spec.schema import TableSpec
from embserve.errors import ModelError
from embserve.tables.memory import round_up
from embserve.tables.rows import FLOAT_TYPES, ROW_TYPES, RowType

_log = logging.getLogger("embserve.import")
_HEAD_BYTES = 4  # TorchRec's fp16 scale and bias.
_ALIGNMENT = 16
_SAMPLE_ROWS = 4096


def unwrap(table: Stored) -> tuple[Stored, RowType | None]:
    """Returns the table's bytes, and its row type if the checkpoint records one."""
    if isinstance(table, PackedCodes):
        return table.elem, "int4" if table.N == 2 else "int2"
    return table, None


def apparent_dim(packed: Stored, dtype: RowType, only_codes: bool = False) -> int:
    """Estimates the width of TorchRec's rows, by taking trailing zero bytes for padding."""
    used = packed[:_SAMPLE_ROWS][:, _HEAD_BYTES:].any(dim=0).nonzero().flatten().tolist()
    count: int = packed.shape[1] if only_codes else max(used, default=0) + 1
    return count * 8 // BITS[dtype]


def read_bytes(
    name: str, table: Stored, spec: TableSpec, affine: tuple[Stored, Stored] | None, torchrec: bool
) -> Matrix:
    """Works out a quantized table's layout from its row size and its spec.

    `affine` holds the scales and biases if they were saved separately. `torchrec` says whether the
    table's key belongs to a TorchRec collection.
    """
    packed, known = unwrap(table)
    if known and spec.dtype not in (None, known):
        raise ModelError(f"table {name!r} holds {known} codes, but the spec says {spec.dtype}")
    dtype, width = known or spec.dtype, packed.shape[1]
    dim = spec.dim or (width * 8 // BITS[dtype] if affine and dtype in BITS else None)
    if dtype is None or dim is None:
        raise ModelError(
            f"table {name!r} is quantized, and its bytes don't say how: give its true `dim` and "
            f"its `dtype` under [tables.{name}] in the spec"
        )
    misfit = ModelError(
        f"table {name!r} has rows of {width} bytes, which {dim} {dtype} values don't give: "
        "check its `dim` and `dtype` in the spec"
    )
    if dtype in FLOAT_TYPES:
        size = dim * FLOAT_TYPES[dtype].itemsize
        if affine or width not in (size, round_up(size, _ALIGNMENT)):
            raise misfit
        return packed[:].view(FLOAT_TYPES[dtype])[:, :dim]

    codes = code_bytes(dtype, dim)
    if affine:
        if width != codes or any(part.shape.numel() != len(packed) for part in affine):
            raise misfit
        return Quantized(packed, dim, dtype, affine)
    fits: dict[Layout, bool] = {
        "torchrec": any(width == round_up(_HEAD_BYTES + codes, n) for n in (1, 8, _ALIGNMENT)),
        "prepack": width == codes + (8 if dtype == "int8" else 4),
    }
    said = spec.layout or ("torchrec" if torchrec else None)
    layouts = [layout for layout, fit in fits.items() if fit and said in (None, layout)]
    if not layouts:
        raise misfit
    if len(layouts) > 1:
        raise ModelError(
            f"table {name!r} could be in either layout: under [tables.{name}], say "
            '`layout = "torchrec"` (scale and bias first) or `"prepack"` (last)'
        )
    if layouts == ["torchrec"] and (seen := apparent_dim(packed, dtype)) > dim + 3:
        _log.warning("table %r seems to be %d wide, but the spec says %d", name, seen, dim)
    return Quantized(packed, dim, dtype, layouts[0])


def matrix_of(state: Mapping[str, Any], key: str, config: Any) -> Matrix:
    """Reads a table of a live quantized collection, from the collection's state dict."""
    dtype = config.data_type.name.lower()
    packed = getattr(state[key], "elem", state[key]).cpu()
    if dtype not in ROW_TYPES or len(packed) != config.num_embeddings:
        raise ModelError(
            f"table {config.name!r} must be unpruned, and one of: {', '.join(ROW_TYPES)}"
        )
    parts = [state.get(f"{key}_qscale"), state.get(f"{key}_qbias")]
    scale, bias = (part if part is None else part.cpu() for part in parts)
    affine = None if scale is None or bias is None else (scale, bias)
    return read_bytes(
        config.name, packed, TableSpec(dim=config.embedding_dim, dtype=dtype), affine, True
    )


def is_bytes(table: Stored) -> bool:
    return table.dtype == torch.uint8
