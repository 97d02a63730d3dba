"""`EmbeddingTables`, which offers embserve's lookup as a torch module."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import torch

from embserve.tables import cuda, memory, ops
from embserve.tables.lookup import POOLINGS, Feature, Lookup, Pooling, check_unpooled
from embserve.tables.rows import ROW_TYPES, RowType, Table, row_type_of

Choice = TypeVar("Choice", bound=str)


class EmbeddingTables(torch.nn.Module):
    """Many embedding tables behind one lookup, for inference. Make one with `from_tensors`."""

    def __init__(
        self, tables: Sequence[Table], feature_tables: Sequence[int], poolings: Sequence[Pooling]
    ) -> None:
        super().__init__()
        self._dims = [table.dim for table in tables]
        self._dtypes = [table.dtype for table in tables]
        self._feature_tables = list(feature_tables)
        self._poolings = list(poolings)
        for index, table in enumerate(tables):
            self.register_buffer(f"table_{index}", table.data)
        self.register_load_state_dict_post_hook(_plan_again)  # type: ignore[no-untyped-call]
        self._plan()

    @classmethod
    def from_tensors(
        cls,
        weights: Sequence[torch.Tensor],
        dtype: str | Sequence[str] | None = None,
        pooling: str | Sequence[str] = "sum",
        feature_tables: Sequence[int] | None = None,
    ) -> Self:
        """Copies float matrices of shape [rows, width] into tables, on the device of the first.

        `dtype` is fp32, fp16, bf16, int8, int4 or int2, and by default each table keeps its own.
        `pooling` is sum, mean or none. Give one name, or a name for each table or feature.
        `feature_tables` gives each feature's table. By default, each table has one feature.
        """
        weights = [torch.as_tensor(weight) for weight in weights]
        for index, weight in enumerate(weights):
            if weight.dim() != 2 or weight.shape[1] == 0 or not weight.is_floating_point():
                raise ValueError(
                    f"table {index} must be a float matrix with at least one column, "
                    f"not {weight.dtype} of shape {list(weight.shape)}"
                )
        features = list(range(len(weights)) if feature_tables is None else feature_tables)
        if not features or not all(0 <= table < len(weights) for table in features):
            raise ValueError(
                f"there must be features, each naming one of the {len(weights)} tables"
            )
        dtypes: list[RowType] = [row_type_of(weight) for weight in weights]
        if dtype is not None:
            dtypes = _one_each("dtype", dtype, ROW_TYPES, len(weights))
        poolings = _one_each("pooling", pooling, POOLINGS, len(features))
        check_unpooled([weights[table].shape[1] for table in features], poolings)
        return cls(memory.build_tables(weights, dtypes), features, poolings).to(weights[0].device)

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor,
        weights: torch.Tensor | None = None,
        *,
        status: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Looks up `ids`, pools each bag, and returns an fp32 tensor of shape [B, sum of widths].

        `ids` holds the first feature's B bags, then the second feature's, and so on. `offsets` has
        the features x B + 1 boundaries of the bags, and `weights` has a factor for each id.
        Unpooled tables return [ids, width].

        A bad id raises IndexError, and bad offsets raise ValueError, so on a GPU the call waits for
        the kernel. It neither waits nor raises under CUDA graph capture, or if you pass `status`.
        A bag with a bad id then becomes NaN. `status` is one int32 on the tables' device, and is
        set to 0 (good), 1 (a bad id) or 2 (bad offsets).
        """
        if not torch.compiler.is_compiling():
            return self._lookup(ids, offsets, weights, status)
        if status is not None:
            raise ValueError("a compiled or exported lookup raises its faults, and takes no status")
        result: torch.Tensor = ops.lookup(
            self._data(),
            self._dims,
            ",".join(self._dtypes),
            self._feature_tables,
            ",".join(self._poolings),
            ids,
            offsets,
            None if weights is None else weights.detach(),
        )
        return result

    def dequantize(self, table: int) -> torch.Tensor:
        """Returns one table's values in fp32, as lookups see them."""
        return self._tables()[table].dequantize()

    def extra_repr(self) -> str:
        return ", ".join(f"{t.rows}x{t.dim} {t.dtype}" for t in self._tables())

    def _data(self) -> list[torch.Tensor]:
        return [getattr(self, f"table_{index}") for index in range(len(self._dims))]

    def _tables(self) -> list[Table]:
        return [Table(*parts) for parts in zip(self._data(), self._dims, self._dtypes, strict=True)]

    def _plan(self) -> None:
        """Rebuilds the lookup, which holds the buffers' addresses. Call it if a buffer changes."""
        tables = self._tables()
        device = tables[0].data.device
        if device.type not in ("cpu", "cuda") or any(t.data.device != device for t in tables):
            raise ValueError("the tables must all be on the CPU, or all on one CUDA device")
        pairs = zip(self._feature_tables, self._poolings, strict=True)
        self._lookup = Lookup([Feature(tables[table], pooling) for table, pooling in pairs], device)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        old = self._data()
        device = fn(old[0].new_empty(0)).device
        if device.type == "cuda" and (reason := cuda.why_unusable(device.index)):
            raise RuntimeError(f"the tables can't move to {device}: {reason}")
        # Moves all tables before replacing any, so running out of memory leaves the module intact.
        if device.type == "cpu" and old[0].is_cuda:
            homes = memory.allocate([(data.shape[0], data.shape[1]) for data in old])
            moved = [home.copy_(data) for home, data in zip(homes, old, strict=True)]
        else:
            moved = [fn(data) for data in old]
        for index, data in enumerate(moved):
            setattr(self, f"table_{index}", data)
        self._plan()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lookup"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._plan()


def _plan_again(module: EmbeddingTables, _keys: object) -> None:
    module._plan()


def _one_each(
    what: str, given: str | Sequence[str], choices: Sequence[Choice], count: int
) -> list[Choice]:
    names = [given] * count if isinstance(given, str) else list(given)
    known = {str(choice): choice for choice in choices}
    if len(names) != count:
        raise ValueError(f"{what} must be one name, or {count} of them")
    for name in names:
        if str(name).lower() not in known:
            raise ValueError(f"{what} {name!r} is not one of: {', '.join(choices)}")
    return [known[name.lower()] for name in names]
