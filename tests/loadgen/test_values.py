"""Generated requests draw from all that a model accepts, and only the admin token sees entries."""

import json
import os
import shutil
from collections import Counter

import pytest
import torch
from torch import nn

import embserve
from embserve.errors import EmbserveError
from embserve.loadgen.target import locate
from embserve.loadgen.vocabularies import Vocabularies
from tests.helpers.server import ADMIN, ADMIN_TOKEN, Server

ROWS = 50_000
USERS = {f"ø{row * 7919:x}": row for row in range(ROWS)}
ITEMS = {row * 13 + 2**40: row for row in range(ROWS)}
AGES = list(range(10, 210, 10))
KEY = {"Authorization": "Bearer key"}
AS_CALLER = "--api-key", "key"
NAMES = "user", "item", "query", "code", "age"


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(ROWS, 1) for _ in NAMES)

    def forward(self, user, item, query, code, age):
        ids = user, item, query, code, age
        return sum(table(own) for table, own in zip(self.tables, ids, strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    features = [
        {"name": "user"},
        {"name": "item"},
        {"name": "query", "hash": "xxh64"},
        {"name": "code", "modulus": 300, "parse": "hex"},
        {"name": "age", "boundaries": AGES},
    ]
    return embserve.save(
        Summed().eval(),
        tmp_path_factory.mktemp("models") / "m",
        {name: torch.arange(3) for name in NAMES},
        spec={"features": features},
        vocabularies={"user": USERS, "item": ITEMS},
    ).parent


@pytest.fixture(scope="module")
def server(folder):
    flags = "--threads", 1, "--http-workers", 2, "--admin-token", ADMIN_TOKEN, *AS_CALLER
    with Server(folder, *flags) as running:
        yield running


def generated(loadtest, server, tmp_path, *flags):
    """Returns all the values of each input."""
    file = tmp_path / "data.json"
    loadtest(server.address, *AS_CALLER, "--batch", 500, "--input-data", file, *flags)
    steps = json.loads(file.read_text())["data"]
    return {name: [value for step in steps for value in step[name]["content"]] for name in NAMES}


@pytest.mark.parametrize("from_folder", [False, True])
def test_values_come_from_all_of_each_input(loadtest, server, folder, tmp_path, from_folder):
    flags = ("--admin-token", "", "--model-folder", folder) * from_folder
    sent = generated(loadtest, server, tmp_path, "--distinct", 40, *flags)
    # 20,000 uniform draws from 50,000 hit 16,484 on average, give or take 45.
    for name, vocabulary in ("user", USERS), ("item", ITEMS):
        rows = {vocabulary[value] for value in sent[name]}
        assert len(rows) == pytest.approx(16_484, abs=300)
        assert sum(rows) / len(rows) == pytest.approx(ROWS / 2, rel=0.03)
    assert len(set(embserve.hash_ids(sent["query"], size=ROWS))) > 15_500
    assert {int(code, 16) for code in sent["code"]} == set(range(300))
    assert len(torch.bucketize(torch.tensor(sent["age"]), torch.tensor(AGES)).unique()) == 21


def test_a_model_folder_must_match_the_server(loadtest, server, folder, tmp_path):
    def test_with(path):
        return loadtest(server.address, *AS_CALLER, "--distinct", 1, "--model-folder", path)

    example = {name: torch.arange(3) for name in NAMES}
    few = {"spec": {"features": [{"name": "user"}]}, "vocabularies": {"user": {"a": 0, "b": 1}}}
    other = embserve.save(Summed().eval(), tmp_path / "m", example, **few).parent
    with pytest.raises(EmbserveError, match=r"has 2 entries .* loaded 50,000: set --model-folder"):
        test_with(other)
    (other / "1").rename(other / "2")
    for path in other, other / "2":
        with pytest.raises(EmbserveError, match=r"runs version 1, .*: set --model-folder"):
            test_with(path)
    shutil.copytree(folder / "1", other / "1")
    assert test_with(other).json["workload"]["values"]["user"]["of"] == ROWS


@pytest.mark.parametrize("key", [(), AS_CALLER])
def test_a_token_is_ignored_if_the_server_has_none(folder, key):
    with Server(folder, "--threads", 1, *key) as plain:
        target = locate(plain.address, "m", None, 10, ["Authorization: Bearer key"] if key else [])
        vocabularies = Vocabularies(target, ADMIN_TOKEN)
        domain = vocabularies.domains().inputs["user"]
        assert vocabularies.entries("inputs", "user", domain, 1, 0) is None


def test_zipf_ranks_the_whole_vocabulary(loadtest, server, tmp_path):
    sent = generated(loadtest, server, tmp_path, "--distinct", 40, "--ids", "zipf")
    counts = sorted(Counter(sent["user"]).values(), reverse=True)
    whole = sum(rank**-1.05 for rank in range(1, ROWS + 1))
    assert counts[:2] == pytest.approx([20_000 / whole, 20_000 / whole / 2**1.05], rel=0.1)


def test_the_results_count_the_values_that_were_sent(loadtest, server, tmp_path):
    flags = "--distinct", 100
    run = loadtest(server.address, *AS_CALLER, *flags, "--batch", 500, "--rate", 30)
    count = run.json["workload"]["sent"]
    assert (run.json["errors"], count) == ({}, run.json["requests"])
    distinct = len(set(generated(loadtest, server, tmp_path, *flags)["user"][: 500 * count]))
    drawn = {"source": "vocabulary", "distinct": distinct, "of": ROWS}
    assert run.json["workload"]["values"]["user"] == drawn
    assert f"user: {distinct:,} of 50,000 vocabulary entries" in run.printed
    assert run.json["candidates_per_request"] == 500

    host = run.json["server"]
    assert (run.json["model_version"], host["threads"], host["http_workers"]) == ("1", 1, 2)
    assert 1 <= host["cores"] <= os.cpu_count()
    assert "m, version 1, at " in run.printed
    assert f"of {host['cpu']} " in run.printed and "1 thread and 2 HTTP workers" in run.printed
    assert set(run.json["server_busy"]) == {"http", "workers", "decode", "cores"}


def test_a_longer_test_gets_more_requests(loadtest, server, tmp_path):
    flags = "--batch", 1, "--rate", 1000, "--duration", 10
    assert len(generated(loadtest, server, tmp_path, *flags)["user"]) == 10_500


def test_entries_need_the_admin_token(loadtest, server):
    path = "/v2/models/m/values"
    server.get(f"{path}/vocabulary?input=user").assert_refused(401)
    server.get(f"{path}/vocabulary?input=user", KEY).assert_refused(403, "admin token")
    assert server.get(path, KEY).json()["inputs"]["user"] == {
        "kind": "vocabulary",
        "count": ROWS,
        "names_items": False,
    }
    whole = server.get(f"{path}/vocabulary?input=user&count=1000000", ADMIN).json()
    assert (whole["total"], sorted(whole["values"])) == (ROWS, sorted(USERS))
    server.get(f"{path}/vocabulary?input=usr", ADMIN).assert_refused(404, "did you mean 'user'")
    server.get(f"{path}/vocabulary?input=user&count=0", ADMIN).assert_refused(400, "count")
    server.get(f"{path}/keys", ADMIN).assert_refused(404, "no catalog")

    flags = *AS_CALLER, "--distinct", 1, "--admin-token"
    with pytest.raises(EmbserveError, match=r"hides the vocabulary of 'user', 'item'.*--admin-tok"):
        loadtest(server.address, *flags, "")
    with pytest.raises(EmbserveError, match=r"401 \(check --admin-token"):
        loadtest(server.address, *flags, "wrong")
