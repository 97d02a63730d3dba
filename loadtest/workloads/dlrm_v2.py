"""A model with the shape of MLPerf's DLRM-v2, random weights, and far fewer rows."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import nn

DENSE, TABLES, ROWS, DIM = 13, 26, 50_000, 128
CROSS_LAYERS, CROSS_RANK = 3, 512


def _mlp(*sizes: int) -> nn.Sequential:
    return nn.Sequential(*(m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.ReLU())))


class DlrmV2(nn.Module):
    def __init__(self, rows: int = ROWS) -> None:
        super().__init__()
        torch.manual_seed(0)
        width = (TABLES + 1) * DIM
        self.embedding_bags = nn.ModuleDict(
            {
                f"f{index}": nn.EmbeddingBag.from_pretrained(
                    torch.empty(rows, DIM).uniform_(-0.5, 0.5), mode="sum"
                )
                for index in range(TABLES)
            }
        )
        self.bottom = _mlp(DENSE, 512, 256, DIM)
        self.cross = nn.ModuleList(
            nn.Sequential(nn.Linear(width, CROSS_RANK, bias=False), nn.Linear(CROSS_RANK, width))
            for _ in range(CROSS_LAYERS)
        )
        self.top = _mlp(width, 1024, 1024, 512, 256).append(nn.Linear(256, 1))
        self.eval().requires_grad_(False)

    def forward(
        self, dense: torch.Tensor, sparse: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        pooled = [table(sparse[name]) for name, table in self.embedding_bags.items()]
        return {"probability": self._logits(dense, pooled).sigmoid()}

    def interact(self, dense: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        """Returns the dense stage's logits. `pooled` has the shape [rows, features, width]."""
        return self._logits(dense, [pooled.flatten(1)])

    def _logits(self, dense: torch.Tensor, pooled: list[torch.Tensor]) -> torch.Tensor:
        first = crossed = torch.cat([self.bottom(dense), *pooled], dim=1)
        for layer in self.cross:
            crossed = first * layer(crossed) + crossed
        return self.top(crossed)


class DenseHalf(nn.Module):
    def __init__(self, model: DlrmV2) -> None:
        super().__init__()
        self.model = model

    def forward(self, dense: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        return self.model.interact(dense, pooled).sigmoid()
