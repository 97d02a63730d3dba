"""Checks where pushes end: a change that no update can carry is refused, and nothing is stored."""

import copy
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError, Publisher
from tests.helpers.torchrec_models import (
    train_step,
)
from tests.training.towers import ROWS, Towers, assert_served, batch

pytestmark = pytest.mark.usefixtures("no_sweep")


def stored(folder):
    return sorted(path.name for path in folder.glob("1/updates/[!.]*"))


@pytest.mark.parametrize(
    ("weight", "value", "words"),
    [
        ("users.weight", torch.nan, "row 3 of table 'users' holds a NaN"),
        ("tags.weight", torch.inf, "row 3 of table 'tags' holds a NaN or an infinity"),
        ("top.0.weight", -torch.inf, "'top.0.weight' holds a NaN or an infinity"),
        ("top.1.running_mean", torch.nan, "'top.1.running_mean' holds a NaN"),
    ],
)
def test_a_weight_that_is_not_finite_stores_nothing_and_loses_nothing(
    tmp_path, saved, weight, value, words
):
    model, optimizer, publisher = saved
    train_step(model, batch(1), optimizer)
    tensor = model.state_dict()[weight]
    kept, tensor[3] = tensor[3].clone(), value
    for own in publisher, Publisher(model, tmp_path):
        with pytest.raises(ModelError, match=words):
            own.push()
    assert not stored(tmp_path)
    tensor[3] = kept
    assert publisher.push() == 1
    assert_served(model, tmp_path)


def test_a_model_of_another_shape_is_refused(tmp_path, saved):
    model, _, publisher = saved
    grown = Towers()
    grown.extra = nn.Linear(1, 1)
    for other, words in [
        (Towers(rows=ROWS + 1), r"'users.weight' has the shape \[201, 8\], but \[200, 8\]"),
        (grown, "has 'extra.weight', which the version lacks"),
        (nn.Sequential(model), "lacks 'users.weight'"),
    ]:
        with pytest.raises(ModelError, match=words):
            Publisher(other, tmp_path)
    model.top[3] = nn.Linear(8, 2)
    with pytest.raises(ModelError, match=r"'top.3.weight' has the shape"):
        publisher.push()
    assert not stored(tmp_path)


@pytest.mark.parametrize("way", ["cache", "closure", "item"])
def test_a_copy_of_a_weight_that_no_push_could_renew_is_refused(tmp_path, way):
    class Stale(Towers):
        cached = None

        def forward(self, user, tags):
            if way == "cache":
                self.cached = self.users.weight.mean() if self.cached is None else self.cached
                return super().forward(user, tags) + self.cached
            bias = outside if way == "closure" else self.top[3].bias.item()
            return super().forward(user, tags) * bias

    outside, model = nn.Parameter(torch.ones(1)), Stale()
    embserve.save(model, tmp_path, batch(0))
    with pytest.raises(ModelError, match="no push could renew"):
        Publisher(model, tmp_path)


class Stateful(Towers):
    """Reads tensors from wherever people keep them."""

    def __init__(self):
        super().__init__()
        self.stats = {"count": 0, "mean": torch.zeros(1)}
        self.helper = SimpleNamespace(norms=[nn.BatchNorm1d(1).eval()])
        self.average, self.limit, self.cached = self.top[3].bias.detach(), torch.ones(()), None
        self.register_buffer("base", torch.ones(1))
        self.register_buffer("columns", torch.tensor([0, 1]))
        self.register_buffer("later", None)

    def forward(self, user, tags):
        self.cached = self.base * 2 if self.cached is None else self.cached
        scores = super().forward(user, tags[:, self.columns]) - self.stats["mean"] + self.average
        scores = self.helper.norms[0](scores) * float(self.limit) + self.cached
        return scores if self.later is None else scores + self.later


@pytest.fixture(scope="module")
def stateful(tmp_path_factory):
    model, folder = Stateful(), tmp_path_factory.mktemp("stateful")
    embserve.save(model, folder, (batch(0)[0], batch(0)[1].repeat(1, 4)))
    return model, folder


def copy_of(stateful, folder):
    shutil.copytree(stateful[1], folder, dirs_exist_ok=True)
    model = copy.deepcopy(stateful[0])
    model.average = model.top[3].bias.detach()
    return model, Publisher(model, folder)


def test_tensors_in_dicts_lists_and_helpers_follow(tmp_path, stateful):
    model, publisher = copy_of(stateful, tmp_path)
    model.stats["mean"], model.columns[1] = torch.ones(1), 2
    model.helper.norms[0].running_mean += 3
    publisher.push()
    assert_served(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("average", torch.ones(1), "'average' and 'top.3.bias' were one tensor"),
        ("limit", torch.zeros(()), "'limit' has changed, but the saved model holds a copy"),
        ("base", torch.zeros(1), "'base' has changed, but the saved model holds a copy"),
        ("later", torch.ones(1), "has 'later', which the version lacks"),
        ("columns", torch.tensor([0, 9]), "fails with the model's new whole numbers"),
    ],
)
def test_a_change_that_no_update_could_carry_is_refused(tmp_path, stateful, name, value, words):
    model, publisher = copy_of(stateful, tmp_path)
    setattr(model, name, value)
    with pytest.raises(ModelError, match=words):
        publisher.push()
    assert not stored(tmp_path)


def test_a_damaged_version_raises_model_error(tmp_path, saved):
    (tmp_path / "1/dense.safetensors").write_bytes(b"cut")
    with pytest.raises(ModelError, match="can't be published"):
        Publisher(saved[0], tmp_path)
