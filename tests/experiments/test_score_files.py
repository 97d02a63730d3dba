"""`embserve score` on files as people save them, and on prediction logs."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import embserve
from embserve.experiments.scoring.run import Scoring
from embserve.experiments.scoring.sources import text
from embserve.experiments.scoring.task import Task
from embserve.model.preprocessing import Buckets, Hash
from tests.experiments.scoring import DEMO, demo, pa, pq, probabilities, refusal, score, written
from tests.helpers.models import T, bare_tables, store
from tests.helpers.operating import InProcess
from tests.recommend import shop

ROWS = [
    {"user": "u1", "item": "m3", "genres": ["Drama", "Action"], "note": "007"},
    {"user": "u2", "item": "m4", "genres": None, "note": '5" nail'},
    {"user": "u3", "item": "m5", "genres": ["Comedy"], "note": "Zoë,\nagain\nand again"},
]
CSV = """user,item,genres,note
u1,m3,"['Drama', 'Action']",007
u2,m4,,5" nail
u3,m5,Comedy,"Zoë,
again
and again"
"""
JSON = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SEMICOLONS = CSV.replace(",", ";").replace("'; '", "' '").replace("ë;", "ë,")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Pieces then end in the middle of a cell, and the first one holds nothing but ASCII."""
    monkeypatch.setattr(text, "PIECE", 80)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (CSV, []),
        ("\ufeff" + CSV.replace("\n", "\r\n"), []),
        (CSV.encode("utf-16"), []),
        (CSV.encode("cp1252"), []),
        (gzip.compress(CSV.encode()), []),
        ("Clicks, March\n\n" + CSV.replace("user,", "USER, ").replace("u2,", ",,,\n\nu2,"), []),
        (SEMICOLONS, []),
        (CSV.replace("""\"['Drama', 'Action']\"""", "Drama|Action"), ["--list", "genres=|"]),
        (JSON, []),
        (gzip.compress(("\ufeff\n" + JSON).replace("\n", "\r\n\r\n").encode()), []),
        (JSON.replace('["Comedy"]', '"Comedy", "more": {"a": [1, "b"]}'), []),
    ],
    ids=lambda _: "",
)
def test_a_file_gives_the_same_result_however_it_was_saved(tmp_path, content, flags):
    found, _ = score(DEMO, written(tmp_path / "rows", content), "--keep", "note", *flags)
    assert found["note"] == [row["note"] for row in ROWS]
    assert found["probability"] == probabilities(row | {"note": None} for row in ROWS)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (CSV + "\nu4,m6\n", "row 4 (line 8): it has 2 cell(s), but the header has 4"),
        (CSV + ",m6,,\n", "row 4 (line 7), column 'user': it is missing"),
        (CSV + "u4,m6,Drama|Action,\n", "add --list genres='|'"),
        (CSV + 'u4,m6,"[Drama, Action]",\n', "is no list"),
        (CSV + 'u4,m6,"{Drama,Action}",\n', "is no list"),
        (CSV + "1.23457E+15,m6,,\n", "lost its digits"),
        (CSV + 'u4,m6,,"open\nu5,m7,,\n', "line 7 is not valid CSV"),
        (CSV + CSV, "row 4 (line 7): it repeats the header"),
        (CSV.encode() + b"\n" * 200 + b"u4,m6,,\xeb\n", "not text in utf_8 throughout"),
        (gzip.compress(CSV.encode())[:-12], "cut short"),
        ("user,item,user\nu1,m1,u2\n", "two columns are named 'user'"),
        (JSON + '\n{"user": "u4", "it\n', "row 4 (line 5): it is no valid JSON"),
        (JSON + '{"user": "u4", "item": "m6", "histroy": []}\n', "one is named 'histroy'"),
        ("# Clicks\n" + JSON, "row 1 (line 1): it is no valid JSON"),
        (json.dumps(ROWS), "not JSON lines"),
        (b"PK\x03\x04", "spreadsheet"),
        (b"PAR1 and no more", "can't be read as Parquet"),
    ],
    ids=lambda _: "",
)
def test_a_fault_in_a_file_is_named(tmp_path, content, problem):
    assert problem in refusal(DEMO, written(tmp_path / "rows", content))


def test_ids_and_numbers_in_text_are_read_as_the_model_needs_them(tmp_path, monkeypatch):
    features = {
        "id": ("t", "sum", {"raw": Hash(function="xxh64", size=4)}),
        "age": ("t", "none", {"raw": Buckets(boundaries=(1.0, 2.0, 1000.0))}),
    }
    model = store(bare_tables({"t": T}, features), tmp_path / "m")
    clean = {"id": ["18", "19"], "age": [1.5, 1234.5]}
    expected, _ = score(model, written(tmp_path / "a.parquet", clean))
    assert (
        score(model, written(tmp_path / "a.csv", "id;age\n18.0;1,5\n19.0;1.234,5\n"))[0] == expected
    )
    assert "thousands" in refusal(model, written(tmp_path / "a.csv", "id;age\n18;1.234\n"))
    monkeypatch.setattr("embserve.experiments.scoring.sources.text.PIECE", 12)
    for ids in ["18.0"] * 9 + ["18.1"], ["018", "NA"], [str(2**53 + 1), "5.0"]:
        lines = [f"{own},1" for own in ids]
        found, _ = score(model, written(tmp_path / "a.csv", "\n".join(["id,age", *lines])))
        rows = embserve.hash_ids([own.replace("5.0", "5") for own in ids], 4)
        assert found["id"] == T[rows].tolist()


def test_a_kept_json_field_may_change_its_type(tmp_path):
    values = [None, None, 1, 1, 2**53 + 1, "a"]
    rows = (
        {"user": "u1", "item": "m1", "a": own, "b": n / 2 if n > 3 else n}
        for n, own in enumerate(values)
    )
    file = written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    found, _ = score(DEMO, file, "--keep", "a", "--keep", "b")
    assert found["a"] == [own and str(own) for own in values]
    assert found["b"] == [0, 1, 2, 3, 2, 2.5]


@pytest.mark.parametrize(
    "content", ["", ",,\n", "user,item\n", {"user": pa.array([], pa.string())}]
)
def test_an_empty_file_gives_an_empty_result(tmp_path, content):
    found, _ = score(DEMO, written(tmp_path / "rows", content), "--keep", "user")
    assert found == {"user": [], "probability": [], "logit": []}


def test_a_folder_of_parts_is_read_in_order_with_its_partitions_and_index(tmp_path):
    for number in 10, 2:
        (folder := tmp_path / "parts" / f"user=u{number}").mkdir(parents=True)
        index = pd.RangeIndex(number, number + 4, 2, name="id")
        pd.DataFrame({"item": ["m1", "m2"]}, index).to_parquet(folder / "0", row_group_size=1)
    written(tmp_path / "parts" / "_SUCCESS", "")
    found, _ = score(DEMO, tmp_path / "parts", "--keep", "id")
    assert found["id"] == [2, 4, 10, 12]
    rows = [{"user": user, "item": item} for user in ("u2", "u10") for item in ("m1", "m2")]
    assert found["probability"] == probabilities(rows)


def test_one_huge_row_group_is_never_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("embserve.experiments.scoring.sources.parquet._BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr("embserve.experiments.scoring.run.usable_cpus", lambda: 2)
    count = 10_000
    users = np.random.default_rng(0).integers(97, 123, (count, 2400), np.uint8).view("S2400")[:, 0]
    file = tmp_path / "a.parquet"
    table = pa.table({"user": pa.array(users).cast("string"), "item": ["m1"] * count})
    pq.write_table(table, file, write_batch_size=64)
    del table
    before, held = pa.total_allocated_bytes(), []
    scoring = Scoring(Task(DEMO, file, tmp_path / "out.parquet"))
    assert scoring.run(lambda _: held.append(pa.total_allocated_bytes())).rows == count
    assert pq.read_metadata(file).num_row_groups == 1
    assert max(held) - before < file.stat().st_size / 2


@pytest.fixture
def log(tmp_path):
    """Two files whose columns differ, with another model's rows among those of the demo."""
    (folder := tmp_path / "logs" / "predictions").mkdir(parents=True)
    first = {
        "request_id": ["a", "a", "x", "b", "b"],
        "model": ["demo", "demo", "other", "demo", "demo"],
        "route": ["predict"] * 3 + ["recommend"] * 2,
        "position": [0, 1, 0, 0, 1],
        "item": ["m1", "m2", None, "m3", "m4"],
        "input.user": [["u1"], ["u1"], ["u9"], ["u2"], ["u2"]],
        "input.item": [["m1"], ["m2"], ["m9"], None, None],
        "input.genres": [["Horror"], None, None, ["Drama"], ["Drama"]],
        "input.dense2": [None, None, 1.0, None, None],
    }
    second = {
        "request_id": ["c"],
        "model": ["demo"],
        "position": pa.array([0], pa.int32()),
        "item": ["m5"],
        "input.user": pa.array([None], pa.int64()),
        "input.user:string_list": [["u3"]],
        "input.history": [["m7", "m8"]],
    }
    written(folder / "1.parquet", first), written(folder / "2.parquet", second)
    written(folder / ".3.parquet", "a draft")
    return folder.parent


LOGGED = [
    {"user": "u1", "item": "m1", "genres": ["Horror"]},
    {"user": "u1", "item": "m2"},
    {"user": "u2", "item": "m3", "genres": ["Drama"]},
    {"user": "u2", "item": "m4", "genres": ["Drama"]},
    {"user": "u3", "item": "m5", "history": ["m7", "m8"]},
]


def test_a_log_gives_the_rows_of_one_model(log):
    found, printed = score(DEMO, log, "--keep", "request_id", "--keep", "position")
    assert (found["request_id"], found["position"]) == (list("aabbc"), [0, 1, 0, 1, 0])
    assert found["probability"] == probabilities(LOGGED)
    assert "take their defaults: dense\n" in printed
    assert score(DEMO, log / "predictions")[0]["probability"] == probabilities(LOGGED)
    assert "only of 'demo', 'other': choose" in refusal(DEMO, log, "--model", "home")
    file = log / "predictions" / "1.parquet"
    assert "one is named 'dense2'" in refusal(DEMO, file, "--model", "other")
    found, _ = score(DEMO, file, "--model", "other", "--keep", "input.dense2")
    assert found["probability"] == probabilities([{"user": "u9", "item": "m9"}])


def test_a_log_gives_each_requests_context_once(log):
    found, _ = score(DEMO, log, "--recommend", 3, "--keep", "request_id")
    contexts = [
        {"user": "u1"},  # Its `genres` described the first item.
        {"user": "u2", "genres": ["Drama"]},
        {"user": "u3", "history": ["m7", "m8"]},
    ]
    assert found["request_id"] == list("abc")
    assert found["items"] == [shop.keys_in(demo().recommend(own, 3)) for own in contexts]


def test_a_logs_file_may_be_removed_meanwhile(log, caplog):
    scoring = Scoring(Task(DEMO, log, log / "out.parquet"))
    (log / "predictions" / "1.parquet").unlink()
    assert scoring.run().rows == 1
    assert "1.parquet was removed" in caplog.text


def test_a_servers_own_log_is_scored_as_it_was_served(tmp_path):
    shutil.copytree(DEMO, tmp_path / "models" / "demo")
    context = {"user": "u3", "history": ["m1", "m2"], "dense": [0.1, 0.9]}
    rows = [{"item": "m3"}, {"item": "m4", "genres": ["Horror"]}, {"item": "m5", "genres": []}]
    with InProcess(tmp_path / "models", log_predictions=tmp_path / "logs") as server:
        server.predict("demo", {"context": context, "instances": rows, "top_k": 2})
        server.infer("demo", {"user": ["u1"], "item": ["m7", "m8"]})
        served = server.recommend("demo", {"context": context, "top_k": 4}).json()["items"]
    found, _ = score(DEMO, tmp_path / "logs", "--keep", "probability")
    assert len(found["probability"]) == 8
    assert found["probability"] == pytest.approx(found["kept.probability"], abs=1e-6)
    found, _ = score(DEMO, tmp_path / "logs", "--recommend", 4, "--keep", "route")
    by_route = dict(zip(found["route"], found["items"], strict=True))
    assert by_route["recommend"] == by_route["predict"] == shop.keys_in(served)
