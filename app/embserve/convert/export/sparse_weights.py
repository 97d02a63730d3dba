"""Exports products with a module's sparse matrices, such as a graph network's adjacency matrix.

Export can't hold a sparse tensor. Such a product becomes one operation on dense tensors, which the
import then folds if it depends only on weights.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from embserve.errors import ModelError

PRODUCT = "embserve_import.sparse_product.default"
ONLY_WITH_WEIGHTS = (
    "a sparse matrix may only multiply weights, as in `torch.sparse.mm(matrix, table.weight)`: "
    "store it with `.to_dense()`, or compute what it gives before you save"
)
# `torch.sparse.mm` is a builtin, whose own name is `_sparse_mm`.
_PRODUCTS = "_sparse_mm", "spmm", "mm", "matmul"


@torch.library.custom_op("embserve_import::sparse_product", mutates_args=())
def _product(places: Tensor, values: Tensor, rows: int, dense: Tensor) -> Tensor:
    matrix = torch.sparse_coo_tensor(places, values, (rows, len(dense)), check_invariants=False)
    return matrix @ dense


@_product.register_fake
def _(places: Tensor, values: Tensor, rows: int, dense: Tensor) -> Tensor:
    return dense.new_empty(rows, *dense.shape[1:])


class _Matrix:
    def __init__(self, sparse: Tensor) -> None:
        sparse = sparse.detach().to_sparse_coo().coalesce()
        self.shape = sparse.shape
        # Export refuses even a view of a sparse tensor.
        self._places, self._values = sparse.indices().clone(), sparse.values().clone()

    def __matmul__(self, dense: Tensor) -> Any:
        return _product(self._places, self._values, self.shape[0], dense)

    def to(self, *_: Any, **__: Any) -> "_Matrix":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise ModelError(ONLY_WITH_WEIGHTS)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ not in _PRODUCTS or not torch.is_tensor(args[1]):
            raise ModelError(ONLY_WITH_WEIGHTS)
        return args[0] @ args[1]


def _is_sparse(value: Any) -> bool:
    return torch.is_tensor(value) and value.layout != torch.strided


@contextmanager
def without_sparse_tensors(module: nn.Module) -> Iterator[None]:
    """Hides each sparse attribute, buffer and parameter behind an object that export can trace."""
    with ExitStack() as stack:
        for part in module.modules():
            holders: list[Any] = [part._buffers, part._parameters, vars(part)]
            for holder, name, own in [(h, *item) for h in holders for item in h.items()]:
                is_list = type(own) is list and bool(own) and all(map(_is_sparse, own))
                if is_list or _is_sparse(own):
                    hidden = list(map(_Matrix, own)) if is_list else _Matrix(own)
                    stack.enter_context(patch.dict(holder, {name: None}))
                    stack.enter_context(patch.dict(vars(part), {name: hidden}))
        yield
