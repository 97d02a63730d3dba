"""Defines the in-memory model that the steps of an import pass to each other."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from embserve.convert.checkpoints.matrices import Matrix
from embserve.errors import ModelError
from embserve.model.graph import Graph
from embserve.model.manifest import Manifest
from embserve.model.origins import Origins


@dataclass(frozen=True)
class Converted:
    """A model whose tables are still in the checkpoint's format, and may be memory-mapped."""

    manifest: Manifest
    graph: Graph | None
    weights: dict[str, Matrix]
    unused: tuple[str, ...] = ()  # The keys of weights that the answers don't depend on.
    vocabularies: dict[str, dict[str, int]] = field(default_factory=dict)  # By file name.
    # The vocabularies that are managed-collision maps, by file name. Each lists every row's key.
    keys: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    origins: Origins | None = None  # Only a live module has them.

    @property
    def masked_outputs(self) -> list[str]:
        """The outputs that the server allows to be -inf."""
        return [o.name for o in self.manifest.outputs if self.graph and self.graph.masks(o.name)]

    def __post_init__(self) -> None:
        for name, constant in self.graph.constants.items() if self.graph else ():
            if constant.isnan().any():
                raise ModelError(f"the weight {name!r} holds a NaN")
