"""The two towers and the ranker, in plain PyTorch."""

import torch
from torch import Tensor, nn

from models.movielens.features import HISTORY_LENGTH, Features

WIDTH = 48


def _table(values: int, width: int, padding_idx: int | None = None) -> nn.Embedding:
    weight = torch.randn(values + 1, width) * 0.05
    weight[0] = 0
    return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=padding_idx)


class UserTower(nn.Module):
    def __init__(self, features: Features) -> None:
        super().__init__()
        self.user = _table(len(features.users), WIDTH)
        self.history = _table(len(features.films), WIDTH, padding_idx=0)
        self.recency = nn.Parameter(torch.linspace(0.1, 0.4, HISTORY_LENGTH))
        self.dropout = nn.Dropout(0.3)
        self.mix = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, user: Tensor, history: Tensor) -> Tensor:
        recent = (self.history(history) * self.recency[:, None]).sum(dim=1)
        return self.mix(self.dropout(torch.cat([self.user(user), recent], dim=1)))


class ItemTower(nn.Module):
    def __init__(self, features: Features) -> None:
        super().__init__()
        self.film = _table(len(features.films), WIDTH)
        self.genres = _table(len(features.genres), WIDTH, padding_idx=0)
        self.year = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, WIDTH))

    def forward(self, film: Tensor, genres: Tensor, year: Tensor) -> Tensor:
        return self.film(film) + self.genres(genres).sum(dim=1) + self.year(year[:, None])


class Ranker(nn.Module):
    """Scores a film by how likely the user is to watch it next, and then to like it.

    The towers learn only what people watch. The ranker builds on them, and adds the stars.
    """

    def __init__(self, features: Features, user_tower: UserTower, item_tower: ItemTower) -> None:
        super().__init__()
        self.user_tower, self.item_tower = user_tower, item_tower
        self.user = _table(len(features.users), 8)
        self.film = _table(len(features.films), 8)
        self.top = nn.Sequential(nn.Linear(16 + 2 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(
        self, user: Tensor, history: Tensor, film: Tensor, genres: Tensor, year: Tensor
    ) -> dict[str, Tensor]:
        query, item = self.user_tower(user, history), self.item_tower(film, genres, year)
        both = query * item
        logit = self.top(torch.cat([self.user(user), self.film(film), both, item], dim=1))[:, 0]
        return {
            "relevance": both.sum(dim=1) + nn.functional.logsigmoid(logit),
            "like": logit.sigmoid(),
        }
