"""Trains the towers on which film each user rated next, and the ranker on the stars."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, cross_entropy

from models.movielens.data import Rating, by_user
from models.movielens.features import HISTORY_LENGTH, Features, Inputs, take
from models.movielens.networks import ItemTower, Ranker, UserTower


class Examples:
    """Holds one row for each rating. A row's history has only the user's earlier ratings."""

    def __init__(self, features: Features, past: Sequence[Rating]) -> None:
        ratings, histories = [], []
        for own in by_user(past).values():
            ids = [rating.film.id for rating in own]
            ratings += own
            histories += [ids[max(0, end - HISTORY_LENGTH) : end] for end in range(len(own))]
        self.users = features.of_users([rating.user for rating in ratings], histories)
        self.films = features.of_films([rating.film for rating in ratings])
        self.liked = torch.tensor([float(rating.liked) for rating in ratings])
        ids = torch.tensor([rating.film.id for rating in ratings])
        _, which, counts = ids.unique(return_inverse=True, return_counts=True)
        self.log_popularity = counts[which].log()

    def __len__(self) -> int:
        return len(self.liked)

    def batch(self, rows: Tensor) -> tuple[Inputs, Inputs]:
        """Hides some users' ids, so that row 0 learns to stand for an unseen user."""
        users = take(self.users, rows)
        users["user"] *= torch.rand(len(rows)) >= 0.1
        return users, take(self.films, rows)


def train(features: Features, past: Sequence[Rating], seed: int = 0) -> Ranker:
    """Returns the trained ranker, which holds the trained towers."""
    torch.manual_seed(seed)
    examples = Examples(features, past)
    return _train_ranker(features, examples, *_train_towers(features, examples))


def _train_towers(features: Features, examples: Examples) -> tuple[UserTower, ItemTower]:
    user_tower, item_tower = UserTower(features), ItemTower(features)

    def loss(rows: Tensor) -> Tensor:
        # The batch's other films are the negatives. Popular films are negatives more often, and
        # subtracting the log of their popularity corrects for that.
        users, films = examples.batch(rows)
        scores = user_tower(**users) @ item_tower(**films).T - examples.log_popularity[rows]
        return cross_entropy(scores, torch.arange(len(rows)))

    _fit(nn.ModuleList([user_tower, item_tower]), loss, len(examples), epochs=4, rate=0.01)
    return user_tower.eval().requires_grad_(False), item_tower.eval().requires_grad_(False)


def _train_ranker(
    features: Features, examples: Examples, user_tower: UserTower, item_tower: ItemTower
) -> Ranker:
    ranker = Ranker(features, user_tower, item_tower)

    def loss(rows: Tensor) -> Tensor:
        users, films = examples.batch(rows)
        return binary_cross_entropy(ranker(**users, **films)["like"], examples.liked[rows])

    _fit(ranker, loss, len(examples), epochs=2, rate=0.02)
    return ranker.eval().requires_grad_(False)


def _fit(
    model: nn.Module, loss: Callable[[Tensor], Tensor], count: int, epochs: int, rate: float
) -> None:
    batches = [rows for _ in range(epochs) for rows in torch.randperm(count).split(512)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        optimizer.zero_grad()
        loss(rows).backward()
        optimizer.step()
        schedule.step()
