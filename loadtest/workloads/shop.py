"""A shop of 250,000 items, with a user tower and a ranker, for timing a whole recommendation."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

import embserve
from loadtest.workloads.items import TOKENS, WIDTH, Matrix, vectors_and_queries, write_parquet

USERS, BRANDS, CATEGORIES, HISTORY = 50_000, 5000, 200, 20
RETRIEVE, TOP_K = 500, 10
_RANKER_WIDTH = 32


class UserTower(nn.Module):
    """A random layer only nudges its learned vectors, so its queries stay among the items."""

    def __init__(self, tastes: Matrix, vectors: Matrix) -> None:
        super().__init__()
        self.user, self.seen = (
            nn.Embedding.from_pretrained(torch.from_numpy(own)) for own in (tastes, vectors)
        )
        self.mix = nn.Sequential(nn.Linear(2 * WIDTH, 256), nn.ReLU(), nn.Linear(256, WIDTH))

    def forward(self, user: torch.Tensor, history: torch.Tensor) -> torch.Tensor:
        taste = self.user(user)
        return taste + 0.1 * self.mix(torch.cat([taste, self.seen(history).mean(1)], dim=1))


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = USERS, TOKENS, BRANDS, CATEGORIES
        self.user, self.item, self.brand, self.category = (
            nn.Embedding(n, _RANKER_WIDTH) for n in sizes
        )
        layers = nn.Linear(5 * _RANKER_WIDTH + 2, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()
        self.top = nn.Sequential(*layers, nn.Linear(128, 1))

    def forward(
        self,
        user: torch.Tensor,
        history: torch.Tensor,
        item: torch.Tensor,
        brand: torch.Tensor,
        category: torch.Tensor,
        numbers: torch.Tensor,
    ) -> torch.Tensor:
        """It takes the user's inputs once or for each item, so a peer needn't repeat them."""
        own = torch.cat([self.user(user), self.item(history).mean(1)], dim=1).expand(
            item.shape[0], -1
        )
        parts = own, self.item(item), self.brand(brand), self.category(category), numbers
        return self.top(torch.cat(parts, dim=1)).sigmoid()[:, 0]


@dataclass(frozen=True)
class Visit:
    user: int
    history: np.ndarray
    least_year: int  # The filter also asks for items that are in stock.

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {"user": torch.tensor([self.user]), "history": torch.from_numpy(self.history)[None]}


class Shop:
    def __init__(self) -> None:
        torch.manual_seed(0)
        random = np.random.default_rng(0)
        self.vectors, tastes = vectors_and_queries(TOKENS, USERS)
        self.tower, self.ranker = UserTower(tastes, self.vectors).eval(), Ranker().eval()
        self.users = np.array([f"u{number}" for number in range(USERS)])
        self.columns = {
            "item": np.array([f"m{number}" for number in range(TOKENS)]),
            "title": np.array([f"The title of item number {number}" for number in range(TOKENS)]),
            "brand": random.integers(BRANDS, size=TOKENS),
            "category": random.integers(CATEGORIES, size=TOKENS),
            "numbers": random.random((TOKENS, 2), np.float32),
            "year": random.integers(1976, 2026, TOKENS),
            "in_stock": random.random(TOKENS) < 0.8,
        }

    def visits(self, count: int) -> Iterator[Visit]:
        """Their filters allow from a sixth to two thirds of the items."""
        random = np.random.default_rng(1)
        for _ in range(count):
            yield Visit(
                int(random.integers(USERS)),
                random.integers(TOKENS, size=HISTORY),
                int(random.integers(1985, 2016)),
            )

    def allowed(self, visit: Visit) -> np.ndarray:
        allowed = self.columns["in_stock"] & (self.columns["year"] >= visit.least_year)
        allowed[visit.history] = False
        return allowed

    def item_tensors(self, items: np.ndarray) -> dict[str, torch.Tensor]:
        columns = {"item": items} | {
            name: self.columns[name][items] for name in ("brand", "category", "numbers")
        }
        return {name: torch.from_numpy(own) for name, own in columns.items()}

    def save(self, folder: Path) -> Path:
        """Saves the two models in `folder`, and returns the catalog's file."""
        context = {"user": torch.arange(3), "history": torch.randint(TOKENS, (3, HISTORY))}
        keys = self.columns["item"].tolist()
        names = {"user": self.users.tolist(), "history": keys}
        embserve.save(self.tower, folder / "user", context, vocabularies=names)
        example = context | self.item_tensors(np.arange(3))
        embserve.save(self.ranker, folder / "ranker", example, vocabularies=names | {"item": keys})
        return write_parquet(folder / "items.parquet", self.columns | {"vector": self.vectors})
