"""Compares `embserve score`, and `Model.infer` on tables, with the server's `:predict`."""

import json
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import embserve
from embserve.errors import EmbserveError, RequestError
from embserve.experiments.scoring import questions
from tests.experiments.scoring import DEMO, demo, pa, pq, probabilities, refusal, score, written
from tests.helpers.models import T, bare_tables, store
from tests.helpers.operating import InProcess, command
from tests.recommend import shop

TAGS = ["007", "7", "NA", "a, b", "Été", "2024-01-01"]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.single = nn.ModuleList(nn.Embedding(97, 2) for _ in range(4))
        self.tags, self.seen = nn.EmbeddingBag(7, 2, mode="sum"), nn.Embedding(9, 2)
        self.top = nn.Linear(22, 3)

    def forward(
        self, user, device, age, slot, tags, offsets, factors, seen, dense, grid, year, new
    ):
        parts = [
            table(ids) for table, ids in zip(self.single, [user, device, age, slot], strict=True)
        ]
        parts += [
            self.tags(tags, offsets, factors),
            self.seen(seen).mean(1),
            dense,
            grid.flatten(1),
        ]
        parts += [year[:, None], new[:, None].float(), 1 / (dense[:, :1] - 7)]
        vector = self.top(torch.cat(parts, dim=1))
        return {"score": vector[:, 0].sigmoid(), "vector": vector, "each": self.seen(seen)}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its catalog's key, `sku`, is none of its inputs."""
    path = tmp_path_factory.mktemp("models") / "all"
    example = {name: shop.ids(4, 5) for name in ("user", "device", "age", "slot")}
    example |= {"tags": shop.ids(7, 11), "offsets": torch.tensor([0, 2, 2, 5, 9])}
    example |= {"factors": torch.rand(11), "seen": shop.ids(9, 5, 4), "dense": torch.rand(5, 3)}
    example |= {"grid": torch.rand(5, 2, 2), "year": torch.rand(5), "new": torch.rand(5) < 0.5}
    shop.save(
        Everything(),
        path,
        example,
        ({"name": "user", "hash": "xxh64", "default": "guest"}, {}),
        ({"name": "device", "modulus": 97, "default": 3}, {}),
        ({"name": "age", "boundaries": [0.1, 30], "unknown": "default", "default": 20}, {}),
        ({"name": "seen", "default": [1, 2]}, {}),
        shop.feature("tags", TAGS, default=["7"]),
        inputs={
            "dense": {"fill": 0.25, "default": [1, 2, 3]},
            "grid": {"default": [[0, 1], [1, 0]]},
            "year": {"fill": 1, "default": 2},
            "new": {"default": True},
        },
        spec={"score": "score"},
    )
    shop.give_catalog(path, {"sku": ["1", "2", "3"], "year": [0.5, None, -1.0]}, "sku")
    return path


@pytest.fixture(scope="module")
def predict(model):
    """Returns the server's prediction for a row that is sent alone, or None if it refuses."""
    with InProcess(model.parent) as server:

        def one(row):
            reply = server.predict("all", {"instances": [row]})
            return reply.json()["predictions"][0] if reply.status == 200 else None

        yield one


def made_up(count, bad=0.0):
    draw = random.Random(0)

    def row():
        tags = draw.choices(TAGS, k=draw.randrange(4))
        values = {
            "user": draw.choice(["17", "007", "Zoë", 'say "hi"\nthere']),
            "device": draw.choice([5, 2**53 + 1, -(2**62) - 1]),
            "age": draw.choice([0.1, 0.10000001, 30.0, 45.5, np.nan]),
            "tags": tags,
            "seen": draw.choices(range(9), k=draw.randrange(2, 5)),
            "dense": [draw.random(), draw.choice([None, 1e-9]), -2.5],
            "grid": [[draw.random(), 1.0], [2.0, 3.0]],
            "year": draw.choice([0.75, np.nan]),
            "new": draw.random() < 0.5,
            "sku": draw.choice("1234"),
        }
        own = {name: value if draw.random() < 0.7 else None for name, value in values.items()}
        is_weighted = own["tags"] is not None and draw.random() < 0.5
        own["tags.weights"] = [draw.random() for _ in tags] if is_weighted else None
        own["slot"] = draw.randrange(97)
        faults = [
            {"slot": 97},
            {"slot": None},
            {"tags": ["unheard of"], "tags.weights": None},
            {"tags": ["7", "7"], "tags.weights": [1.0]},
            {"seen": [1, None]},
            {"dense": [1.0, 2.0]},
            {"dense": [7.0, 0.0, 0.0]},  # The model divides by zero.
            {"grid": [[1.0, 2.0, 3.0], [4.0]]},
        ]
        return own | (draw.choice(faults) if draw.random() < bad else {})

    return [row() for _ in range(count)]


def assert_as_served(found, expected):
    for name in "score", "vector", "each":
        assert [own is None for own in found[name]] == [own is None for own in expected]
        for own, served in zip(found[name], expected, strict=True):
            if served:
                np.testing.assert_allclose(own, served[name], atol=1e-5)


def save_as(rows, path):
    if path.suffix == ".parquet":
        return written(path, pa.Table.from_pylist(rows))
    if path.suffix == ".jsonl":
        return written(path, "".join(json.dumps(row) + "\n" for row in rows))
    cells = [
        {k: v if isinstance(v, str | None) else json.dumps(v) for k, v in r.items()} for r in rows
    ]
    return written(path, pd.DataFrame(cells).to_csv())


@pytest.mark.parametrize("suffix", [".parquet", ".csv", ".jsonl"])
def test_every_row_gets_the_servers_answer_or_its_refusal(
    model, predict, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(questions, "_MOST_ROWS", 64)
    rows = made_up(200, bad=0.3)
    expected = list(map(predict, rows))
    assert 40 < expected.count(None) < 80
    file = save_as(rows, tmp_path / f"rows{suffix}")
    first = expected.index(None)
    assert f"row {first + 1} (" in refusal(model, file)
    found, printed = score(model, file, "--on-error", "skip", "--keep", "user")
    assert_as_served(found, expected)
    assert found["user"] == [row["user"] for row in rows]
    assert [own is None for own in found["error"]] == [own is not None for own in expected]
    assert f"Skipped {expected.count(None)} bad" in printed
    assert "column 'tags': 'unheard of' is not in its vocabulary" in found["error"]


def test_infer_takes_tables(model, predict):
    loaded, rows = embserve.load(model), [row | {"seen": [3, 4]} for row in made_up(60)]
    expected, table = list(map(predict, rows)), pa.Table.from_pylist(rows)
    frame = pd.DataFrame(rows, dtype=object)
    chunked = pa.concat_tables([table[:7], table[7:]])
    for given in frame, frame.set_index("slot"), chunked, table.to_batches()[0]:
        assert_as_served(loaded.infer(given), expected)
    assert loaded.infer(table[:0])["vector"].shape == (0, 3)
    loaded.infer(table, {"label": torch.ones(60)})
    assert loaded.quality.compute()["count"] == 60
    with pytest.raises(RequestError, match="row 1, column 'slot': id 99 is out of range"):
        loaded.infer(pd.DataFrame({"slot": [1, 99, 98]}))
    with pytest.raises(RequestError, match="shape of the output 'each'"):
        loaded.infer(pd.DataFrame({"slot": [1, 2], "seen": [[1, 2], [1, 2, 3]]}))


@pytest.mark.parametrize(
    ("name", "column", "sent"),
    [
        ("user", pd.Series([17, None]), ["17", None]),
        ("user", pd.Series([17, None], dtype="Int32"), ["17", None]),
        ("user", pd.Series([17, "a", 17.0, np.nan]), ["17", "a", "17", None]),
        ("user", pd.Series(["a", None, "b"], dtype="category"), ["a", None, "b"]),
        ("user", pa.array([b"a", b""]), ["a", ""]),
        ("user", pa.array(["a"], pa.string_view()), ["a"]),
        ("user", pa.array([Decimal("170.00")]), ["170"]),
        ("device", pa.array([2**64 - 1, None], pa.uint64()), [2**64 - 1, None]),
        ("device", pd.Series([2**64 - 1, -1, "5"]), [2**64 - 1, -1, 5]),
        ("sku", pd.Series([1, None, 3]), ["1", None, "3"]),
        ("sku", pa.array([["1"], [], ["1", "3"], ["3"]]), [["1"], [], ["1", "3"], ["3"]]),
        ("slot", pa.array(["17", "17.0", "007"]), [17, 17, 7]),
        ("year", pd.Series([np.nan, 1.5]), [np.nan, 1.5]),
        ("year", pa.array([Decimal("1.25"), None]), [1.25, None]),
        ("age", pa.array([10, 31, None], pa.int8()), [10, 31, None]),
        ("age", pa.array([10, 31], pa.timestamp("s")), [10, 31]),
        ("new", pa.array([0, 1, None]), [False, True, None]),
        ("tags", pa.array([7, None]), ["7", None]),
        ("tags", pa.array([[], None]), [[], None]),
        ("tags", pd.Series([np.array(["NA"]), "007", np.nan]), [["NA"], "007", None]),
        (
            "tags",
            pa.array([["7"], ["NA", "7"]], pa.large_list(pa.dictionary("int8", "string")))[1:],
            [["NA", "7"]],
        ),
        ("dense", pa.array([None, [1, 2, 4]], pa.list_(pa.int8(), 3)), [None, [1, 2, 4]]),
    ],
)
def test_a_columns_type_does_not_matter(loaded, predict, name, column, sent):
    table = {"slot": [1] * len(sent), name: column}
    found = loaded.infer(pd.DataFrame(table) if isinstance(column, pd.Series) else pa.table(table))
    assert_as_served(found, [predict({"slot": 1, name: value}) for value in sent])


@pytest.fixture(scope="module")
def loaded(model):
    return embserve.load(model)


@pytest.mark.parametrize(
    ("name", "column", "problem"),
    [
        ("user", [1.0, 2.0**53], "a float rounds them"),
        ("user", ["a", 1.5], "1.5 is not text"),
        ("user", ["a", {"b": 1}], "is not text"),
        ("slot", ["1", "0x10"], "'0x10' is not an exact whole number"),
        ("slot", [1, 2**63], "fits int64"),
        ("new", [1, 2], "2 is not true or false"),
        ("tags", [["7"], [["7"]]], "nested"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(loaded, name, column, problem):
    with pytest.raises(RequestError, match=f"row 1, column '{name}': .*{problem}"):
        loaded.infer(pd.DataFrame({"slot": [1, 1], name: column}))


def test_infer_takes_ragged_lists_of_any_kind(loaded):
    bags = [["m1", "m2"], [], ["m3"]]
    expected = probabilities({"user": "u1", "item": "m1", "history": bag} for bag in bags)
    for given in bags, list(map(np.array, bags)), pd.Series(bags), pa.array(bags):
        outputs = demo().infer({"user": ["u1"], "item": ["m1"], "history": given})
        assert outputs["probability"].flatten().tolist() == expected
    with pytest.raises(RequestError, match="must agree in every row"):
        loaded.infer({"slot": [1], "tags": [["7", "7"], ["7"]], "tags.weights": [[1], [2, 3]]})


def test_absent_columns_are_named_and_near_misses_refused(tmp_path):
    row = {"User ": ["u1"], "item": ["m3"], "comment": [{"a": 1}]}
    found, printed = score(DEMO, written(tmp_path / "a.parquet", row))
    assert found["probability"] == probabilities([{"user": "u1", "item": "m3"}])
    assert "take their defaults: dense, history\n" in printed
    assert "come from the catalog: genres\n" in printed
    near = written(tmp_path / "b.parquet", row | {"histroy": [["m1"]]})
    assert "'history', but one is named 'histroy'" in refusal(DEMO, near)
    assert score(DEMO, near, "--keep", "histroy")[0]["probability"] == found["probability"]
    with pytest.raises(RequestError, match="histroy"):
        demo().infer(pq.read_table(near))
    lacking = written(tmp_path / "c.parquet", {"item": ["m3"]})
    assert "no column for 'user'" in refusal(DEMO, lacking, "--on-error", "skip")
    weighted = written(tmp_path / "d.parquet", row | {"item.weights": [2.0]})
    assert "'item' takes no weights" in refusal(DEMO, weighted)


def test_the_result_is_safe_to_write(tmp_path):
    file = written(
        tmp_path / "a.parquet", {"user": ["u1", None], "item": ["m1"] * 2, "logit": [1, 2]}
    )
    old = written(tmp_path / "out.parquet", "an earlier result")
    assert "a.parquet, row 2 (index 1), column 'user': it is missing" in refusal(DEMO, file)
    assert old.read_text() == "an earlier result"
    (link := tmp_path / "link.parquet").symlink_to(file)
    for out, problem in (link, "the input itself"), (tmp_path / "a.csv", "must end in .parquet"):
        with pytest.raises(EmbserveError, match=problem):
            command("score", DEMO, file, "--out", out)
    found, _ = score(DEMO, file, "--keep", "logit", "--on-error", "skip")
    assert list(found) == ["kept.logit", "probability", "logit", "error"]
    assert found["kept.logit"] == [1, 2]


def test_the_pinned_or_named_version_scores(tmp_path):
    path = store(bare_tables({"t": T}, {"f": ("t", "none")}), tmp_path / "m")
    (store(bare_tables({"t": -T}, {"f": ("t", "none")}), tmp_path / "n") / "1").rename(path / "2")
    file = written(tmp_path / "a.parquet", {"f": [0, 3]})
    assert score(path, file)[0] == {"f": [[[-10, -10]], [[-40, -40]]]}
    assert score(path / "1", file)[0] == {"f": [[[10, 10]], [[40, 40]]]}
    command("pin", path, 1)
    assert score(path, file)[0] == {"f": [[[10, 10]], [[40, 40]]]}
    assert "has no catalog" in refusal(path, file, "--recommend", 1)


def test_recommend_takes_each_row_as_a_context(tmp_path):
    best = shop.keys_in(demo().recommend({"user": "u1"}, 2))
    rows = [
        {"user": "u1", "history": None, "exclude": None},
        {"user": "u1", "history": None, "exclude": best},
        {"user": None, "history": ["m1"], "exclude": None},
        {"user": "u2", "history": ["m1", "m7"], "exclude": []},
    ]
    file = written(tmp_path / "a.parquet", pa.Table.from_pylist([r | {"item": "m1"} for r in rows]))
    assert "row 3 (index 2), column 'user'" in refusal(DEMO, file, "--recommend", 3)
    found, _ = score(DEMO, file, "--recommend", 3, "--on-error", "skip")
    assert found["items"][2] is None and "missing" in found["error"][2]
    for index in 0, 1, 3:
        excluded = rows[index].pop("exclude")
        expected = demo().recommend(rows[index], 3, exclude=excluded)
        assert found["items"][index] == shop.keys_in(expected)
        assert found["scores"][index] == pytest.approx([own["score"] for own in expected])
