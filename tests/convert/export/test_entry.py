"""`embserve.save` takes the entry point, the example and the spec as people hold them."""

from collections import UserDict
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError
from embserve.convert.export import structures
from embserve.storage.version_folder import read_manifest
from tests.convert.export.sequences import assert_answers

USER, ITEM = torch.tensor([1, 2, 3]), torch.tensor([4, 0, 2])


class Interaction:
    """Like RecBole's class, it is no Mapping, and it remembers its length."""

    def __init__(self, fields):
        self.fields, self.length = dict(fields), next(iter(fields.values())).shape[0]

    def __getitem__(self, name):
        return self.fields[name]

    def __len__(self):
        return self.length

    @property
    def columns(self):
        return list(self.fields)

    def to(self, device):
        return Interaction({name: own.to(device) for name, own in self.fields.items()})


class Opaque:
    """It gives tensors by name, but can't list their names."""

    def __init__(self, scale, fields):
        self.scale, self._fields = scale, fields

    def __getitem__(self, name):
        return self._fields[name]


class Configured(Opaque):
    def keys(self):
        return self._fields.keys()


@dataclass(frozen=True, slots=True)
class Record:
    user: torch.Tensor
    item: torch.Tensor
    note: str = ""


class Pair(NamedTuple):
    user: torch.Tensor
    item: torch.Tensor


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(5, 4), nn.Embedding(5, 4)
        self.requires_grad_(False)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)

    def predict(self, batch):
        self.calls = 1
        batch = batch.to("cpu")
        return self(batch["user"], batch["item"]).view(len(batch), 1)

    def scaled(self, user, item, factor):
        return self(user, item) * factor

    def as_array(self, user, item):
        return self(user, item).numpy()

    def from_record(self, batch):
        return Record(self.users(batch.user), self.items(batch.item))

    def from_tuple(self, inputs):
        return self(inputs[0]["user"], inputs[1]["item"]), {"vector": self.users(inputs[0]["user"])}


def names(version):
    manifest = read_manifest(version)
    parts = [i for i in manifest.inputs if not i.optional], manifest.outputs, manifest.tables
    return [[part.name for part in own] for own in parts]


def test_a_method_gets_the_users_own_type_and_unread_fields_are_not_required(tmp_path):
    module = Factors()
    unread = {"label": torch.ones(3, dtype=torch.uint8), "epoch": torch.tensor(1), "t": ITEM[:1]}
    example = Interaction({"user": USER, "item": USER, "time": torch.rand(3, 7)} | unread)
    version = embserve.save(module.predict, tmp_path, example)
    assert names(version) == [["user", "item"], ["output_0"], ["users", "items"]]
    assert not hasattr(module, "calls")
    request = {"user": USER[:2], "item": ITEM[:2]}
    assert_answers(embserve.load(version), request, module(**request))


@pytest.mark.parametrize(
    "make",
    [
        Interaction,
        UserDict,
        lambda fields: Opaque(2.0, fields),
        lambda fields: Configured(2.0, fields),
        lambda fields: Record(**fields, note="kept"),
        lambda fields: Pair(**fields),
        lambda fields: SimpleNamespace(**fields),
    ],
)
def test_any_holder_of_named_tensors_can_be_refilled(make):
    example = make({"user": USER, "item": USER})
    assert [path for path, _ in structures.tensors_in(example)] == [("user",), ("item",)]
    other = structures.filler(example)(iter([ITEM[:2], USER[:2]]))
    assert type(other) is type(example)
    assert [own.tolist() for _, own in structures.tensors_in(other)] == [[4, 0], [1, 2]]
    assert all(own is USER for _, own in structures.tensors_in(example))
    for setting in "scale", "note":
        assert getattr(other, setting, None) == getattr(example, setting, None)


@pytest.mark.parametrize(
    ("entry", "example", "outputs"),
    [
        (lambda m: torch.compile(m), (USER, ITEM), ["output_0"]),
        (lambda m: torch.compile(m.forward), (USER, ITEM), ["output_0"]),
        (lambda m: partial(m.scaled, factor=2), (USER, ITEM), ["output_0"]),
        (lambda m: m, {"item": ITEM, "user": USER, "label": ITEM}, ["output_0"]),
        (lambda m: m.from_record, Record(USER, ITEM), ["user", "item"]),
        (lambda m: m.from_tuple, ({"user": USER}, {"item": ITEM}), ["output_0", "vector"]),
    ],
    ids=[
        "compiled",
        "a compiled method",
        "a partial",
        "a spare field",
        "a dataclass",
        "dicts in a tuple",
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script_method")
def test_the_users_names_are_kept(tmp_path, entry, example, outputs):
    inputs, found, tables = names(embserve.save(entry(Factors()), tmp_path, example))
    assert (set(inputs), found, tables) == ({"user", "item"}, outputs, ["users", "items"])


@pytest.mark.parametrize(
    ("entry", "example", "options", "message"),
    [
        (lambda m: lambda user: user, USER, {}, "nn.Module or one of its methods"),
        (lambda m: torch.jit.script(m), (USER, ITEM), {}, "save the original module"),
        (lambda m: m.as_array, (USER, ITEM), {}, "before they become arrays"),
        (lambda m: m, (USER,), {}, r"doesn't fit the model's arguments, \(user, item\)"),
        (lambda m: m, (USER.numpy(), ITEM.numpy()), {}, "holds no tensors"),
        (lambda m: m, (USER + 9, ITEM), {}, r"fails on its own example.*`return \(self.users"),
        (lambda m: m, (USER[:1], ITEM[:1]), {}, "two or more rows"),
        (lambda m: m, (USER, ITEM), {"spec": {"feature": []}}, "did you mean 'features'"),
        (lambda m: m, (USER, ITEM), {"spec": "absent.toml"}, "absent.toml"),
        (lambda m: m, (USER, ITEM), {"spec": ["features"]}, "a file's path or a dict"),
        (lambda m: m, (USER, ITEM), {"vocabularies": ["a", "b"]}, "must name its inputs"),
        (lambda m: m, (USER, ITEM), {"vocabularies": {"itm": ["a"]}}, "did you mean 'item'"),
        (lambda m: m, (USER, ITEM), {"vocabularies": {"item": {"a": 5}}}, "rows 0 to 4"),
        (lambda m: m, (USER, ITEM), {"vocabularies": {"item": {0: "a", 1: "b"}}}, "swap the keys"),
        (lambda m: m, (USER, ITEM), {"vocabularies": {"item": {"a", "b"}}}, "a set doesn't"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_mistake_is_a_model_error(tmp_path, entry, example, options, message):
    with pytest.raises(ModelError, match=message):
        embserve.save(entry(Factors()), tmp_path / "model", example, **options)
    assert not list(tmp_path.iterdir())


def test_the_spec_and_the_vocabularies_may_come_from_python(tmp_path):
    module = Factors()
    spec = {"outputs": ["score"], "features": [{"name": "item", "unknown": "default"}]}
    vocabularies = {
        "user": np.array([50, 40, 30, 20, 10]),
        "item": {"[PAD]": 0, np.str_("shoes"): np.int64(3), "hat": torch.tensor(1)},
    }
    embserve.save(module, tmp_path, (USER, ITEM), spec=spec, vocabularies=vocabularies)
    found = embserve.load(tmp_path).infer({"user": [10, 40, 50], "item": ["hat", "shoes", "new"]})
    expected = module(torch.tensor([4, 1, 0]), torch.tensor([1, 3, 0]))
    torch.testing.assert_close(found["score"], expected)


def test_values_from_python_are_taken_as_they_are(tmp_path):
    """In a file, these values would be numbers that a spreadsheet has reformatted."""
    module, items = Factors(), dict.fromkeys(["1.000", "1", " 7", "1.23457E+11", "7.0"]).keys()
    embserve.save(module, tmp_path, (USER, ITEM), vocabularies={"item": items})
    found = embserve.load(tmp_path).infer({"user": [1], "item": list(items)})["output_0"]
    torch.testing.assert_close(found, module(USER[:1], torch.arange(5)))
