"""Models that end by scoring a table's rows, which recommend as soon as they are saved."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import embserve
from embserve.errors import RequestError
from embserve.storage.version_folder import read_graph, read_manifest
from tests.helpers.operating import InProcess, command
from tests.recommend import shop

KEYS = shop.keys(60)
HISTORY = ["m7", "m3", "m50"]


def masked(own, h):
    scores = h[:, -1] @ own.items.weight.T
    scores[:, 2] = -torch.inf
    return scores


# Each ending, and the row of its first column.
ENDINGS = {
    "plain": (None, 0),
    "bias": (lambda own, h: functional.linear(h[:, -1], own.items.weight, own.bias), 0),
    "slice": (lambda own, h: torch.matmul(h[:, -1], own.items.weight[1:50].transpose(0, 1)), 1),
    "softmax": (lambda own, h: (h[:, -1] @ own.items.weight.T / 2 + own.bias).softmax(-1), 0),
    "sliced log_softmax": (
        lambda own, h: (h.mean(1) @ own.items.weight.t())[:, 3:].log_softmax(1),
        3,
    ),
    "every position": (lambda own, h: (h @ own.items.weight.T + own.bias)[:, -1, :], 0),
    "einsum": (lambda own, h: torch.einsum("bd,nd->bn", h[:, -1], own.items.weight).sigmoid(), 0),
    "arange": (lambda own, h: h[:, -1] @ own.items(torch.arange(1, 61)).T, 1),
    "masked": (masked, 0),
}


def scores_of(module, history, first_row=0, names=KEYS):
    with torch.no_grad():
        scores = module(torch.tensor([shop.padded(history, names)]))[0]
    rows = enumerate(scores.tolist(), first_row)
    return {names[row - 1]: score for row, score in rows if row and score > -np.inf}


def assert_recommends(found, scores, count=10):
    best = sorted(scores, key=scores.get, reverse=True)[:count]
    assert shop.keys_in(found) == best
    assert [own["score"] for own in found] == pytest.approx([scores[key] for key in best], abs=2e-5)


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_ending_recommends_from_one_copy_of_the_table(tmp_path, ending):
    function, first_row = ENDINGS[ending]
    module = shop.Sequential(function)
    model = shop.save_sequential(tmp_path / "next", module)
    assert (61, 8) not in [own.shape for own in read_graph(model / "1").constants.values()]
    assert (60, 8) not in [own.shape for own in read_graph(model / "1").constants.values()]

    for _ in "before", "after":
        loaded, scores = embserve.load(model), scores_of(module, HISTORY, first_row)
        assert_recommends(loaded.recommend({"history": HISTORY}, 100), scores, 100)
        (output,) = loaded.infer({"history": [HISTORY]}).values()
        expected = module(torch.tensor([shop.padded(HISTORY, KEYS)]))
        torch.testing.assert_close(output, expected, atol=2e-5, rtol=1e-5)
        rows = torch.randn(2, 8)
        embserve.update_rows(model, "items", keys=["m3", "m9"], rows=rows)
        module.items.weight.data[[3, 9]] = rows


def test_without_a_vocabulary_the_items_are_rows_and_padding_is_not_one(tmp_path):
    module = shop.Sequential()
    model = shop.save_sequential(tmp_path / "next", module, named=False)
    context = {"history": shop.padded(HISTORY, KEYS)}
    scores = {int(key[1:]): score for key, score in scores_of(module, HISTORY).items()}
    assert_recommends(embserve.load(model).recommend(context, 100), scores, 100)
    assert "wholly native" in command("inspect", model)

    (tmp_path / "items.csv").write_text("item,year\n0,1\n5,1\n6,2\n7,1\n61,1\nx,1\n")
    printed = command("catalog", model, tmp_path / "items.csv", "--key", "item")
    assert "Left out: 3 of the items, such as '0'" in printed
    found = embserve.load(model).recommend(context, filter={"year": 1})
    assert_recommends(found, {"5": scores[5], "7": scores[7]})


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.items = nn.Embedding(9, 4), nn.Embedding(30, 4, padding_idx=29)
        self.appeal = nn.Embedding(30, 1)

    def forward(self, user):
        return self.users(user) @ self.items.weight.T + self.appeal.weight.squeeze(1)


def test_a_table_that_no_input_reads_is_still_a_table(tmp_path):
    module = Factors()
    model = embserve.save(module, tmp_path / "bpr", {"user": torch.arange(3)}).parent
    embserve.update_rows(model, "items", [4], 5 * module.users.weight[[2]].detach())
    module.items.weight.data[4] = 5 * module.users.weight[2].detach()
    scores = dict(enumerate(module(torch.tensor([2]))[0, :29].tolist()))
    assert_recommends(embserve.load(model).recommend({"user": 2}, 50), scores, 50)


@pytest.mark.parametrize(
    "ending",
    [
        lambda own, h: h[:, -1] @ functional.normalize(own.items.weight).T,
        lambda own, h: (h[:, -1] @ own.items.weight.T).square(),
        lambda own, h: (h[:, -1] @ own.items.weight.T) * own.bias,
        lambda own, h: (h[:, -1] @ own.items.weight.T).flip(1),
    ],
)
def test_a_near_miss_is_saved_as_any_other_model(tmp_path, ending):
    model = shop.save_sequential(tmp_path / "next", shop.Sequential(ending))
    assert read_manifest(model / "1").format_version == 2
    with pytest.raises(RequestError, match="no catalog"):
        embserve.load(model).recommend({"history": HISTORY})


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "int8", "int4"])
def test_a_rounded_table_recommends_what_it_predicts(tmp_path, dtype):
    loaded = embserve.load(shop.save_sequential(tmp_path / "next", shop.Sequential(), dtype=dtype))
    (output,) = loaded.infer({"history": [HISTORY]}).values()
    scores = dict(zip(KEYS, output[0, 1:].tolist(), strict=True))
    assert_recommends(loaded.recommend({"history": HISTORY}), scores)


def test_a_push_changes_the_query_the_rows_and_the_biases_together(tmp_path):
    module = shop.Sequential(ENDINGS["softmax"][0])
    model = shop.save_sequential(tmp_path / "models" / "next", module)
    publisher, optimizer = (
        embserve.Publisher(module, model),
        torch.optim.SGD(module.parameters(), 3),
    )
    with InProcess(model.parent) as server:
        for step in 1, 2:
            module(shop.ids(61, 4, 5))[:, 5].sum().backward()
            optimizer.step()
            publisher.push()
            server.await_update(step)
            found = server.recommend("next", {"context": {"history": HISTORY}}).json()["items"]
            assert_recommends(found, scores_of(module, HISTORY))


@pytest.mark.parametrize("has_catalog", [False, True])
def test_a_new_key_becomes_an_item(tmp_path, has_catalog):
    model = shop.save_sequential(tmp_path / "models" / "next", shop.Sequential())
    if has_catalog:
        shop.give_catalog(model, {"item": [*KEYS[:5], "new"]})
    with InProcess(model.parent) as server:
        asked = {"similar_to": ["m1"], "top_k": 100}
        before = server.recommend("next", asked).json()["items"]
        assert len(before) == (4 if has_catalog else 59)
        row = 9 * shop.Sequential().items.weight[1]
        assert server.put_keys("next", ["new"], [row.tolist()], "items").status == 200
        after = server.recommend("next", asked).json()["items"]
        assert after == [{"item": "new", "score": pytest.approx((row @ row).item() / 9)}, *before]
    assert embserve.load(model).recommend(**asked) == after


def test_a_softmax_includes_a_new_key(tmp_path):
    module = shop.Sequential(lambda own, h: (h[:, -1] @ own.items.weight.T).softmax(1))
    model = shop.save_sequential(tmp_path / "next", module)
    row = 3 * module.items.weight[[int(max(s := scores_of(module, HISTORY), key=s.get)[1:])]]
    embserve.update_rows(model, "items", keys=["new"], rows=row.detach())
    module.items = nn.Embedding.from_pretrained(torch.cat([module.items.weight, row]))
    scores = scores_of(module, HISTORY, names=[*KEYS, "new"])
    assert_recommends(embserve.load(model).recommend({"history": HISTORY}), scores, 10)


def test_a_row_update_moves_an_item_to_another_partition(tmp_path):
    module = shop.Sequential(items=20_000)
    source = shop.save_sequential(tmp_path / "next", module)
    model = tmp_path / "models" / "home"
    assert "partitions" in shop.compose(source, "table:items", model, "--index", "partitioned")
    with InProcess(model.parent) as server:

        def found(**options):
            return shop.keys_in(
                server.recommend("home", {"similar_to": ["m1"]} | options).json()["items"]
            )

        first, away = found()[0], (-9 * module.items.weight[1]).tolist()
        server.put_keys("home", [first], [away], "items")
        for _ in "before", "after":
            assert first not in found(top_k=1000)
            assert found(top_k=20_000).index(first) == 19_998
            command("compact", model)
        server.put_keys("home", [first], [[-own for own in away]], "query/items")
        assert found()[0] == first
