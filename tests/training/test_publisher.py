"""Trains plain and TorchRec models in this process, and checks what their pushes store."""

import copy
import gc
import shutil
from functools import partial

import pytest
import safetensors.numpy
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim import optimizer as optimizers
from torchrec.inference.modules import quantize_embeddings
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

import embserve
from embserve import ModelError, Publisher
from embserve.training import changed_rows, scanner
from embserve.updates.compaction import compact
from tests.helpers import torchrec_models
from tests.helpers.torchrec_models import (
    CPU,
    Ads,
    Managed,
    PositionWeighted,
    assert_same,
    request_of,
    scores_of,
    train_step,
)
from tests.training.towers import ROWS, Towers, assert_served, batch

pytestmark = pytest.mark.usefixtures("no_sweep")
OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.2),
    "momentum": partial(torch.optim.SGD, lr=0.2, momentum=0.9),
    "adagrad": partial(torch.optim.Adagrad, lr=0.2),
    "adam_with_decay": partial(torch.optim.Adam, lr=0.05, weight_decay=0.1),
    "sparse_adam": partial(torch.optim.SparseAdam, lr=0.05),
}


class Tied(Towers):
    """Scores every row of the table that it also looks up, and scales by an attribute."""

    def __init__(self):
        super().__init__()
        self.head, self.scale = nn.Linear(8, ROWS, bias=False), torch.ones(1)
        self.head.weight = self.tags.weight = self.users.weight

    def forward(self, user, tags):
        if self.training:
            self.scale = self.scale * 0.9
        return self.head(self.users(user) + self.tags(tags)) * self.scale * 0.1


class Derived(Towers):
    """Has tables and layers that the import computes from other weights."""

    def __init__(self):
        super().__init__(max_norm=1.5)
        parametrizations.weight_norm(self.tags)
        self.register_buffer("links", torch.eye(ROWS).roll(1, 0).to_sparse())
        self.temperature = nn.Parameter(torch.zeros(()))

    def forward(self, user, tags):
        linked = torch.sparse.mm(self.links, self.tags.weight)[user].sum(1, keepdim=True)
        return (super().forward(user, tags) + linked) * self.temperature.exp()


def update(folder, number):
    return safetensors.numpy.load_file(folder / f"1/updates/{number}.safetensors")


@pytest.fixture
def hashed(monkeypatch):
    """Lists the number of rows in each comparison."""
    counts, digests_of = [], changed_rows.digests_of
    monkeypatch.setattr(
        changed_rows, "digests_of", lambda t: counts.append(len(t)) or digests_of(t)
    )
    return counts


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("sparse", [False, True])
def test_served_scores_follow_every_optimizer(tmp_path, hashed, name, sparse):
    if (name, sparse) in (("adam_with_decay", True), ("sparse_adam", False)):
        pytest.skip("torch has no such optimizer")
    model = Towers(sparse)
    embserve.save(model, tmp_path, batch(0))
    tables = OPTIMIZERS[name]([model.users.weight, model.tags.weight])
    dense, publisher = torch.optim.AdamW(model.top.parameters()), Publisher(model, tmp_path)
    for number in 1, 2, 3:
        for step in range(number):
            train_step(model, batch(10 * number + step), tables, dense)
        hashed.clear()
        assert publisher.push() == number
        assert_served(model, tmp_path)
    is_tracked = sparse and name != "momentum"
    assert sum(hashed) <= 3 * 6 * 4 if is_tracked else sum(hashed) == 2 * ROWS
    assert model.training and publisher.version == 1


@pytest.mark.parametrize("kind", [Tied, Derived])
def test_what_the_import_derived_from_weights_follows_them(tmp_path, kind):
    model = kind()
    embserve.save(model, tmp_path, batch(0))
    optimizer, publisher = torch.optim.Adam(model.parameters(), 0.05), Publisher(model, tmp_path)
    for step in range(3):
        train_step(model, batch(step), optimizer)
        publisher.push()
        assert_served(model, tmp_path)
    compact(tmp_path / "1")
    assert_served(model, tmp_path)


@pytest.mark.parametrize("kind", [Ads, PositionWeighted, Managed])
def test_torchrec_models_follow(tmp_path, kind):
    model = kind()
    embserve.save(model, tmp_path, kind.batch())
    optimizer = torch.optim.Adam(model.parameters(), 0.05, weight_decay=0.1)
    publisher = Publisher(model, tmp_path)
    for step in range(4):
        train_step(model, kind.batch(8, seed=step), optimizer)
        publisher.push()
        args = kind.batch(20, 9, seed=50 + step)
        assert_same(embserve.load(tmp_path).infer(request_of(*args)), scores_of(model, *args))


def test_a_fused_update_counts_when_its_backward_pass_runs(tmp_path, hashed):
    model = torchrec_models.Ads(rows=ROWS)
    tables = [
        torchrec_models.bag_table(key, [key], rows=ROWS) for key in ("user", "ad", "tags", "topics")
    ]
    plain = torchrec_models.torchrec.EmbeddingBagCollection(tables)
    model.pooled = fuse_embedding_optimizer(plain, torch.optim.Adagrad, {"lr": 0.5}, CPU)
    embserve.save(model, tmp_path, Ads.batch())
    publisher, args = Publisher(model, tmp_path), Ads.batch(8)
    loss = model(*args)["click"].sum()
    publisher.push()
    loss.backward()
    hashed.clear()
    publisher.push()
    assert sum(hashed) - ROWS <= len(args[1].values())  # The history's table is not fused.
    assert_same(embserve.load(tmp_path).infer(request_of(*args)), scores_of(model, *args))


def test_an_update_holds_only_what_has_changed(tmp_path, saved):
    model, optimizer, publisher = saved
    assert update(tmp_path, publisher.push()) == {}
    model.top[0].requires_grad_(False)
    user, tags = batch(1)
    train_step(model, (user, tags), optimizer)
    tensors = update(tmp_path, publisher.push())
    assert tensors["users.ids"].tolist() == user.unique().tolist()
    assert tensors["tags.ids"].tolist() == tags.unique().tolist()
    assert {"top.1.running_var.constant", "top.3.weight.constant"} < tensors.keys()
    assert "top.0.weight.constant" not in tensors


@pytest.mark.parametrize(
    "way", ["in place", "load", "new memory", "own optimizer", "closure", "hook", "compare_all"]
)
def test_other_changes_to_a_tracked_table_are_found(tmp_path, saved, way):
    class Decay(torch.optim.Optimizer):
        def step(self):
            model.users.weight.data.mul_(0.5)

    model, optimizer, publisher = saved
    train_step(model, batch(1), optimizer)
    if way == "in place":
        model.users.weight.detach()[100:].zero_()
    elif way == "load":
        model.load_state_dict(Towers().state_dict())
    elif way == "new memory":
        model.users.weight.data = torch.randn(ROWS, 8)
    elif way == "own optimizer":
        Decay(model.users.parameters(), {}).step()
    elif way == "closure":
        model(*batch(3)).sum().backward()
        optimizer.step(model.users.weight.detach()[100:].zero_)
    elif way == "hook":
        optimizer.register_step_post_hook(lambda own, *_: own.zero_grad(set_to_none=False))
    else:
        model.users.weight.data.neg_()
    train_step(model, batch(2), optimizer)
    publisher.push(compare_all=way == "compare_all")
    assert_served(model, tmp_path)


def test_the_sweep_finds_writes_through_data_and_ends_the_tracking(
    tmp_path, saved, monkeypatch, caplog
):
    model, optimizer, publisher = saved
    monkeypatch.setattr(scanner, "_SWEEP_BYTES", ROWS * 8 * 4 * 2 // 3 + 1)
    model.tags.weight.data[-20:] += 1
    for step in range(3):
        train_step(model, batch(step), optimizer)
        publisher.push()
    assert_served(model, tmp_path)
    assert "rows of 'tags' have changed outside its optimizer" in caplog.text
    model.users.weight.data[-20:] += 1
    train_step(model, batch(5), optimizer)
    publisher.push()
    assert_served(model, tmp_path)


def test_a_trainer_that_starts_again_sends_what_differs(tmp_path, saved):
    model, optimizer, publisher = saved
    train_step(model, batch(1), optimizer)
    publisher.push()
    restarted = copy.deepcopy(model)
    user, _ = later = batch(2)
    train_step(model, later, optimizer)
    publisher.push()
    assert update(tmp_path, Publisher(restarted, tmp_path).push())["users.ids"].tolist() == (
        user.unique().tolist()
    )
    assert_served(restarted, tmp_path)
    assert update(tmp_path, Publisher(restarted, tmp_path / "1").push()) == {}


def test_a_push_undoes_other_writers_and_mends_a_restored_log(tmp_path, saved):
    model, optimizer, publisher = saved
    shutil.copytree(tmp_path / "1", tmp_path / ".backup")
    embserve.update_rows(tmp_path, "users", [5], [[9.0] * 8])
    train_step(model, batch(1), optimizer)
    assert publisher.push() == 2
    assert_served(model, tmp_path)
    shutil.rmtree(tmp_path / "1")
    (tmp_path / ".backup").rename(tmp_path / "1")
    assert publisher.push() == 1
    assert_served(model, tmp_path)


def test_a_publisher_stays_with_the_version_of_its_own_model(tmp_path, saved, caplog):
    model, _, publisher = saved
    embserve.save(Towers(), tmp_path, batch(0))
    assert (Publisher(model, tmp_path).version, Publisher(Towers(), tmp_path).version) == (1, 2)
    publisher.push()
    assert "pushes still go to version 1" in caplog.text
    shutil.rmtree(tmp_path / "1")
    with pytest.raises(ModelError, match="has been removed"):
        publisher.push()
    with pytest.raises(ModelError, match=r"call `embserve.save` first"):
        Publisher(model, tmp_path / "nothing")


@pytest.mark.parametrize("dtype", ["fp16", "int8", "int4"])
def test_rounded_tables_get_the_rows_that_a_new_save_would(tmp_path, dtype):
    model = Towers()
    embserve.save(model, tmp_path / "a", batch(0), dtype=dtype)
    publisher = Publisher(model, tmp_path / "a")
    assert update(tmp_path / "a", publisher.push()) == {}
    train_step(model, batch(1), torch.optim.AdamW(model.parameters(), 0.1))
    publisher.push()
    embserve.save(model, tmp_path / "b", batch(0), dtype=dtype)
    request = dict(zip(("user", "tags"), batch(2, 50), strict=True))
    pushed, again = (embserve.load(tmp_path / name).infer(request) for name in "ab")
    assert_same(pushed, again.values())


def test_a_quantized_collection_may_stay_frozen_under_layers_that_train(tmp_path):
    model = quantize_embeddings(Ads(), torch.qint8, False)
    embserve.save(model, tmp_path, Ads.batch())
    publisher, args = Publisher(model, tmp_path), Ads.batch(8)
    train_step(model, args, torch.optim.SGD(model.parameters(), 0.1))
    publisher.push()
    assert_same(embserve.load(tmp_path).infer(request_of(*args)), scores_of(model, *args))
    model.state_dict()["pooled.embedding_bags.t_ad.weight"][0, 5] ^= 1
    with pytest.raises(ModelError, match="quantized table 't_ad' has changed"):
        publisher.push()


def test_a_push_works_under_a_trainers_own_modes_and_leaves_no_hook(tmp_path):
    model = Derived()
    embserve.save(model, tmp_path, batch(0))
    gc.collect()
    hooks = len(optimizers._global_optimizer_post_hooks)
    train_step(model, batch(1), torch.optim.SGD(model.parameters(), 0.1))
    with torch.autocast("cpu"), torch.device("meta"):
        Publisher(model, tmp_path).push()
    assert_served(model, tmp_path)
    gc.collect()
    assert len(optimizers._global_optimizer_post_hooks) == hooks
