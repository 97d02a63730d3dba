"""Recommends without embserve, so that the server's answers have something to be compared with."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import torch

from models.movielens.data import Film, Rating
from models.movielens.features import Features, take
from models.movielens.networks import Ranker

# A ranking maps films' ids to their scores, with the best film first.
Ranking = dict[int, float]


class MostPopular:
    """Recommends the films with the most ratings."""

    def __init__(self, past: Sequence[Rating]) -> None:
        self._counts = Counter(rating.film.id for rating in past).most_common()

    def recommend(self, seen: Sequence[int]) -> Ranking:
        excluded = set(seen)
        return dict(islice((pair for pair in self._counts if pair[0] not in excluded), 10))


class Offline:
    """Runs the towers and the ranker in PyTorch."""

    def __init__(self, features: Features, ranker: Ranker, films: Sequence[Film]) -> None:
        self._features, self._ranker = features, ranker
        self._rows = {film.id: row for row, film in enumerate(films)}
        self._ids = [film.id for film in films]
        self._films = features.of_films(films)
        self._vectors = ranker.item_tower(**self._films)

    def retrieve(self, user: int, seen: Sequence[int], count: int) -> Ranking:
        query = self._ranker.user_tower(**self._features.of_users([user], [seen]))[0]
        scores = self._vectors @ query
        scores[[self._rows[film] for film in seen]] = -torch.inf
        best = scores.argsort(descending=True, stable=True)[:count]
        pairs = zip(best.tolist(), scores[best].tolist(), strict=True)
        return {self._ids[row]: score for row, score in pairs if score > -torch.inf}

    def rank(
        self, user: int, seen: Sequence[int], films: Sequence[int], output: str = "relevance"
    ) -> Ranking:
        users = take(self._features.of_users([user], [seen]), torch.zeros(len(films)).long())
        items = take(self._films, torch.tensor([self._rows[film] for film in films]).long())
        scores = self._ranker(**users, **items)[output].tolist()
        return dict(sorted(zip(films, scores, strict=True), key=lambda pair: -pair[1]))
