"""Turns raw values into tensors for PyTorch, and writes the spec that has a server do the same."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from models.movielens.data import Film, Rating

HISTORY_LENGTH = 20
GENRES_LENGTH = 6
# Rarer films share row 0, which thereby learns to stand for a new film too.
FEWEST_RATINGS = 3
YEAR = {"fill": 1995, "min": 1900, "max": 2020, "mean": 1995, "std": 20}

Inputs = dict[str, torch.Tensor]


class Features:
    """Holds the vocabularies. In each table, row 0 stands for padding or an unknown value."""

    def __init__(self, past: Sequence[Rating]) -> None:
        counts = Counter(rating.film for rating in past)
        self.users = _numbered(rating.user for rating in past)
        self.films = _numbered(film.id for film in counts if counts[film] >= FEWEST_RATINGS)
        self.genres = _numbered(genre for film in counts for genre in film.genres)

    def of_users(self, users: Sequence[int], histories: Sequence[Sequence[int]]) -> Inputs:
        """Encodes users with the ids of the films that they have rated, oldest first."""
        return {
            "user": torch.tensor([self.users.get(user, 0) for user in users]),
            "history": _padded(histories, self.films, HISTORY_LENGTH),
        }

    def of_films(self, films: Sequence[Film]) -> Inputs:
        years = torch.tensor([float(film.year or YEAR["fill"]) for film in films])
        return {
            "film": torch.tensor([self.films.get(film.id, 0) for film in films]),
            "genres": _padded([film.genres for film in films], self.genres, GENRES_LENGTH),
            "year": (years.clamp(YEAR["min"], YEAR["max"]) - YEAR["mean"]) / YEAR["std"],
        }

    def spec(self, inputs: Inputs) -> dict[str, Any]:
        """Returns the spec for a model that takes these inputs."""
        features = [
            {"name": "user", "unknown": "default"},
            {"name": "history", **_padding(HISTORY_LENGTH)},
            {"name": "film", "unknown": "default"},
            {"name": "genres", **_padding(GENRES_LENGTH)},
        ]
        return {
            "features": [feature for feature in features if feature["name"] in inputs],
            "inputs": {"year": YEAR} if "year" in inputs else {},
        }

    def vocabularies(self, inputs: Inputs) -> dict[str, dict[Any, int]]:
        """Returns the vocabularies for a model that takes these inputs."""
        own = {"user": self.users, "history": self.films, "film": self.films, "genres": self.genres}
        return {name: rows for name, rows in own.items() if name in inputs}


def take(inputs: Inputs, rows: torch.Tensor | slice) -> Inputs:
    return {name: values[rows] for name, values in inputs.items()}


def _numbered(values: Iterable[Any]) -> dict[Any, int]:
    return {value: row for row, value in enumerate(sorted(set(values)), 1)}


def _padding(length: int) -> dict[str, Any]:
    return {
        "padding": {"length": length, "side": "left", "id": 0},
        "unknown": "skip",
        "default": [],
    }


def _padded(lists: Iterable[Sequence[Any]], rows: dict[Any, int], length: int) -> torch.Tensor:
    """Keeps the last values of each list, skips unknown values, and pads on the left."""
    known = ([rows[value] for value in values[-length:] if value in rows] for values in lists)
    return torch.tensor([[0] * (length - len(own)) + own for own in known])
