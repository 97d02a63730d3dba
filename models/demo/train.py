"""Trains the demo on made-up clicks, and imports it: `python -m models.demo.train FOLDER`."""

import sys
from pathlib import Path

import torch

from models.dlrm import Bags, Dlrm

USERS, ITEMS, CLICKS = 100, 200, 50_000
GENRES = ["Drama", "Comedy", "Action", "Romance", "Thriller", "Horror", "Sci-Fi", "Documentary"]


def synthetic_clicks() -> tuple[torch.Tensor, dict[str, Bags], torch.Tensor]:
    """Each user has a taste for genres, and each item has up to three and an appeal of its own."""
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
    return dense, sparse, torch.bernoulli(logits.sigmoid())


def main(out: Path) -> None:
    torch.manual_seed(0)
    tables = {
        "user": (USERS + 1, "sum"),
        "history": (ITEMS + 1, "mean"),
        "item": (ITEMS + 1, "sum"),
        "genres": (len(GENRES), "mean"),
    }
    model = Dlrm(tables, bottom=[2, 16, 8], top=[32, 16])
    model.fit(*synthetic_clicks(), epochs=8)
    vocabularies = {
        "users.txt": [f"u{number}" for number in range(1, USERS + 1)],
        "items.txt": [f"m{number}" for number in range(1, ITEMS + 1)],
        "genres.txt": GENRES,
    }
    model.import_into(out, Path(__file__).with_name("spec.toml"), vocabularies)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
