"""Trains the demo on made-up clicks, imports it, and gives it a catalog of made-up films.

Run it with `python -m models.demo.train FOLDER`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from random import Random

import torch

from models.dlrm import Bags, Dlrm

USERS, ITEMS, CLICKS = 100, 200, 50_000
GENRES = ["Drama", "Comedy", "Action", "Romance", "Thriller", "Horror", "Sci-Fi", "Documentary"]
ADJECTIVES = "Silent Last Hidden Golden Broken Distant Midnight Paper Northern Restless"
NOUNS = (
    "Harbor Orchard Signal Winter Bridge Garden Letter Voyage Station Island "
    "Mirror Valley Lantern Promise River Tower Compass Summer Crossing Archive"
)


def synthetic_clicks() -> tuple[torch.Tensor, dict[str, Bags], torch.Tensor, torch.Tensor]:
    """Each user has a taste for genres, and each item has up to three and an appeal of its own.

    Returns the clicks' inputs and labels, and then each item's genres, padded with -1.
    """
    taste, appeal = torch.randn(USERS + 1, len(GENRES)), torch.randn(ITEMS + 1)
    item_genres = torch.rand(ITEMS + 1, len(GENRES)).argsort(dim=1)[:, :3]
    item_genres[:, 1:][torch.rand(ITEMS + 1, 2) < 0.5] = -1
    liking = (taste[:, item_genres] * (item_genres >= 0)).sum(dim=2)
    users, items = torch.randint(1, USERS + 1, (CLICKS,)), torch.randint(1, ITEMS + 1, (CLICKS,))
    history = 1 + liking[users, 1:].softmax(dim=1).multinomial(5)
    history[torch.rand(CLICKS, 5) < 0.4] = -1
    dense = torch.rand(CLICKS, 2)
    logits = liking[users, items] + appeal[items] + 2 * dense[:, 0] - dense[:, 1] - 1
    sparse = {
        "user": Bags(users[:, None]).sometimes_unknown(),
        "history": Bags(history),
        "item": Bags(items[:, None]).sometimes_unknown(),
        "genres": Bags(item_genres[items]),
    }
    return dense, sparse, torch.bernoulli(logits.sigmoid()), item_genres


def write_catalog(out: Path, item_genres: torch.Tensor) -> None:
    random = Random(0)
    titles = [f"The {a} {noun}" for a in ADJECTIVES.split() for noun in NOUNS.split()]
    films = [
        {
            "item": f"m{number}",
            "title": title,
            "year": random.randint(1970, 2025),
            "genres": [GENRES[genre] for genre in item_genres[number] if genre >= 0],
            "in_stock": random.random() < 0.8,
        }
        for number, title in enumerate(random.sample(titles, ITEMS), 1)
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(*map(json.dumps, films), sep="\n", file=file, flush=True)
        command = ["catalog", out, file.name, "--key", "item"]
        subprocess.run([sys.executable, "-m", "embserve", *command], check=True)


def main(out: Path) -> None:
    torch.manual_seed(0)
    tables = {
        "user": (USERS + 1, "sum"),
        "history": (ITEMS + 1, "mean"),
        "item": (ITEMS + 1, "sum"),
        "genres": (len(GENRES), "mean"),
    }
    model = Dlrm(tables, bottom=[2, 16, 8], top=[32, 16])
    dense, sparse, labels, item_genres = synthetic_clicks()
    model.fit(dense, sparse, labels, epochs=8)
    vocabularies = {
        "users.txt": [f"u{number}" for number in range(1, USERS + 1)],
        "items.txt": [f"m{number}" for number in range(1, ITEMS + 1)],
        "genres.txt": GENRES,
    }
    model.import_into(out, Path(__file__).with_name("spec.toml"), vocabularies)
    write_catalog(out, item_genres)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
