from dataclasses import dataclass

import torch

from embserve.model.graph import Graph
from embserve.model.manifest import Manifest


@dataclass(frozen=True)
class Converted:
    """A model whose tables are still float matrices, which may be mapped from its checkpoint."""

    manifest: Manifest
    graph: Graph | None
    weights: dict[str, torch.Tensor]
