"""Replaces the methods of TorchRec's containers that would read their tensors' data."""

import builtins
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import accumulate, islice
from typing import Any

import torch
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse import jagged_tensor
from torchrec.sparse.jagged_tensor import (
    ComputeKJTToJTDict,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)

from embserve.convert.export.stand_ins import StandIn, for_symbols
from embserve.convert.torchrec.example import keyed
from embserve.convert.torchrec.ledger import Ledger


def stand_ins(ledger: Ledger, has_free_length: bool) -> Iterator[StandIn]:
    def bags(kjt: KeyedJaggedTensor, compute_offsets: bool = True) -> dict[str, JaggedTensor]:
        keys, weights = kjt.keys(), kjt.weights_or_none()
        joined = [kjt.values(), kjt.lengths(), *([] if weights is None else [weights])]
        parts = zip(keys, *(ledger.by_key(own, len(keys)) for own in joined if keys), strict=True)
        return {
            key: JaggedTensor(ids, *rest, lengths=lengths) for key, ids, lengths, *rest in parts
        }

    def permute(kjt: KeyedJaggedTensor, indices: list[int], *_: Any, **__: Any) -> Any:
        items = list(bags(kjt).items())
        return keyed(dict(items[index] for index in indices))

    def split(kjt: KeyedJaggedTensor, segments: list[int]) -> list[KeyedJaggedTensor]:
        items = iter(bags(kjt).items())
        return [keyed(dict(islice(items, count))) for count in segments]

    def sizes(kjt: KeyedJaggedTensor) -> list[int]:
        return [bag.values().shape[0] for bag in bags(kjt).values()]

    methods: dict[str, Callable[..., Any]] = {
        "to_dict": bags,
        "__getitem__": lambda kjt, key: bags(kjt)[key],
        "permute": permute,
        "split": split,
        "sync": lambda kjt: kjt,
        "length_per_key": sizes,
        "offset_per_key": lambda kjt: [0, *accumulate(sizes(kjt))],
        "from_jt_dict": lambda jt_dict: keyed(jt_dict),
    }
    yield from (_on_this_thread(KeyedJaggedTensor, name, own) for name, own in methods.items())
    yield _on_this_thread(ComputeKJTToJTDict, "forward", lambda _, kjt: bags(kjt))
    yield _on_this_thread(KTRegroupAsDict, "forward", _regroup_as_dict)
    yield _on_this_thread(KeyedTensor, "regroup", _regroup)
    for name in "regroup_kts", "permute_multi_embedding":
        yield _on_this_thread(jagged_tensor, name, _regroup)
    if has_free_length:
        for name, symbolic in (
            ("int", torch.sym_int),
            ("min", torch.sym_min),
            ("max", torch.sym_max),
        ):
            on_sizes = partial(_on_sizes, ledger, getattr(builtins, name), symbolic)
            yield for_symbols(builtins, name, on_sizes, torch.Tensor)


def _on_sizes(ledger: Ledger, builtin: Any, symbolic: Any, *args: Any, **kwargs: Any) -> Any:
    """Computes `int`, `min` or `max` of a longest length, which the builtin would fix."""
    sizes = [ledger.number(own) for own in (args[0] if isinstance(args[0], list | tuple) else args)]
    if kwargs or not all(isinstance(size, int | torch.SymInt) for size in sizes):
        return builtin(*args, **kwargs)
    return reduce(symbolic, sizes)


def _regroup(keyed_tensors: Sequence[KeyedTensor], groups: list[list[str]]) -> list[torch.Tensor]:
    homes = {key: own for own in keyed_tensors for key in own.keys()}  # noqa: SIM118
    axis = keyed_tensors[0].key_dim()
    return [torch.cat([homes[key][key] for key in group], axis) for group in groups]


def _regroup_as_dict(module: Any, keyed_tensors: Sequence[KeyedTensor]) -> dict[str, torch.Tensor]:
    groups = module.embedding_cast(_regroup(keyed_tensors, module._groups))
    return dict(zip(module._keys, groups, strict=True))


def _on_this_thread(home: Any, name: str, replacement: Callable[..., Any]) -> StandIn:
    """A data loader may go on using the real method meanwhile."""
    original, thread = getattr(home, name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    is_static = isinstance(inspect.getattr_static(home, name), staticmethod)
    return StandIn(home, name, staticmethod(call) if is_static else call)
