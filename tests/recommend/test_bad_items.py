"""Items and keys that a model can't take. None may fail other requests, later updates or a load."""

import pytest
import torch
from torch import nn

import embserve
from embserve.errors import RequestError
from tests.helpers.operating import InProcess
from tests.recommend import shop

GOOD = [{"item": n, "code": "0a", "cents": 100 * n, "pack": 2} for n in range(50)]


class Priced(nn.Module):
    def __init__(self, width, divides_ids=False):
        super().__init__()
        self.code, self.divides_ids = nn.Embedding(16, width), divides_ids
        nn.init.zeros_(self.code.weight)

    def forward(self, code, cents, pack):
        if self.divides_ids:
            return self.code(code // pack) + cents[:, None] / 2
        return self.code(code) + (cents // pack)[:, None]


def save_priced(path, *options):
    example = {name: torch.tensor([1, 2, 3]) for name in ("code", "cents", "pack")}
    code = {"name": "code", "modulus": 16, "parse": "hex"}
    return shop.save(Priced(*options), path, example, (code, {})).parent


@pytest.mark.parametrize("stage", ["ranker", "tower"])
@pytest.mark.parametrize(
    ("cells", "divides_ids"), [({"code": "n/a"}, False), ({"pack": 0}, False), ({"pack": 0}, True)]
)
def test_items_that_a_stage_raises_on_are_left_out(tmp_path, echo, stage, cells, divides_ids):
    model, context = tmp_path / "models" / "shop", {}
    shop.give_catalog(model, GOOD)
    if stage == "ranker":
        save_priced(model, 1, divides_ids)
    else:
        shop.compose(echo(2), save_priced(tmp_path / "tower", 2, divides_ids), model)
        context = {"vector": [1, 0]}
    with InProcess(model.parent) as server:

        def found(**options):
            reply = server.recommend("shop", {"context": context, "top_k": 2, **options})
            return shop.keys_in(reply.json()["items"])

        bad = [GOOD[-1] | {"item": n} | cells for n in range(100, 140)]
        assert server.put_items("shop", bad).status == 200
        assert found() == [49, 48]
        assert server.metric("embserve_items_left_out_total") == 40
        assert found(filter={"item": {"$gte": 100}}) == []
        assert server.put_items("shop", remove=[49]).status == 200
    assert shop.keys_in(embserve.load(model).recommend(context, 2)) == [48, 47]


class Indexed(nn.Module):
    def __init__(self, more):
        super().__init__()
        self.user, self.other, self.more = nn.Embedding(4, 2), nn.Embedding(5, 1), more
        self.bias = nn.Parameter(torch.arange(4.0))

    def forward(self, user):
        return self.user(user).sum(1) + self.more(self, user)


@pytest.mark.parametrize(
    ("more", "can_grow"),
    [
        (lambda own, user: own.bias[user], False),
        (lambda own, user: own.other(user + 1)[:, 0], False),
        (lambda own, user: nn.functional.one_hot(user, 4).float() @ own.bias, False),
        (lambda own, user: own.other(user % 5)[:, 0] + own.bias[user % 4], True),
    ],
)
def test_a_new_key_is_refused_if_the_model_could_not_use_its_id(tmp_path, more, can_grow):
    user = shop.feature("user", [*"abc"], unknown="default")
    model = shop.save(Indexed(more), tmp_path / "m", {"user": torch.arange(3)}, user).parent
    before = embserve.load(model).infer({"user": ["new"]})["output_0"]
    if can_grow:
        embserve.update_rows(model, "user", keys=["new"], rows=torch.full((1, 2), 50.0))
    else:
        with pytest.raises(RequestError, match="can't grow: its ids also index"):
            embserve.update_rows(model, "user", keys=["new"], rows=torch.ones(1, 2))
    after = embserve.load(model).infer({"user": ["new"]})["output_0"]
    assert after > 90 if can_grow else after == before


def test_a_new_key_of_a_scored_table_must_fit_a_catalog(tmp_path):
    module, history = shop.Sequential(items=3), {"history": torch.ones(3, 5, dtype=torch.long)}
    model = shop.save(module, tmp_path / "m", history, shop.feature("history", [7, 8, 9])).parent
    with pytest.raises(RequestError, match=r"below 2\^63"):
        embserve.update_rows(model, "items", keys=[15, 2**63], rows=torch.ones(2, 8))


def test_the_commands_say_what_does_not_fit(towers, tmp_path):
    home = tmp_path / "home"
    films = [own | {"user": "u1", "genres": "War|Drama"} for own in shop.films(5)]
    films.append(films[0] | {"item": "x", "genres": "War"})
    shop.give_catalog(home, films)
    printed = shop.compose(*towers.paths[:2], home, "--rank", towers.paths[2])
    assert "lacks a value of 'genres' for 5 of the items, as in 'War|Drama'" in printed
    assert "pass --list genres=" in printed
    assert "ranker's vocabulary lacks a value of 'item' for 1 of the items, as in 'x'" in printed
    assert "takes 'user' too, so the ranker gets the request's value" in printed
    assert "from the catalog: item, year" in printed
