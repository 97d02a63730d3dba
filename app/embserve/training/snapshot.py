"""Computes what a version's tables and constants would be, from a module's current weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch

from embserve.convert.bands import Blocks, whole
from embserve.convert.checkpoints.matrices import Matrix
from embserve.convert.export.program import Lowered, widened
from embserve.convert.export.sparse_weights import PRODUCT
from embserve.convert.inventory import Inventory
from embserve.convert.state_dict.quantized import matrix_of
from embserve.convert.torchrec_types import is_quantized
from embserve.errors import ModelError, first_line
from embserve.model import allowed_ops
from embserve.model.graph import Ref
from embserve.model.origins import CONSTANT, ROWS, Origins
from embserve.training.likeness import (
    SAVE_AGAIN,
    paths_in,
    require_renewable,
    require_same_copies,
    require_same_shapes,
)
from embserve.updates.weights import Weights


@dataclass(frozen=True)
class Source:
    """This rank's part of one table."""

    blocks: Blocks
    renorm: tuple[float, float] | None = None

    def as_served(self, rows: torch.Tensor) -> torch.Tensor:
        return _renormed(rows, self.renorm)


class Recipe:
    def __init__(self, origins: Origins) -> None:
        require_renewable(origins.sources)
        self.sources, self.stage = origins.sources, origins.recipe.dense
        self.fixed = origins.recipe.constants
        self.functions = {node.ref: _function(node.op) for node in self.stage.nodes}

    def outputs(self, ending: str) -> dict[str, Ref]:
        found = self.stage.outputs.items()
        return {name.removesuffix(ending): ref for name, ref in found if name.endswith(ending)}


class Snapshot:
    """Refers to the module's own memory, so it is valid until the next training step."""

    def __init__(self, recipe: Recipe, module: torch.nn.Module, leads: bool) -> None:
        """Only the rank that `leads` takes the weights that every rank has."""
        inventory = self.inventory = Inventory(module, paths_in(recipe.sources))
        require_same_shapes(recipe.sources, inventory)
        if leads:
            require_same_copies(recipe.sources, inventory.tensors)
        self.tables: dict[str, Source] = {}
        self.quantized: dict[str, Callable[[], Matrix]] = {}
        # Changes if the memory of a quantized table does.
        self.quantized_stamp: list[tuple[int, int]] = []
        self._recipe = recipe
        self._values: dict[Ref, Any] = {}
        blocks = inventory.blocks()
        for name, ref in recipe.outputs(ROWS).items():
            path = ref.name if ref.kind == "constant" else None
            if path in blocks:
                self.tables[name] = Source(blocks[path])
            elif path in inventory.kernel_tables:
                self._take_quantized(name, path)
            elif not leads:
                self.tables[name] = Source({})
            elif path:
                self.tables[name] = Source(
                    whole(inventory.tensors[path]), recipe.sources.renorms.get(path)
                )
            else:
                self.tables[name] = Source(whole(self._evaluate(ref)))

    def constants(self) -> Weights:
        """The arrays may share the module's memory."""
        outputs = self._recipe.outputs(CONSTANT).items()
        return {name + CONSTANT: widened(self._evaluate(ref)).numpy() for name, ref in outputs}

    def _take_quantized(self, name: str, path: str) -> None:
        table = self.inventory.kernel_tables[path]
        assert is_quantized(table.collection)
        state = self.inventory.state_of(table)
        codes = getattr(state[table.key], "elem", state[table.key])
        self.quantized_stamp.append((codes.data_ptr(), codes._version))
        self.quantized[name] = lambda: matrix_of(state, table.key, table.config)

    def _evaluate(self, ref: Ref) -> torch.Tensor:
        try:
            value: torch.Tensor = self._program.evaluate(ref, self._values)
        except (RuntimeError, IndexError, KeyError) as error:
            problem = f"the model's weights don't fit the version ({first_line(error)})"
            raise ModelError(f"{problem}: {SAVE_AGAIN}") from error
        return value

    @cached_property
    def _program(self) -> Lowered:
        recipe = self._recipe
        constants = _OnHost(self.inventory.tensors, recipe)
        return Lowered(recipe.stage.nodes, [], constants, {}, recipe.functions, {})


class _OnHost(dict[str, torch.Tensor]):
    """Fetches a weight when it is first read, so that no table leaves its GPU needlessly."""

    def __init__(self, tensors: dict[str, torch.Tensor], recipe: Recipe) -> None:
        super().__init__(recipe.fixed)
        self._tensors, self._renorms = tensors, recipe.sources.renorms

    def __missing__(self, path: str) -> torch.Tensor:
        self[path] = _renormed(self._tensors[path].detach().cpu(), self._renorms.get(path))
        return self[path]


def _renormed(rows: torch.Tensor, renorm: tuple[float, float] | None) -> torch.Tensor:
    return rows.renorm(renorm[0], 0, renorm[1]) if renorm else rows


def _function(op: str) -> Callable[..., Any]:
    """An import folds operations that no server runs, but none that could reach a file."""
    if not allowed_ops.is_allowed(op) and (op.startswith("aten.") or op == PRODUCT):
        function: Any = attrgetter(op)(torch.ops)
        if all(argument.name != "filename" for argument in function._schema.arguments):
            return function  # type: ignore[no-any-return]
    return allowed_ops.resolve(op)
