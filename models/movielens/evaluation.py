"""Measures each method on the held-out ratings, and compares the server with PyTorch."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from sklearn.metrics import roc_auc_score

from models.movielens.client import Client
from models.movielens.data import Rating, by_user, films_seen
from models.movielens.deploying import RETRIEVE
from models.movielens.offline import MostPopular, Offline, Ranking

# Scores that are closer than this count as equal, because fp32 sums depend on their order.
TOLERANCE = 1e-4
MOST_AUC_LOST_IN_INT8 = 0.001


class Quality(NamedTuple):
    recall: float
    ndcg: float


@dataclass
class Report:
    """`users` counts the users who liked a held-out film, over whom `quality` is averaged."""

    users: int = 0
    quality: dict[str, Quality] = field(default_factory=dict)
    auc: dict[str, float] = field(default_factory=dict)
    compared: int = 0
    identical: int = 0
    disagreements: list[str] = field(default_factory=list)


def quality_of(ranking: Iterable[int], liked: Collection[int]) -> Quality:
    """Returns Recall@10 and NDCG@10 for one user."""
    gains = [1 / math.log2(place + 2) for place in range(10)]
    hits = [gain for gain, film in zip(gains, ranking, strict=False) if film in liked]
    return Quality(len(hits) / len(liked), sum(hits) / sum(gains[: len(liked)]))


def agrees(served: Ranking, retrieved: Ranking, ranked: Ranking, count: int = RETRIEVE) -> bool:
    """Says whether PyTorch could have given the served top ten, had it broken ties another way.

    `retrieved` holds the towers' scores of more than `count` films, so that it shows any tie for
    the last place. `ranked` holds the ranker's scores of the same films.
    """
    scores = [*retrieved.values()]
    last, first_left = (scores[at] if at < len(scores) else -math.inf for at in (count - 1, count))
    possible = {film for film in retrieved if retrieved[film] >= last - TOLERANCE}
    certain = {film for film in retrieved if retrieved[film] > first_left + TOLERANCE}
    expected = [score for film, score in ranked.items() if film in certain or film in served][:10]
    return (
        served.keys() <= possible
        and len(served) == min(10, len(retrieved))
        and all(
            abs(score - ranked[film]) <= TOLERANCE and abs(score - wanted) <= 2 * TOLERANCE
            for (film, score), wanted in zip(served.items(), expected, strict=True)
        )
    )


def evaluate(
    client: Client, offline: Offline, past: Sequence[Rating], held_out: Sequence[Rating]
) -> Report:
    report, popular, histories = Report(), MostPopular(past), films_seen(past)
    qualities, chances, labels = defaultdict(list), defaultdict(list), []
    for user, ratings in by_user(held_out).items():
        seen = histories[user]
        retrieved = offline.retrieve(user, seen, 2 * RETRIEVE)
        ranked = offline.rank(user, seen, [*retrieved])
        candidates = set([*retrieved][:RETRIEVE])
        expected = [film for film in ranked if film in candidates][:10]
        served = {item["item"]: item["score"] for item in client.recommend(user, seen)}
        report.compared += 1
        report.identical += [*served] == expected
        if not agrees(served, retrieved, ranked):
            report.disagreements.append(f"user {user} gets {[*served]}, but expects {expected}")

        if liked := {rating.film.id for rating in ratings if rating.liked}:
            report.users += 1
            methods: Mapping[str, Iterable[int]] = {
                "Most popular": popular.recommend(seen),
                "Towers alone": retrieved,
                "PyTorch offline": expected,
                "Served": served,
            }
            for name, ranking in methods.items():
                qualities[name].append(quality_of(ranking, liked))

        films = [rating.film.id for rating in ratings]
        likes = offline.rank(user, seen, films, "like")
        chances["PyTorch offline"] += [likes[film] for film in films]
        chances["Served"] += client.predict(user, seen, films)
        labels += [rating.liked for rating in ratings]

    for name, own in qualities.items():
        report.quality[name] = Quality(*map(fmean, zip(*own, strict=True)))
    report.auc = {name: roc_auc_score(labels, own) for name, own in chances.items()}
    report.disagreements[:0] = _differences(report, *chances.values())
    return report


def served_auc(client: Client, past: Sequence[Rating], held_out: Sequence[Rating]) -> float:
    histories, chances, labels = films_seen(past), [], []
    for user, ratings in by_user(held_out).items():
        chances += client.predict(user, histories[user], [rating.film.id for rating in ratings])
        labels += [rating.liked for rating in ratings]
    return roc_auc_score(labels, chances)


def _differences(report: Report, expected: Sequence[float], served: Sequence[float]) -> list[str]:
    # A tie that falls the other way can change one user's recall and NDCG by at most 1.
    slack = (report.compared - report.identical) / report.users
    limits = {
        "probabilities": (expected, served, 1e-5),
        "AUCs": ([report.auc["PyTorch offline"]], [report.auc["Served"]], 1e-5),
        "metrics": (report.quality["PyTorch offline"], report.quality["Served"], slack),
    }
    return [
        f"the {name} differ by more than {limit:.1e}"
        for name, (ours, theirs, limit) in limits.items()
        if not all(abs(one - other) <= limit for one, other in zip(ours, theirs, strict=True))
    ]
