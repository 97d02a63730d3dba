"""Small recommenders and catalogs for the tests, and a plain oracle for what they must answer."""

import operator
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from torch import nn

import embserve
from tests.helpers.operating import command

pa, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])

GENRES = ["Drama", "Comedy", "Crime", "War", "Été"]
USERS = [f"u{number}" for number in range(1, 21)]


def keys(count, prefix="m"):
    return [f"{prefix}{number}" for number in range(1, count + 1)]


def feature(name, values, **more):
    """A spec's entry for an input whose row 0 is not one of its values."""
    return {"name": name, **more}, {name: {value: row for row, value in enumerate(values, 1)}}


def save(module, path, example, *features, inputs=None, **options):
    spec = {"features": [own for own, _ in features], "inputs": inputs or {}} | options.pop(
        "spec", {}
    )
    vocabularies = {name: values for _, own in features for name, values in own.items()}
    return embserve.save(
        module.eval(), path, example, spec=spec, vocabularies=vocabularies, **options
    )


def give_catalog(model, rows, key="item", schema=None):
    file = model.parent / f".{model.name}.parquet"
    file.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table(rows, schema) if isinstance(rows, dict) else pa.Table.from_pylist(rows, schema)
    pq.write_table(table, file)
    return command("catalog", model, file, "--key", key)


def compose(query, items, out, *flags):
    return command("compose", "--query", query, "--items", items, "--out", out, *flags)


class Echo(nn.Module):
    """A query model whose query is its input, so that a test can ask for any vector."""

    def __init__(self, width):
        super().__init__()
        self.user = nn.Embedding(2, width)
        nn.init.zeros_(self.user.weight)

    def forward(self, vector, user):
        return vector + self.user(user)


def save_echo(path, width):
    example = {"vector": torch.randn(3, width), "user": torch.zeros(3, dtype=torch.long)}
    return save(Echo(width), path, example, ({"name": "user", "default": 0}, {})).parent


class UserTower(nn.Module):
    def __init__(self, items=60, width=8, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.user, self.seen = (
            nn.Embedding(21, width),
            nn.Embedding(items + 1, width, padding_idx=0),
        )
        self.mix = nn.Linear(2 * width, width)

    def forward(self, user, history):
        return self.mix(torch.cat([self.user(user), self.seen(history).sum(1)], dim=1))


class ItemTower(nn.Module):
    def __init__(self, items=60, width=8, seed=1):
        super().__init__()
        torch.manual_seed(seed)
        self.item, self.genre = (
            nn.Embedding(items + 1, width),
            nn.Embedding(6, width, padding_idx=0),
        )
        self.mix = nn.Linear(2 * width + 1, width)

    def forward(self, item, genres, price):
        # The square root makes a negative price's vector NaN.
        parts = [self.item(item), self.genre(genres).sum(1), price.sqrt()[:, None]]
        return self.mix(torch.cat(parts, dim=1))


class Ranker(nn.Module):
    def __init__(self, items=60, seed=2):
        super().__init__()
        torch.manual_seed(seed)
        self.user, self.item = nn.Embedding(21, 4), nn.Embedding(items + 1, 4)
        self.top = nn.Sequential(nn.Linear(9, 16), nn.Tanh(), nn.Linear(16, 2))

    def forward(self, user, item, year):
        both = self.top(torch.cat([self.user(user), self.item(item), year[:, None]], dim=1))
        return {"ctr": both[:, 0].sigmoid(), "cvr": both[:, 1].sigmoid()}


class Sequential(nn.Module):
    """A small SASRec. `ending` turns the last state and the table into the scores."""

    def __init__(self, ending=None, items=60, width=8):
        super().__init__()
        torch.manual_seed(3)
        self.items, self.place = (
            nn.Embedding(items + 1, width, padding_idx=0),
            nn.Embedding(5, width),
        )
        self.layer = nn.TransformerEncoderLayer(width, 2, 16, dropout=0, batch_first=True)
        self.bias = nn.Parameter(torch.randn(items + 1))
        self.ending = ending or (lambda own, h: h[:, -1] @ own.items.weight.T)

    def forward(self, history):
        return self.ending(self, self.layer(self.items(history) + self.place.weight))


def ids(high, *shape):
    return torch.randint(1, high, shape, generator=torch.Generator().manual_seed(0))


PADDED = {"padding": {"length": 5, "side": "left", "id": 0}, "unknown": "skip", "default": []}


def save_user_tower(path, module):
    items = keys(module.seen.num_embeddings - 1)
    features = feature("user", USERS, unknown="default"), feature("history", items, **PADDED)
    return save(module, path, {"user": ids(21, 3), "history": ids(9, 3, 5)}, *features).parent


def save_item_tower(path, module):
    items = keys(module.item.num_embeddings - 1)
    features = feature("item", items, unknown="default"), feature("genres", GENRES, **PADDED)
    example = {"item": ids(9, 3), "genres": ids(6, 3, 5), "price": torch.rand(3)}
    return save(module, path, example, *features, inputs={"price": {"fill": 1.0}}).parent


def save_ranker(path, module, unknown="default"):
    items = keys(module.item.num_embeddings - 1)
    features = feature("user", USERS, unknown="default"), feature("item", items, unknown=unknown)
    example = {"user": ids(21, 3), "item": ids(9, 3), "year": torch.rand(3)}
    inputs, spec = {"year": {"mean": 2000, "std": 10, "default": 1990}}, {"score": "ctr"}
    return save(module, path, example, *features, inputs=inputs, spec=spec).parent


def save_sequential(path, module, named=True, **options):
    names = [feature("history", keys(module.items.num_embeddings - 1), **PADDED)] * named
    return save(module, path, {"history": ids(9, 3, 5)}, *names, **options).parent


def row_of(value, values):
    return values.index(value) + 1 if value in values else 0


def padded(names, values):
    rows = [row_of(name, values) for name in names[-5:] if name in values]
    return [0] * (5 - len(rows)) + rows


def films(count=60, seed=0):
    """Returns items with every kind of column, and with nulls and ties in each."""
    random = np.random.default_rng(seed)

    def maybe(value):
        return None if random.random() < 0.15 else value

    return [
        {
            "item": key,
            "title": f'<b>"{key}"\n\\ é\u2028',
            "year": maybe(int(random.integers(1990, 1996))),
            "price": maybe(float(random.integers(0, 8)) / 4),
            "in_stock": maybe(bool(random.random() < 0.7)),
            "brand": maybe(f"b{random.integers(5)}"),
            "genres": maybe([str(g) for g in random.choice(GENRES, random.integers(0, 4), False)]),
            "sizes": maybe(random.integers(-3, 300, random.integers(0, 3)).tolist()),
            "added": maybe(datetime(2024, 1, int(random.integers(1, 5)), tzinfo=UTC)),
        }
        for key in keys(count)
    ]


_COMPARISONS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def passes(item, condition):
    def part(name, own):
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(passes(item, each) for each in own)
        return not passes(item, own) if name == "$not" else _holds(item.get(name), own)

    return all(part(name, own) for name, own in condition.items())


def _holds(cell, tests):
    values = _values(cell)

    def test(name, own):
        match name:
            case "$eq" | "$ne":
                return (own in values) == (name == "$eq")
            case "$in" | "$nin":
                return any(value in own for value in values) == (name == "$in")
            case "$exists":
                return (cell is not None) == own
            case "$not":
                return not _holds(cell, own)
        return any(_COMPARISONS[name](value, own) for value in values)

    return all(map(test, tests, tests.values())) if isinstance(tests, dict) else test("$eq", tests)


def _values(cell):
    return [] if cell is None else cell if isinstance(cell, list) else [cell]


def best(items, scores, top_k=10, filter=None, exclude=(), limit_per=None):
    """Returns the keys that a request must get. `items` are in the order in which they entered."""
    allowed = [own for own in items if passes(own, filter or {}) and own["item"] not in exclude]
    chosen = []
    for item in sorted(allowed, key=lambda own: -scores[own["item"]]):
        is_crowded = any(
            sum(value in _values(other.get(column)) for other in chosen) >= most
            for column, most in (limit_per or {}).items()
            for value in _values(item.get(column))
        )
        chosen += [] if is_crowded or len(chosen) == top_k else [item]
    return [item["item"] for item in chosen]


def keys_in(found):
    return [own["item"] for own in found]
