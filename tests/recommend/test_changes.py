"""Item updates and new versions, beside requests and beside failures."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import embserve
from embserve.errors import ModelError
from embserve.runtime.recommend import corpus, item_updater
from embserve.storage.version_folder import read_manifest
from tests.helpers.operating import InProcess, command
from tests.helpers.server import tensor, wait_until
from tests.recommend import shop

ITEMS = {"item": ["a", "b"], "vector": [[1.0, 0], [2.0, 0]], "brand": [1, 2], "price": [1.0, 2.0]}
ASKED = {"context": {"vector": [1, 0]}}


class Sum(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.brand = nn.Embedding(4, width)

    def forward(self, inputs):
        return self.brand(inputs["brand"]) + sum(inputs.values())[:, None]


def save_sum(path, width, *names):
    example = {"brand": torch.arange(3)} | {name: torch.rand(3) for name in names}
    return embserve.save(Sum(width), path, (example,)).parent


@pytest.fixture
def model(tmp_path, echo):
    shop.give_catalog(path := tmp_path / "models" / "shop", ITEMS)
    shop.compose(echo(2), "column:vector", path)
    return path


def test_a_timeout_is_kept_while_an_update_waits_for_a_slow_request(model):
    with InProcess(model.parent) as server, ThreadPoolExecutor() as pool:
        served, release = server.service.repository.find("shop"), threading.Event()
        running, soon = threading.Event(), {"timeout": 20_000}
        run = served.recommender.run
        served.recommender.run = lambda jobs: running.set() or (release.wait(60) and run(jobs))
        slow = pool.submit(server.recommend, "shop", ASKED)
        try:
            assert running.wait(30)
            embserve.update_items(model, remove=["b"])
            # Decoding would refuse this body, so its timeout shows that the gate has shut.
            wait_until(lambda: server.predict("shop", soon).status == 504)
            server.recommend("shop", ASKED | soon).assert_refused(504, "timeout")
            server.predict("shop", soon | {"instances": [{}]}).assert_refused(504, "timeout")
            body = {"inputs": [tensor("vector", [[1.0, 0.0]])], "parameters": soon}
            server.post("shop", body).assert_refused(504, "timeout")
            patient = pool.submit(server.recommend, "shop", ASKED)
        finally:
            release.set()
        assert shop.keys_in(slow.result().json()["items"]) == ["b", "a"]
        assert shop.keys_in(patient.result().json()["items"]) == ["a"]


def test_waiting_item_updates_share_a_pause(model, monkeypatch):
    monkeypatch.setattr(item_updater, "_LEAST_SECONDS_IN_A_PAUSE", 60)
    with InProcess(model.parent) as server:
        recommender, pauses = server.service.repository.find("shop").recommender, []
        pause = recommender.pause
        recommender.pause = lambda shuts: pauses.append(shuts) or pause(shuts)
        with recommender.changing:
            for price in range(20):
                embserve.update_items(model, [{"item": "a", "price": price}])
        wait_until(lambda: server.get("/v2/models/shop/items/a").json()["price"] == 19)
        assert len(pauses) == 1


def test_a_catalog_that_can_not_be_listed_stops_no_update_for_good(tmp_path):
    model = save_sum(tmp_path / "plain", 1)
    with InProcess(tmp_path) as server:
        (model / "catalog").mkdir()
        (model / "catalog" / "updates").touch()
        wait_until(lambda: server.metric("embserve_updates_stalled"))
        (model / "catalog" / "updates").unlink()
        number = embserve.update_rows(model, "brand", [0], torch.ones(1, 1))
        wait_until(lambda: server.metric("embserve_last_update") == number)
        wait_until(lambda: not server.metric("embserve_updates_stalled"))


def test_a_row_update_that_the_index_missed_is_made_up_for(tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(corpus, "_LEAST_SECONDS_TO_REBUILD", 0)
    shop.save_sequential(tmp_path / "next", shop.Sequential())
    with InProcess(tmp_path) as server:
        server.service.repository.find("next").recommender._list_new_keys = fail
        assert server.put_keys("next", ["new"], [[1] * 8], "items").status == 200
        asked = {"context": {"history": ["m1"]}, "filter": {"item": "new"}}
        wait_until(lambda: server.recommend("next", asked).json()["items"])


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        (None, [], ""),
        ([], ["price"], ""),
        (None, ["hour"], "the input 'hour' is now required"),
        (["hour"], None, "the input 'hour' is gone"),
        ([], None, "it has no ranker"),
    ],
)
def test_a_version_breaks_callers_by_its_context_and_not_by_its_columns(
    tmp_path, echo, before, after, why
):
    shop.give_catalog(model := tmp_path / "shop", ITEMS)
    for folder, names in ("old", before), ("new", after):
        flags = () if names is None else ("--rank", save_sum(tmp_path / folder, 1, *names))
        shop.compose(echo(2), "column:vector", model, *flags)
    found = read_manifest(model / "2").breaks
    assert why in found if why else not found


def test_a_version_that_stops_scoring_its_table_breaks_callers(tmp_path):
    shop.save_sequential(tmp_path, shop.Sequential())
    squared = shop.Sequential(lambda own, h: (h[:, -1] @ own.items.weight.T) ** 2)
    shop.save_sequential(tmp_path, squared)
    assert "can't search" in read_manifest(tmp_path / "2").breaks
    command("pin", tmp_path, 2)
    with pytest.raises(ModelError, match="save a method that returns its query vector"):
        shop.give_catalog(tmp_path, {"item": ["m1"]})


def test_a_version_that_could_return_no_item_is_refused(tmp_path, echo):
    shop.give_catalog(model := tmp_path / "shop", ITEMS)
    shop.compose(echo(2), save_sum(tmp_path / "tower", 2, "price"), model)
    shop.compose(echo(2), "column:vector", model)
    shop.give_catalog(model, ITEMS | {"price": ["$1", "$2"]})
    with pytest.raises(ModelError, match="no item could be recommended"):
        command("pin", model, 1)
