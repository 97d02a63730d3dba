"""Trains the demo on made-up clicks, and imports it: `python -m models.demo.train FOLDER`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from models.dlrm import Bags, Dlrm

USERS, ITEMS, GENRES, CLICKS = 100, 200, 8, 50_000


def synthetic_clicks() -> tuple[torch.Tensor, dict[str, Bags], torch.Tensor]:
    """Each user has a taste for genres, and each item has up to three and an appeal of its own."""
    taste, appeal = torch.randn(USERS, GENRES), torch.randn(ITEMS)
    item_genres = torch.rand(ITEMS, GENRES).argsort(dim=1)[:, :3]
    item_genres[:, 1:][torch.rand(ITEMS, 2) < 0.5] = -1
    users, items = torch.randint(USERS, (CLICKS, 1)), torch.randint(ITEMS, (CLICKS, 1))
    dense, genres = torch.rand(CLICKS, 2), item_genres[items[:, 0]]
    liking = (taste[users, genres] * (genres >= 0)).sum(dim=1)
    logits = liking + appeal[items[:, 0]] + 2 * dense[:, 0] - dense[:, 1] - 1
    sparse = {"user": Bags(users), "item": Bags(items), "genres": Bags(genres)}
    return dense, sparse, torch.bernoulli(logits.sigmoid())


def main(out: str) -> None:
    torch.manual_seed(0)
    tables = {"user": (USERS, "sum"), "item": (ITEMS, "sum"), "genres": (GENRES, "mean")}
    model = Dlrm(tables, bottom=[2, 16, 8], top=[32, 16])
    model.fit(*synthetic_clicks(), epochs=8)
    with tempfile.NamedTemporaryFile(suffix=".pt") as checkpoint:
        torch.save(model.state_dict(), checkpoint.name)
        spec = Path(__file__).with_name("spec.toml")
        command = ["import", checkpoint.name, "--spec", str(spec), "--out", out]
        subprocess.run([sys.executable, "-m", "embserve", *command], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
