"""Encodes and decodes table rows, in the layout that `csrc/tables/row_format.h` defines."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch

from embserve import _native

RowType = Literal["fp32", "fp16", "bf16", "int8", "int4", "int2"]
ROW_TYPES: tuple[RowType, ...] = get_args(RowType)
FLOAT_TYPES: dict[RowType, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
_CHUNK_ELEMENTS = 1 << 22


@dataclass(frozen=True, eq=False)
class Table:
    # The encoded rows. They are uint8, so that a cast such as `module.half()` leaves them alone.
    data: torch.Tensor
    dim: int
    dtype: RowType

    def __post_init__(self) -> None:
        width = _native.row_bytes(self.dtype, self.dim)
        data = self.data
        if data.dtype != torch.uint8 or data.shape[1:] != (width,) or not data.is_contiguous():
            raise ValueError(
                f"{self.dtype} rows of width {self.dim} are contiguous uint8 of shape "
                f"[rows, {width}], not {data.dtype} of shape {list(data.shape)}"
            )

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    def to(self, device: torch.device) -> "Table":
        return replace(self, data=self.data.to(device))

    def dequantize(self) -> torch.Tensor:
        """Returns the table's values in fp32, as lookups see them."""
        if self.dtype in FLOAT_TYPES:
            return self.data.view(FLOAT_TYPES[self.dtype]).to(torch.float32, copy=True)
        bits = int(self.dtype.removeprefix("int"))
        shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=self.data.device)
        codes = (self.data[:, :-8, None] >> shifts & (2**bits - 1)).flatten(1)[:, : self.dim]
        scale, bias = self.data[:, -8:].contiguous().view(torch.float32).split(1, dim=1)
        values: torch.Tensor = codes * scale + bias
        return values


def row_type_of(weight: torch.Tensor) -> RowType:
    """Returns the row type that matches the dtype of `weight`, or fp32 if none does."""
    return next((name for name, kept in FLOAT_TYPES.items() if kept == weight.dtype), "fp32")


def encode_rows(weight: torch.Tensor, dtype: RowType, first: int = 0) -> Iterator[torch.Tensor]:
    """Yields a float matrix's encoded rows in chunks, to bound the memory that encoding takes.

    In errors, the matrix's rows are numbered from `first`.
    """
    step = max(1, _CHUNK_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), step):
        chunk = weight[start : start + step].detach().cpu()
        data, bad_row = _cast(chunk, dtype) if dtype in FLOAT_TYPES else _quantize(chunk, dtype)
        if bad_row >= 0:
            finite = bool(chunk[bad_row].isfinite().all())
            problem = f"values too large for {dtype}" if finite else "a NaN or an infinity"
            raise ValueError(f"row {first + start + bad_row} holds {problem}")
        yield data


def _cast(chunk: torch.Tensor, dtype: RowType) -> tuple[torch.Tensor, int]:
    values = chunk.to(FLOAT_TYPES[dtype]).contiguous()
    finite = all(extreme.isfinite() for extreme in values.aminmax())
    bad_row = -1 if finite else int(values.isfinite().all(dim=1).byte().argmin())
    return values.view(-1).view(torch.uint8).view(len(chunk), -1), bad_row


def _quantize(chunk: torch.Tensor, dtype: RowType) -> tuple[torch.Tensor, int]:
    values = chunk.float().contiguous()
    rows, dim = values.shape
    data = torch.empty(rows, _native.row_bytes(dtype, dim), dtype=torch.uint8, device="cpu")
    threads = torch.get_num_threads()
    return data, _native.quantize_rows(
        values.data_ptr(), rows, dim, dtype, data.data_ptr(), threads
    )
