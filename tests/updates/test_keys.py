"""Row updates that name keys, and the entries and rows that new keys add."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import embserve
from embserve.errors import RequestError
from embserve.tables import memory
from embserve.updates import segments
from tests.helpers.operating import InProcess, command
from tests.helpers.server import ADMIN, tensor


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.bias = nn.Embedding(3, 2), nn.Embedding(5, 1)
        self.shop, self.tag, self.plain = (nn.Embedding(8, 2) for _ in range(3))
        for weight in self.parameters():
            nn.init.constant_(weight, -1)

    def forward(self, user, shop, tag, plain):
        tables = self.user(user), self.bias(user), self.shop(shop), self.tag(tag), self.plain(plain)
        return dict(zip(["u", "b", "s", "t", "p"], tables, strict=True))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    features = [
        {"name": "user", "default": "ann"},
        {"name": "shop", "default": 10},
        {"name": "tag", "hash": "xxh64", "default": "x"},
        {"name": "plain", "default": 0},
    ]
    example = {own["name"]: torch.arange(3) for own in features}
    names = {"user": ["ann", "bob", "cy"], "shop": list(range(10, 18))}
    path = tmp_path_factory.mktemp("keys") / "m"
    return embserve.save(
        Lookups(), path, example, spec={"features": features}, vocabularies=names
    ).parent


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "m")


def row_of(server, output, **inputs):
    reply = server.predict("m", {"instances": [inputs], "outputs": [output]})
    return reply.json()["predictions"][0] if reply.status == 200 else reply.status


def test_a_new_key_is_served_at_once_by_every_replica(model):
    with InProcess(model.parent) as server, InProcess(model.parent) as replica:
        assert row_of(server, "u", user="zoë") == 400
        server.put_keys("m", ["zoë", "bob", "zoë"], [[1, 1], [2, 2], [3, 3]], "user")
        # Another table of the same vocabulary gets a row of zeros.
        assert (row_of(server, "u", user="zoë"), row_of(server, "b", user="zoë")) == ([3, 3], 0)
        replica.put_keys("m", ["dee", "zoë"], [[4], [5]], "bias")
        embserve.update_rows(model, "shop", keys=[99, "010"], rows=[[6, 6], [7, 7]])
        inputs = [tensor("keys", ["new"]), tensor("rows", [[8.0, 8.0]])]
        server.post("m", {"inputs": inputs}, ADMIN, "tables/tag/rows")
        replica.await_update(4)
        for own in server, replica:
            assert [row_of(own, "u", user=key)[0] for key in ("ann", "bob", "zoë", "dee")] == [
                -1,
                2,
                3,
                0,
            ]
            assert [row_of(own, "b", user=key) for key in ("ann", "zoë", "dee")] == [-1, 5, 4]
            assert [row_of(own, "s", shop=key)[0] for key in (99, "99.0", 10)] == [6, 6, 7]
            assert row_of(own, "t", tag="new") == [8, 8]


@pytest.mark.parametrize("table_memory", ["copy", "mmap"])
@pytest.mark.parametrize("has_room", [False, True])
def test_many_new_keys_survive_growth_and_compaction(model, monkeypatch, table_memory, has_room):
    monkeypatch.setattr(memory, "LEAST_BYTES_WITH_ROOM", 0 if has_room else 1 << 30)
    monkeypatch.setattr(memory, "_LEAST_NEW_ROWS", 1)
    monkeypatch.setattr(segments, "PIECE_BYTES", 100)
    keys = [f"k{number}" for number in range(60)]

    def add(number):
        embserve.update_rows(model, "user", keys=[keys[number]], rows=[[number, 0]])

    with InProcess(model.parent, table_memory=table_memory) as server:
        with ThreadPoolExecutor(2) as pool:
            written = pool.map(add, range(0, 60, 2))
            for number in range(1, 60, 2):
                server.put_keys("m", [keys[number]], [[number, 0]], "user")
            list(written)
        server.await_update(60)
        assert [row_of(server, "u", user=key)[0] for key in keys] == list(range(60))
    command("compact", model)
    outputs = embserve.load(model, table_memory=table_memory).infer({"user": ["cy", *keys]})
    assert outputs["u"][:, 0].tolist() == [-1, *range(60)]
    assert outputs["b"][:, 0].tolist() == [-1] + [0] * 60


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        ("plain", {"keys": ["a"]}, "no vocabulary or hash"),
        ("shop", {"keys": ["a"]}, "whole numbers"),
        ("user", {"keys": [""]}, "1 to 65535 bytes"),
        ("user", {"keys": [1.5]}, "string or a whole number"),
        ("user", {"keys": "a"}, "list"),
        ("user", {"keys": ["a", "b"]}, "shape"),
        ("user", {"keys": ["a"], "ids": [0]}, "either"),
        ("user", {"ids": [3]}, "out of range"),
    ],
)
def test_a_bad_key_stores_nothing(model, table, options, words):
    with pytest.raises(RequestError, match=words):
        embserve.update_rows(model, table, rows=[[1, 1]], **options)
    assert not list(model.glob("1/updates/*.safetensors"))
