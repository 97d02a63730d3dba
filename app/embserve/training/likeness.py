"""Checks that a module can stand in for the one from which a version was saved."""

import torch

from embserve.convert.export.lowering import memory_of
from embserve.convert.export.origins import checksum_of
from embserve.convert.inventory import Inventory
from embserve.errors import ModelError
from embserve.model.origins import Sources

SAVE_AGAIN = "pass the module that was saved, or save this one as a new version"
_READ_DIRECTLY = (
    "in `forward`, compute from it on every call, without a cache and without `.item()`; then save "
    "the model again"
)


def paths_in(sources: Sources) -> set[str]:
    return {*sources.shapes, *sources.copied, *sources.aliases}


def require_renewable(sources: Sources) -> None:
    for path in (path for path, checksum in sources.copied.items() if checksum is None):
        raise ModelError(
            f"the saved model holds a copy of {path!r} that no push could renew: {_READ_DIRECTLY}"
        )


def require_same_shapes(sources: Sources, inventory: Inventory) -> None:
    learnt, tensors = inventory.learnt_shapes, inventory.tensors
    found = {path: tuple(tensors[path].shape) for path in sources.shapes.keys() & tensors.keys()}
    found |= learnt | dict.fromkeys(inventory.maps, ())
    wanted = sources.shapes | dict.fromkeys(sources.maps.values(), ())
    for path in [*wanted, *learnt, *(tensors.keys() & sources.empty_buffers)]:
        if path not in wanted:
            raise ModelError(f"the model has {path!r}, which the version lacks: {SAVE_AGAIN}")
        if path not in found:
            raise ModelError(
                f"the model lacks {path!r}, which the version has: {SAVE_AGAIN}. If that is a "
                "cache, first let the model do without it"
            )
        if found[path] != wanted[path]:
            shapes = f"{list(found[path])}, but {list(wanted[path])} in the version"
            raise ModelError(f"{path!r} has the shape {shapes}: {SAVE_AGAIN}")


def require_same_copies(sources: Sources, tensors: dict[str, torch.Tensor]) -> None:
    for path, checksum in sources.copied.items():
        if path not in tensors or checksum_of(tensors[path]) != checksum:
            raise ModelError(
                f"{path!r} has changed, but the saved model holds a copy of it that no push could "
                f"renew: save a new version. If it is to keep changing, {_READ_DIRECTLY}"
            )
    for alias, path in sources.aliases.items():
        if alias in tensors and path in tensors and not _are_alike(tensors[alias], tensors[path]):
            raise ModelError(
                f"{alias!r} and {path!r} were one tensor when the model was saved, but now differ: "
                "save the model as a new version"
            )


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return memory_of(first) == memory_of(second) or torch.equal(first.cpu(), second.cpu())
