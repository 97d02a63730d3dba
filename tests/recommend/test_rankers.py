"""A ranking model with a catalog: inputs come from the items' columns, and every item is ranked."""

import shutil

import pytest
import torch
from torch import nn

import embserve
from embserve.errors import ModelError, RequestError
from tests.helpers.operating import InProcess
from tests.recommend import shop

FILMS = shop.films()


@pytest.fixture(scope="module")
def server(towers, tmp_path_factory):
    model = shutil.copytree(towers.paths[2], tmp_path_factory.mktemp("models") / "ctr")
    assert "from the catalog: item, year" in shop.give_catalog(model, FILMS[:50])
    with InProcess(model.parent) as running:
        yield running


def test_the_request_wins_then_the_catalog_then_the_default(towers, server):
    null = next(own for own in FILMS if own["year"] is None)
    rows = [
        {"item": "m1"},
        {"year": 2020, "item": "m1"},
        {"item": null["item"]},
        {"item": "m55"},
        {"item": "m2", "year": None},
    ]
    meant = [FILMS[0], {"item": "m1", "year": 2020}, null, {"item": "m55"}, FILMS[1]]
    expected = [towers.ranking({"user": "u1"}, [own])[own["item"]] for own in meant]
    asked = {"context": {"user": "u1"}, "instances": rows, "outputs": ["ctr"]}
    assert server.predict("ctr", asked).json()["predictions"] == pytest.approx(expected, abs=1e-6)
    assert server.metric("embserve_unknown_keys_total") == 1

    by_tensors = server.infer("ctr", {"user": ["u1"], "item": ["m1", "m55", "m2"]}).outputs["ctr"]
    assert by_tensors == pytest.approx([expected[0], expected[3], expected[4]], abs=1e-6)
    sent = server.infer("ctr", {"user": ["u1"], "item": ["m1"], "year": [2020.0]}).outputs["ctr"]
    assert sent == pytest.approx(expected[1:2], abs=1e-6)


def test_the_key_may_be_in_a_context_that_comes_last(towers, server):
    asked = {"instances": [{"user": "u1"}, {"user": "u2", "year": 1999}], "context": {"item": "m2"}}
    expected = [
        towers.ranking({"user": "u1"}, FILMS)["m2"],
        towers.ranking({"user": "u2"}, [{"item": "m2", "year": 1999}])["m2"],
    ]
    found = server.predict("ctr", asked | {"outputs": ["ctr"]}).json()["predictions"]
    assert found == pytest.approx(expected, abs=1e-6)


def test_every_allowed_item_is_ranked(towers, server):
    options = {"filter": {"genres": {"$in": ["War", "Été"]}}, "limit_per": {"brand": 2}}
    found = server.recommend("ctr", {"context": {"user": "u4"}, **options}).json()["items"]
    assert shop.keys_in(found) == shop.best(
        FILMS[:50], towers.ranking({"user": "u4"}, FILMS), **options
    )
    server.recommend("ctr", {"similar_to": ["m1"]}).assert_refused(400, "compose")
    server.recommend("ctr", {}).assert_refused(400, "'user' is missing")
    server.recommend("ctr", {"context": {"item": "m1"}}).assert_refused(400, "include")


def test_a_catalog_that_fills_no_input_is_refused(towers, tmp_path):
    with pytest.raises(ModelError, match="no input 'id'"):
        shop.give_catalog(shutil.copytree(towers.paths[2], tmp_path / "ctr"), {"id": ["m1"]}, "id")


def test_an_item_that_the_ranker_does_not_know_is_left_out_until_it_does(towers, tmp_path):
    ranker = shop.save_ranker(tmp_path / "ranker", shop.Ranker(items=10), unknown="error")
    home = tmp_path / "models" / "home"
    shop.give_catalog(home, FILMS)
    printed = shop.compose(*towers.paths[:2], home, "--rank", ranker, "--retrieve", 10)
    assert "50 of the items, such as 'm11'" in printed
    with InProcess(home.parent) as server:

        def found(top_k):
            asked = {"context": {"user": "u1"}, "top_k": top_k, "include": ["m30"]}
            return set(shop.keys_in(server.recommend("home", asked).json()["items"]))

        assert found(10) == set(shop.keys(10))
        assert server.metric("embserve_items_left_out_total") == 50
        assert server.metric("embserve_unknown_ids_total", table="item") == 10
        server.put_keys("home", ["m30"], [[0] * 4], "rank/item")
        assert found(20) == {*shop.keys(10), "m30"}


class Fussy(nn.Module):
    """It takes no key, and computes an id that may be out of range and a score that may be NaN."""

    def __init__(self):
        super().__init__()
        self.shelf = nn.Embedding(4, 1)
        nn.init.zeros_(self.shelf.weight)

    def forward(self, shelf, size, boost):
        return self.shelf(shelf // 10)[:, 0] + size.sqrt() + boost


def test_items_that_fail_only_when_they_run_fail_no_request(tmp_path):
    example = {"shelf": torch.arange(3), "size": torch.rand(3), "boost": torch.rand(3)}
    model = embserve.save(Fussy(), tmp_path / "fussy", example).parent
    items = [
        {"item": n, "shelf": 99 if n % 1000 == 1 else 5, "size": -1.0 if n % 7 == 0 else n}
        for n in range(9000)
    ]
    shop.give_catalog(model, items)
    loaded, good = embserve.load(model), [n for n in range(9000) if n % 7 and n % 1000 != 1]
    assert shop.keys_in(loaded.recommend({"boost": 0}, 9000)) == good[::-1]
    assert loaded.infer({"item": [4, 9], "boost": [1.0]})["output_0"].tolist() == [3, 4]
    with pytest.raises(RequestError, match="out of range"):
        loaded.recommend({"boost": 0, "shelf": 99})
    with pytest.raises(RequestError, match="not finite for any item"):
        loaded.recommend({"boost": 0, "size": -1}, filter={"shelf": 5})
    with pytest.raises(RequestError, match="the catalog lacks the item"):
        loaded.infer({"item": [-4], "boost": [1.0]})


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(2, 1)

    def forward(self, item, vector):
        return self.item(item)[:, 0] + vector.sum(1)


def test_joined_cells_count_against_the_limit_on_every_route(tmp_path):
    embserve.save(
        Wide(), tmp_path / "wide", {"item": torch.arange(2), "vector": torch.rand(2, 2000)}
    )
    shop.give_catalog(tmp_path / "wide", {"item": [1], "vector": [[0.5] * 2000]})
    with InProcess(tmp_path) as server:
        assert server.infer("wide", {"item": [1] * 500}).status == 200
        server.infer("wide", {"item": [1] * 3000}).assert_refused(413, "split it")
        server.predict("wide", {"instances": [{"item": 1}] * 3000}).assert_refused(413, "split it")
