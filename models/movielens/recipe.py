"""Trains two towers and a ranker on MovieLens, serves them, and checks the served answers."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from models.movielens import data
from models.movielens.client import Client, serving
from models.movielens.deploying import catalog_row, deploy
from models.movielens.evaluation import MOST_AUC_LOST_IN_INT8, Report, evaluate, served_auc
from models.movielens.features import Features
from models.movielens.offline import Offline
from models.movielens.training import train

HERE = Path(__file__).parent


def show_requests(client: Client, user: int, seen: Sequence[int], new_id: int) -> None:
    """Prints what an application can ask for. No user or film has the id `new_id`."""

    def show(heading: str, user: int, seen: Sequence[int], **more: Any) -> list[int]:
        print(f"\n{heading}" + (f" {json.dumps(more['filter'])}:" if "filter" in more else ":"))
        items = client.recommend(user, seen, fields=["title", "year"], **more)
        for item in items:
            title, year = item["fields"]["title"], item["fields"]["year"]
            print(f"  {item['score']:6.2f}  {title}" + (f" ({year})" if year else ""))
        return [item["item"] for item in items]

    show(f"The top ten for user {user}", user, seen)
    show("The top ten for an unseen user", new_id, [])
    old_comedies = {"genres": "Comedy", "year": {"$lt": 1980}}
    show(f"The top five for user {user} with the filter", user, seen, filter=old_comedies, top_k=5)

    film = data.Film(new_id, "A Film Added Live", 2030, ("Action", "Sci-Fi"))
    client.update_items(items=[catalog_row(film)])
    upcoming = {"year": {"$gte": film.year}}
    found = show("After adding a film to the running server, with", user, seen, filter=upcoming)
    client.update_items(remove=[film.id])
    if film.id not in found:
        sys.exit("the server didn't return the new film")


def show_report(report: Report) -> None:
    print(f"\nOn the latest ratings of {report.users:,} users, who gave a film 4 stars or more:")
    print(f"  {'':16} Recall@10  NDCG@10")
    for name, quality in report.quality.items():
        print(f"  {name:16} {quality.recall:9.4f} {quality.ndcg:8.4f}")
    offline, served = report.auc["PyTorch offline"], report.auc["Served"]
    print(f"\nThe ranker's AUC is {offline:.6f} in PyTorch, and {served:.6f} served.")
    print(
        f"{report.identical:,} of {report.compared:,} served top tens are identical to PyTorch's."
    )
    if report.disagreements:
        sys.exit("\n  ".join(["the server disagrees with PyTorch:", *report.disagreements[:10]]))
    if report.identical < report.compared:
        print("The others differ only where scores tie.")


def show_int8(
    model: Path, past: list[data.Rating], held_out: list[data.Rating], fp32: float
) -> None:
    """Serves the model in int8, and compares the ranker's AUC with its AUC in fp32."""
    with serving(model, "--dense-dtype", "int8") as client:
        layers = client.int8_layers(past[0].user, [], past[0].film.id)
        auc = served_auc(client, past, held_out)
    print(
        f"With {layers} of the ranker's layers in int8, its AUC is {auc:.6f} ({auc - fp32:+.6f})."
    )
    if fp32 - auc >= MOST_AUC_LOST_IN_INT8:
        sys.exit(f"int8 lowers the AUC by {MOST_AUC_LOST_IN_INT8} or more")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with GroupLens's ratings.csv and movies.csv"
    )
    parser.add_argument("--out", type=Path, default=HERE, help="the model's folder")
    parser.add_argument("--user", type=int, default=7, help="whose top ten to print")
    parser.add_argument(
        "--validate",
        action="store_true",
        help="for tuning: drop the held-out ratings, and measure on the ratings before them",
    )
    options = parser.parse_args(arguments)

    ratings = list(data.from_grouplens(options.data) if options.data else data.from_rdatasets())
    films = sorted({rating.film for rating in ratings})
    past, held_out = data.split(ratings)
    if options.validate:
        past, held_out = data.split(past)
    histories = data.films_seen(past)
    if options.user not in histories:
        parser.error(f"user {options.user} has no ratings: name another with --user")
    if len({rating.liked for rating in held_out}) < 2:
        sys.exit("too few ratings: those held out must include a liked film and another film")

    print(f"Training on {len(past):,} ratings, and holding out {len(held_out):,}", flush=True)
    # These models are small, and more threads would only compete with the server for cores.
    torch.set_num_threads(1)
    features = Features(past)
    ranker = train(features, past)
    deploy(features, ranker, films, options.out)
    with serving(options.out) as client:
        report = evaluate(client, Offline(features, ranker, films), past, held_out)
        new_id = max(*histories, films[-1].id) + 1
        show_requests(client, options.user, histories[options.user], new_id)
    show_report(report)
    show_int8(options.out, past, held_out, report.auc["Served"])


if __name__ == "__main__":
    main()
