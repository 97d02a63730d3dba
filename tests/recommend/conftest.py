import shutil
from types import SimpleNamespace

import pytest
import torch

from tests.recommend import shop


@pytest.fixture(scope="session")
def echo(tmp_path_factory):
    """Returns the folder of a query model that passes on a vector of this width."""
    folders = {}

    def of_width(width):
        if width not in folders:
            folders[width] = shop.save_echo(tmp_path_factory.mktemp("echo") / "echo", width)
        return folders[width]

    return of_width


@pytest.fixture(scope="session")
def towers(tmp_path_factory):
    """Two towers and a ranker, saved apart and composed, with PyTorch's own scores beside them."""
    folder = tmp_path_factory.mktemp("towers")
    user, item, ranker = shop.UserTower(), shop.ItemTower(), shop.Ranker()
    paths = [
        shop.save_user_tower(folder / "user", user),
        shop.save_item_tower(folder / "item", item),
        shop.save_ranker(folder / "ranker", ranker),
    ]
    shop.give_catalog(folder / "home", shop.films())
    shop.compose(*paths[:2], folder / "home", "--rank", paths[2], "--retrieve", 20)
    known = shop.keys(60)

    def rows(items):
        return torch.tensor([shop.row_of(own["item"], known) for own in items])

    @torch.no_grad()
    def retrieval(context, items):
        history = torch.tensor([shop.padded(context.get("history", []), known)])
        query = user(torch.tensor([shop.row_of(context["user"], shop.USERS)]), history)[0]
        genres = torch.tensor([shop.padded(own.get("genres") or [], shop.GENRES) for own in items])
        prices = torch.tensor([1.0 if (p := own.get("price")) is None else p for own in items])
        scores = item(rows(items), genres, prices) @ query
        return dict(zip(shop.keys_in(items), scores.tolist(), strict=True))

    @torch.no_grad()
    def ranking(context, items, output="ctr"):
        users = torch.tensor([shop.row_of(context["user"], shop.USERS)] * len(items))
        years = (torch.tensor([own.get("year") or 1990.0 for own in items]) - 2000) / 10
        scores = ranker(users, rows(items), years)[output]
        return dict(zip(shop.keys_in(items), scores.tolist(), strict=True))

    def expected(context, items, top_k=10, retrieve=20, include=(), **options):
        near = shop.best(items, retrieval(context, items), retrieve, **options)
        ranked = [own for own in items if own["item"] in (*near, *include)]
        return shop.best(ranked, ranking(context, items), top_k, **options)

    return SimpleNamespace(
        folder=folder, paths=paths, retrieval=retrieval, ranking=ranking, expected=expected
    )


@pytest.fixture
def home(towers, tmp_path):
    """A copy of the composed model that a test may change."""
    return shutil.copytree(towers.folder / "home", tmp_path / "models" / "home")
