"""Explanations and the input counters say what the model made of each value."""

from dataclasses import replace

import pytest
import torch

from embserve.model.preprocessing import Scaling
from tests.helpers.experimenting import ask, demo_versions
from tests.helpers.models import T, bare_tables, cut, store
from tests.helpers.operating import InProcess
from tests.recommend import shop


class Fields(torch.nn.Module):
    """Takes its ids from the columns of one tensor, and offsets them into one table."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(10, 2)
        self.offsets = torch.nn.Buffer(torch.tensor([0, 4]))

    def forward(self, fields, price):
        return self.table(fields + self.offsets).sum((1, 2)) + price.sum(1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    demo_versions(root / "home", 1)
    features = {
        "skipping": ("t", "sum", {"unknown": "skip", "padding_id": 0}),
        "defaulting": ("t", "sum", {"unknown": "default", "default_id": 2}),
    }
    store(bare_tables({"t": T}, features), root / "plain")
    model = cut(Fields().eval(), torch.randint(4, (5, 2)), torch.randn(5, 2))
    fields, price = model.manifest.inputs
    scaling = Scaling(fill=5, min=0, max=10, mean=4, std=2), Scaling()
    inputs = fields, replace(price, shape=(2,), scaling=scaling, default=[4, 1])
    lookups = tuple(replace(own, unknown="default") for own in model.manifest.features)
    manifest = replace(model.manifest, inputs=inputs, features=lookups)
    store(replace(model, manifest=manifest), root / "fields")
    return root


@pytest.fixture
def server(models):
    with InProcess(models) as server:
        yield server


def explanation(reply):
    assert reply.status == 200, reply.body
    return reply.json()["explanation"]


def test_misspelt_missing_and_surplus_values_are_named(server):
    history = ["m9", "m8", *["m1"] * 49, "M3"]
    instances = [{"item": "M3"}, {"item": "m3", "genres": ["drama", "Drama"]}, {"item": "m4"}]
    request = {"context": {"user": "u17", "history": history}, "instances": instances}
    plain, reply = (
        server.predict("home", request),
        server.predict("home", request | {"explain": True}),
    )
    assert plain.json() == {"predictions": reply.json()["predictions"]}
    found = explanation(reply)
    assert found["item"] == {
        "shared": False,
        "values": [["M3"], ["m3"], ["m4"]],
        "defaulted": [],
        "from_catalog": [],
        "table": "item",
        "rows": [[0], [3], [4]],
        "unknown": ["M3"],
        "cut_off": [],
    }
    own = {"shared": True, "rows": [[1] * 49], "unknown": ["M3"], "cut_off": ["m9", "m8"]}
    assert found["history"] == found["history"] | own
    own = {"defaulted": [0], "from_catalog": [2], "unknown": ["drama"]}
    assert found["genres"] == found["genres"] | own
    assert found["genres"]["rows"][:2] == [[], [0]]
    assert found["dense"] == found["dense"] | {"defaulted": [0], "scaled": [[0.5, 0.5]]}


def test_plain_and_computed_ids_and_scaled_numbers_are_explained(server):
    ids = {"skipping": [[0, 1, 4]], "defaulting": [[-1, 3]]}
    found = explanation(server.infer("plain", ids, explain=True))
    assert [(own["rows"], own["unknown"]) for own in found.values()] == [
        ([[1]], [4]),
        ([[2, 3]], [-1]),
    ]
    rows = [{"fields": [1, 2], "price": [None, 0.1]}, {"fields": [3, 77], "price": [99, 0]}]
    found = explanation(server.predict("fields", {"instances": rows, "explain": True}))
    own = {"values": [[None, 0.1], [99, 0]], "scaled": [[0.5, 0.1], [3, 0]]}
    assert found["price"] == found["price"] | own | {"filled": [0], "clipped": [0]}
    (lookup,) = found["fields"]["lookups"].values()
    assert (lookup["rows"], found["fields"]["unknown"]) == ([[1, 6], [3, 0]], [77])


def test_a_recommendation_explains_both_stages_and_counts_unknown_ids_once(tmp_path):
    stages, model = tmp_path / "stages", tmp_path / "models" / "home"
    user = shop.save_user_tower(stages / "user", shop.UserTower())
    item = shop.save_item_tower(stages / "item", shop.ItemTower())
    shop.give_catalog(model, shop.films())
    shop.compose(user, item, model, "--rank", shop.save_ranker(stages / "rank", shop.Ranker()))
    with InProcess(model, log_predictions=tmp_path / "logs") as server:
        request = {"context": {"user": "U1", "history": ["m2", "x"]}, "top_k": 2}
        server.recommend("home", request)
        once = server.metric("embserve_unknown_ids_total")
        reply = server.recommend("home", request | {"explain": True})
        assert server.metric("embserve_unknown_ids_total") == 2 * once > 0
        assert server.metric("embserve_input_values_total", input="history", kind="unknown") == 2
    found = explanation(reply)
    assert found.keys() == {"query/user", "history", "user", "item", "year"}
    assert found["user"]["unknown"] == found["query/user"]["unknown"] == ["U1"]
    assert (found["history"]["rows"], found["history"]["unknown"]) == ([[0, 0, 0, 0, 2]], ["x"])
    keys = shop.keys_in(reply.json()["items"])
    assert found["item"]["values"] == [[key] for key in keys]
    logged = shop.pq.read_table(tmp_path / "logs" / "predictions").to_pylist()[-1]
    assert (logged["input.history"], logged["input.user"]) == (["m2", "x"], "U1")
    assert (logged["item"], logged["input.year"]) == (keys[-1], None)

    # The ranker takes these items in parts, since together they exceed the limit.
    with InProcess(model, log_predictions=tmp_path / "logs", max_ids=40) as server:
        assert len(server.recommend("home", request | {"top_k": 50}).json()["items"]) == 50

    shop.compose(item, item, similar := tmp_path / "similar", "--rank", stages / "rank")
    shop.give_catalog(similar, shop.films())
    with InProcess(similar, log_predictions=tmp_path / "more") as server:
        context = {"user": "u1", "item": "m7", "price": 1}
        assert server.recommend("similar", {"context": context, "top_k": 1}).status == 200
    (logged,) = shop.pq.read_table(tmp_path / "more" / "predictions").to_pylist()
    assert (logged["input.item"], logged["input.user"]) == ("m7", "u1")


class Latest(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.last = torch.nn.Embedding(61, 2), torch.nn.Embedding(61, 2)
        self.place = torch.nn.Parameter(torch.ones(5, 2))

    def forward(self, history):
        return (self.seen(history) * self.place).sum((1, 2)) + self.last(history[:, -1]).sum(1)


def test_a_column_of_a_padded_input_is_explained(tmp_path):
    history = shop.feature("history", shop.keys(60), **shop.PADDED)
    shop.save(Latest(), tmp_path / "m", {"history": shop.ids(9, 3, 5)}, history)
    with InProcess(tmp_path) as server:
        rows = [["m1", "m3"], ["m4"], []]
        found = explanation(server.predict("m", {"instances": rows, "explain": True}))["history"]
    assert found["rows"] == [[0, 0, 0, 1, 3], [0, 0, 0, 0, 4], [0] * 5]
    assert [own["rows"] for own in found["lookups"].values()] == [[[3], [4], [0]]]


def test_the_counters_show_zeros_gaps_and_scale(server):
    def counts(name, column):
        kinds = "all", "missing", "zero", "clipped", "unknown"
        labels = {"input": name, "column": column}
        values = [server.metric("embserve_input_values_total", **labels, kind=k) for k in kinds]
        return [*values, server.metric("embserve_input_sum", **labels)]

    assert server.metric("embserve_input_values_total") == 0  # The load's own checks don't count.
    rows = [{"price": [None, 0]}, {"price": [1000, -2.5]}, {"price": [0, 0]}, {}]
    for instances in rows, [{}, {}]:
        server.predict("fields", {"context": {"fields": [1, 2]}, "instances": instances})
    assert counts("price", "0") == [6, 4, 1, 1, 0, 1000]
    assert counts("price", "1") == [6, 3, 2, 0, 0, -2.5]
    for price in 3e38, 1:  # An outlier must not hide the values that follow it.
        server.predict("fields", {"instances": [{"fields": [1, 2], "price": [price, 0]}]})
    assert counts("price", "0")[-1] == 1e13 + 1001
    server.predict("home", ask(items=["M1", "m2", "m3"]))
    assert counts("item", "") == [3, 0, 0, 0, 1, 0]
    assert counts("user", "") == [3, 0, 0, 0, 0, 0]
    assert counts("history", "") == [3, 3, 0, 0, 0, 0]
