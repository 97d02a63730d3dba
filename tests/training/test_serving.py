"""Pushes to a real server, and sends a saved TorchRec model every form of request."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchrec
from torch import nn

import embserve
from tests.cluster.sharded import under_load
from tests.helpers.operating import command
from tests.helpers.server import Server, body, wait_until
from tests.helpers.torchrec_models import (
    DIM,
    Ads,
    assert_same,
    bag_table,
    bags,
    managed,
    request_of,
    scores_of,
    sequence_table,
    train_step,
)

RAW_IDS = torch.arange(1, 9) * 10**15


class Remapped(nn.Module):
    """Gives each raw id its own number, in whichever row the map has put it."""

    def __init__(self):
        super().__init__()
        self.sparse = managed([bag_table("t", ["a"], rows=9)])
        self.shuffle()

    def forward(self, kjt):
        return self.sparse(kjt)[0]["a"][:, :1]

    def shuffle(self):
        state, rows = self.state_dict(), torch.randperm(8)
        module = "sparse._managed_collision_collection._managed_collision_modules.t."
        state[module + "_mch_sorted_raw_ids"][:8] = RAW_IDS
        state[module + "_mch_remapped_ids_mapping"][:8] = rows
        state["sparse._embedding_module.embedding_bags.t.weight"][rows, 0] = torch.arange(8.0)


class Longest(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = torchrec.EmbeddingCollection([sequence_table("t", ["history"])])

    def forward(self, sparse, times):
        return (self.items(sparse)["history"].to_padded_dense() * times).sum(1)


class Unbounded(Longest):
    def forward(self, sparse):
        return super().forward(sparse, 1)


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    return {"ads": Ads(), "remapped": Remapped(), "longest": Longest(), "unbounded": Unbounded()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory, models):
    root = tmp_path_factory.mktemp("repository")
    spec = {"score": "click", "features": [{"name": "history", "default": []}]}
    embserve.save(models["ads"], root / "ads", Ads.batch(), spec=spec)
    embserve.save(models["remapped"], root / "remapped", bags(["a"]))
    history = bags(["history"], fixed={"history": 3})
    embserve.save(models["longest"], root / "longest", (history, torch.rand(4, 3, DIM)))
    embserve.save(models["unbounded"], root / "unbounded", history)
    return root


@pytest.fixture(scope="module")
def server(repository):
    with Server(repository, "--max-batch-rows", 16) as started:
        wait_until(lambda: started.get("/v2/health/ready").status == 200)
        yield started


def test_a_push_keeps_the_version_its_metrics_and_its_waiting_feedback(server, repository, models):
    model, args = models["ads"], Ads.batch(2, 12, seed=3)
    before = server.infer("ads", request_of(*args))
    requests = server.metric("embserve_requests_total", model="ads")
    assert "last_update_age_seconds{" not in server.get("/metrics").body.decode()
    train_step(model, Ads.batch(16), torch.optim.AdamW(model.parameters(), 0.1))
    number = embserve.Publisher(model, repository / "ads").push()
    wait_until(lambda: server.metric("embserve_last_update", model="ads") == number)
    after = server.infer("ads", request_of(*args))
    assert_same(after.outputs, scores_of(model, *args))
    assert abs(after.outputs["click"] - before.outputs["click"]).min() > 1e-3
    assert after.json()["model_version"] == "1"
    wait_until(lambda: server.metric("embserve_requests_total", model="ads") == requests + 1)
    assert 0 < server.metric("embserve_last_update_age_seconds", model="ads") < 60
    feedback = server.post("ads", {"request_id": before.id, "labels": [1, 0]}, route="feedback")
    assert feedback.json() == {"counted": True}


def test_no_request_reads_new_rows_through_an_old_map(server, repository, models):
    model = models["remapped"]
    publisher = embserve.Publisher(model, repository / "remapped")
    with under_load(server, "remapped", {"a": RAW_IDS.repeat(40)[:, None]}) as replies:
        for _ in range(15):
            model.shuffle()
            number = publisher.push()
            wait_until(
                lambda n=number: server.metric("embserve_last_update", model="remapped") == n
            )
    assert {tuple(reply.outputs["output_0"].ravel()) for reply in replies} == {(*range(8),) * 40}


def test_one_users_history_is_shared_by_many_candidates(server, models):
    user = {"dense": [0.5, 1, 2], "user": [3], "tags": [], "topics": [4, 5]}
    ads = [{"ad": [number]} for number in range(40)]
    for history in [], [7, 8, 9], list(range(20)):
        context = user | ({"history": history} if history else {})
        reply = server.predict("ads", {"context": context, "instances": ads}).json()["predictions"]
        keys = ["user", "tags", "topics", "history", "ad"]
        lists = [own for key in keys for ad in ads for own in [(context | ad).get(key, [])]]
        ids, lengths = (
            torch.tensor([i for own in lists for i in own]),
            torch.tensor(list(map(len, lists))),
        )
        kjt = torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths)
        expected = scores_of(models["ads"], torch.tensor([user["dense"]] * 40), kjt)
        assert_same({name: [row[name] for row in reply] for name in ("click", "buy")}, expected)


def test_requests_with_histories_of_any_lengths_at_once(server, models):
    batches = [bags(["history"], 1 + seed % 20, 1 + seed % 5, seed=seed) for seed in range(60)]
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda kjt: server.infer("unbounded", request_of(kjt)), batches)
    for kjt, reply in zip(batches, replies, strict=True):
        assert_same(reply.outputs, scores_of(copy.copy(models["unbounded"]), kjt))


def test_bad_histories_are_refused_in_the_callers_own_words(server):
    def ask(model, **inputs):
        return server.post(model, body(inputs))

    ask("unbounded", history=[[1, 50]]).assert_refused(400, "'history'", "id 50")
    ask("unbounded", **{"history": [[1]], "history:ids": [[1]]}).assert_refused(400, "history:ids")
    times = torch.ones(1, 2, DIM)
    assert ask("longest", history=[[1]], times=times).status == 200
    ask("longest", history=[[1, 2, 3]], times=times).assert_refused(400, "3 ids", "2 long")
    lopsided = {"history": [1] * 50_000, "history.lengths": [50_000] + [0] * 999}
    ask("unbounded", **lopsided).assert_refused(413, "padded")


def test_the_commands_describe_and_load_a_model_with_views(server, repository):
    assert "history:ids" not in json.dumps(server.get("/v2/models/ads").json())
    assert "history" in command("inspect", repository / "ads")
    for name in "ads", "unbounded":
        flags = "--model", name, "--rate", 50, "--duration", 0.3
        before = server.metric("embserve_requests_total", model=name, status=200)
        command("loadtest", f"http://{server.address}", *flags)
        assert server.metric("embserve_requests_total", model=name, status=200) >= before + 10
