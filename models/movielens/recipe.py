"""Trains a small DLRM on MovieLens, imports it, and scores and ranks films through the server."""

import argparse
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import torch
from sklearn.metrics import roc_auc_score

from models.dlrm import Dlrm
from models.movielens.data import Encoder, Film, Rating, from_grouplens, from_rdatasets

HERE = Path(__file__).parent
TOLERANCE = 1e-5
MOST_CANDIDATES = 1000

Predict = Callable[[dict[str, Any]], Any]


def split(ratings: Sequence[Rating]) -> tuple[list[Rating], list[Rating]]:
    """Nine tenths to train on, and a random tenth to hold out."""
    shuffled = random.Random(0).sample(ratings, len(ratings))
    return shuffled[len(ratings) // 10 :], shuffled[: len(ratings) // 10]


def train_and_import(seen: Sequence[Rating], held_out: Sequence[Rating], out: Path) -> torch.Tensor:
    """Returns PyTorch's probabilities for the held-out ratings."""
    torch.manual_seed(0)
    encode = Encoder(seen)
    tables = {
        name: (max(rows.values()) + 1, "mean" if name == "genres" else "sum")
        for name, rows in encode.vocabularies.items()
    }
    dense, sparse = encode(seen)
    sparse |= {name: sparse[name].sometimes_unknown() for name in ("user", "movie")}
    model = Dlrm(tables, bottom=[2, 32, 16], top=[64, 32])
    model.fit(dense, sparse, torch.tensor([float(rating.liked) for rating in seen]), epochs=2)
    files = {f"{name}.txt": rows for name, rows in encode.vocabularies.items()}
    model.import_into(out, HERE / "spec.toml", files)
    return model(*encode(held_out)).detach().sigmoid()[:, 0]


@contextmanager
def serving(model: Path) -> Iterator[Predict]:
    command = [sys.executable, "-m", "embserve", "serve", model, "--port", "0"]
    command += ["--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            announced = server.stdout.readline() or sys.exit("the server didn't start")
            connection = HTTPConnection(announced.rpartition("//")[2].strip())

            def predict(body: dict[str, Any]) -> Any:
                path = f"/v1/models/{model.resolve().name}:predict"
                connection.request("POST", path, json.dumps(body))
                reply = json.load(connection.getresponse())
                return reply["predictions"] if "predictions" in reply else sys.exit(reply["error"])

            yield predict
        finally:
            server.terminate()


def request_for(ratings: Sequence[Rating]) -> dict[str, Any]:
    instances = [{"user": r.user, **r.film.instance(r.timestamp)} for r in ratings]
    return {"instances": instances, "outputs": ["probability"]}


def served_probabilities(predict: Predict, ratings: Sequence[Rating]) -> torch.Tensor:
    requests = (request_for(ratings[start : start + 256]) for start in range(0, len(ratings), 256))
    return torch.tensor([score for request in requests for score in predict(request)])


def top_ten(predict: Predict, user: int, ratings: Sequence[Rating]) -> list[tuple[Film, float]]:
    """Among the most rated films that the user hasn't rated, in one request."""
    rated = {rating.film for rating in ratings if rating.user == user}
    popular = Counter(rating.film for rating in ratings).most_common(MOST_CANDIDATES)
    films = [film for film, _ in popular if film not in rated]
    now = max(rating.timestamp for rating in ratings)
    instances = [film.instance(now) for film in films]
    best = predict({"context": {"user": user}, "instances": instances, "top_k": 10})
    return [(films[entry["index"]], entry["probability"]) for entry in best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="a folder with GroupLens's ratings.csv and movies.csv"
    )
    parser.add_argument("--out", type=Path, default=HERE, help="the model's folder")
    parser.add_argument("--user", type=int, default=15, help="whose top ten to print")
    options = parser.parse_args()

    ratings = list(from_grouplens(options.data) if options.data else from_rdatasets())
    seen, held_out = split(ratings)
    expected = train_and_import(seen, held_out, options.out)
    stranger = max(rating.user for rating in ratings) + 1
    with serving(options.out) as predict:
        served = served_probabilities(predict, held_out)
        for user, who in (options.user, f"user {options.user}"), (stranger, "an unseen user"):
            print(f"\nThe top ten for {who}:")
            for film, probability in top_ten(predict, user, ratings):
                print(f"  {probability:.3f}  {film.title}" + f" ({film.year})" * bool(film.year))

    difference = float((served - expected).abs().max())
    aucs = [roc_auc_score([r.liked for r in held_out], scores) for scores in (expected, served)]
    print(f"\n{len(served):,} held-out ratings: AUC {aucs[0]:.6f} in PyTorch, {aucs[1]:.6f} served")
    print(f"The probabilities differ by at most {difference:.1e}")
    if difference > TOLERANCE or abs(aucs[0] - aucs[1]) > TOLERANCE:
        sys.exit("the server disagrees with PyTorch")


if __name__ == "__main__":
    main()
