"""A spec may repeat what an exported graph says about a lookup, but may not contradict it."""

import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError
from embserve.convert.importer import import_checkpoint
from embserve.convert.spec.apply import apply_spec
from embserve.convert.spec.schema import Spec
from tests.helpers.models import cut


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(9, 2, mode="sum")
        self.first, self.second = nn.Embedding(9, 2), nn.Embedding(9, 2)

    def forward(self, tags, tag_starts, seen, seen_starts, times, grid, factors, padded, x, price):
        return (
            self.bag(tags, tag_starts)
            + self.bag(seen, seen_starts)
            + self.bag(seen, seen_starts, times * 2)
            + self.bag(grid, per_sample_weights=factors)
            + self.bag(padded, per_sample_weights=(padded != 0).float())
            + self.first(x % 9) * self.second(x % 7) * price
        )


@pytest.fixture(scope="module")
def model():
    bags, matrix = (torch.arange(6), torch.tensor([0, 1, 4])), torch.arange(6).view(3, 2)
    others = matrix, torch.rand(3, 2), matrix, torch.arange(3), torch.rand(3, 2)
    return cut(Lookups(), *bags, *bags, torch.rand(6), *others)


@pytest.mark.parametrize(
    ("name", "weighted"),
    {
        "tags": False,
        "seen": True,
        "grid": True,
        "padded": False,
        "x": False,
        "price": False,
    }.items(),
)
def test_weighted_must_agree_with_the_graph(model, name, weighted):
    for keys in {}, {"weighted": weighted}:
        applied = apply_spec(model, Spec(features=[{"name": name, **keys}]), None)
        assert applied.manifest == model.manifest
    with pytest.raises(ModelError, match=f"weighted = {str(not weighted).lower()}.*remove"):
        apply_spec(model, Spec(features=[{"name": name, "weighted": not weighted}]), None)


@pytest.mark.parametrize("table", ["first", "second", "second.weight"])
def test_an_input_may_name_any_table_that_it_feeds(model, table):
    spec = Spec(features=[{"name": "x", "table": table, "pooling": "none"}])
    assert apply_spec(model, spec, None).manifest == model.manifest


@pytest.mark.parametrize(
    ("section", "found"),
    [
        ({"name": "tags", "pooling": "mean"}, "the pooling 'sum'"),
        ({"name": "x", "table": "bag"}, "the table 'first'.*the table 'second'"),
        ({"name": "x", "pooling": "sum"}, "the pooling 'none'"),
        ({"name": "price", "table": "bag"}, "input 'price' feeds no lookup"),
    ],
)
def test_a_table_or_a_pooling_must_agree_with_the_graph(model, section, found):
    with pytest.raises(ModelError, match=f"disagrees with the graph.*{found}.*remove"):
        apply_spec(model, Spec(features=[section]), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[features]]\nname = "input"\nweighted = true', "remove `weighted`"),
        ('[tables.0]\nlayout = "prepack"', "remove `layout`"),
    ],
)
def test_a_contradiction_stops_the_import(tmp_path, text, message):
    module, ids = nn.Sequential(nn.EmbeddingBag(9, 2)), torch.arange(6).view(3, 2)
    source, spec = tmp_path / "model.pt2", tmp_path / "spec.toml"
    batch = [{0: torch.export.Dim.AUTO}]
    torch.export.save(torch.export.export(module, (ids,), dynamic_shapes=batch), source)
    spec.write_text(text)
    with pytest.raises(ModelError, match=message):
        import_checkpoint(source, tmp_path / "m", spec)
    with pytest.raises(ModelError, match=message):
        embserve.save(module, tmp_path / "m", ids, spec=spec)
    assert not (tmp_path / "m").exists()
