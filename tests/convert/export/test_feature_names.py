"""The spec's features bind to the keys of an exported KeyedJaggedTensor by name."""

import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError
from embserve.convert.export.feature_names import Key, Section, bind
from tests.helpers.reference import assert_close


def bound(tables, sections):
    """Each section is written as `name` or `name:table`."""
    tables = tables.split()
    keys = [Key(t + "_2" * (t in tables[:i]), (t,)) for i, t in enumerate(tables)]
    parts = [text.partition(":") for text in sections.split()]
    found = bind(keys, [Section(n, t or None) for n, _, t in parts], ["age"], [*tables, "city"])
    return " ".join(found.get(index, "-") for index in range(len(keys)))


@pytest.mark.parametrize(
    ("tables", "sections", "expected"),
    [
        ("t_C1 t_C2", "C2 C1", "C1 C2"),
        ("C1_table C10_table C2_table", "c10 c2 c1", "c1 c10 c2"),
        ("userEmbedding itemEmbedding", "item_id user_id", "user_id item_id"),
        ("table_0 table_1", "f1 f0", "f0 f1"),
        ("t_a t_b", "t_b t_a", "t_a t_b"),
        ("t_a t_b", "x:t_b y:t_a", "y x"),
        ("t_a t_b", "a:t_b b:t_a", "b a"),
        ("t_a t_b", "b", "- b"),
        ("t_a t_b", "age b", "- b"),
        ("t_a t_b", "city b age a", "a b"),
        ("t_a t_b t_b", "x:t_b a y:t_b", "a x y"),
        ("t_a t_b t_b", "b a y:t_b", "a b y"),
        ("t_a t_b t_b", "t_b_2 a", "a - t_b_2"),
        ("t_a t_b t_b", "a t_b_2 t_b", "a t_b t_b_2"),
        ("t_user t_item t_item", "user item user_history", "user item user_history"),
        ("t_age t_zip", "user_age user_zip", "user_age user_zip"),
        ("shared shared", "x y", "x y"),
    ],
)
def test_features_bind_by_their_evidence(tables, sections, expected):
    assert bound(tables, sections) == expected


@pytest.mark.parametrize(
    ("tables", "sections"),
    [
        ("t_a t_b", "x y"),
        ("t_a t_b", "b x"),
        ("t_a t_b", "age x"),
        ("t_a t_b", "x:t_a y:t_a"),
        ("t_a t_b t_b", "x:t_b"),
        ("t_a t_b t_b", "x a b"),
        ("t_age t_zip", "user_zip user_age"),
        ("t_age t_zip", "x user_age"),
    ],
)
def test_the_import_asks_where_the_evidence_settles_nothing(tables, sections):
    with pytest.raises(ModelError, match=f"read: {tables.replace(' ', ', ')}. Give .* `table`"):
        bound(tables, sections)


def test_a_misspelt_table_is_named():
    with pytest.raises(ModelError, match="did you mean 't_item'"):
        bound("t_user t_item", "x:t_itme")


class TwoKeys(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding_bags = nn.ModuleDict({n: nn.EmbeddingBag(9, 2) for n in ("t_C1", "t_C2")})
        self.age = nn.Embedding(9, 2)

    def forward(self, age, values, lengths):
        lengths = lengths.view(2, -1)
        ids, starts = values.split(lengths.sum(1).tolist()), lengths.cumsum(1) - lengths
        pooled = [bag(ids[i], starts[i]) for i, bag in enumerate(self.embedding_bags.values())]
        return torch.cat([self.age(age), *pooled], dim=1)


def test_each_features_ids_reach_its_own_table(tmp_path):
    module, spec = TwoKeys().requires_grad_(False), tmp_path / "spec.toml"
    spec.write_text("".join(f'[[features]]\nname = "{name}"\n' for name in ("C2", "age", "C1")))
    example = torch.tensor([7, 8, 0]), torch.arange(6), torch.ones(6, dtype=torch.int64)
    model = embserve.load(embserve.save(module, tmp_path / "m", example, spec=spec))
    found = model.infer({"age": [7, 8, 0], "C1": [0, 1, 2], "C2": [3, 4, 5]})
    assert_close(found["output_0"], module(*example))
