"""The log holds what was sent and answered, in columns that every reader agrees on."""

import json
import os
import threading
from dataclasses import replace
from datetime import UTC, datetime

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from embserve.errors import EmbserveError
from embserve.experiments.log.format import PREDICTION_FIELDS
from embserve.model.preprocessing import Buckets, Hash
from tests.helpers.experimenting import ask, await_rows, demo_versions, put_split, rows_in
from tests.helpers.experimenting import send_feedback as feedback
from tests.helpers.models import T, bare_tables, cut, store
from tests.helpers.operating import InProcess
from tests.helpers.server import tensor, wait_until
from tests.recommend import shop

HASHED = {"raw": Hash(function="xxh64", size=4)}


@pytest.fixture
def home(tmp_path):
    return demo_versions(tmp_path / "models" / "home")


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "logs"


def logging(models, logs, **settings):
    return InProcess(models, **{"log_predictions": logs, "log_flush_seconds": 0.05} | settings)


def column(rows, name, request=None):
    return [row.get(name) for row in rows if request is None or row["request_id"] == request.id]


def test_a_row_is_one_returned_row_with_its_inputs_as_they_were_sent(home, logs):
    put_split(home, {1: 50, 2: 50})
    instances = [
        {"item": "m1", "dense": [0.1, 7], "label": 0},
        {"item": "M2", "genres": ["Drama", "é"], "label": 1, "label.weights": 2},
        {"item": "m3", "genres": [], "label": 0},
    ]
    context, started = {"user": 17, "history": [f"m{n}" for n in range(60)]}, datetime.now(UTC)
    with logging(home.parent, logs) as server:
        ranked = server.predict("home", {"context": context, "instances": instances, "top_k": 2})
        named = server.infer("home/versions/1", {"user": ["u1", "u2"], "item": ["m5"]})
        chosen = server.recommend("home", {"context": {"user": "17"}, "top_k": 3})
        assert server.predict("home", ask(items=[])).status == 200
        assert server.predict("home", {"instances": [{}]}).status == 400
    rows = rows_in(logs / "predictions")
    assert len(rows) == 7
    assert pq.read_table(logs / "predictions").select(range(10)).schema == PREDICTION_FIELDS
    assert all(started <= time <= datetime.now(UTC) for time in column(rows, "time"))

    own = [row for row in rows if row["request_id"] == ranked.id]
    events = rows_in(logs / "feedback")
    for position, (row, given) in enumerate(zip(own, ranked.json()["predictions"], strict=True)):
        sent = instances[given["index"]]
        assert row == row | {
            "model": "home",
            "version": ranked.headers["x-model-version"],
            "route": "predict",
            "split": "1=50 2=50 by user",
            "unit": "17",
            "position": position,
            "item": sent["item"],
            "probability": np.float32(given["probability"]),
            "input.user": ["17"],
            "input.history": context["history"],
            "input.item": [sent["item"]],
            "input.dense": sent.get("dense"),
            "input.genres": sent.get("genres"),
            "output.probability": np.float32(given["probability"]),
            "output.logit": np.float32(given["logit"]),
        }
        label = {"label": sent["label"], "weight": sent.get("label.weights", 1)}
        assert events[position] == events[position] | label | {"position": position}

    assert column(rows, "input.user", named) == [["u1"], ["u2"]]
    assert column(rows, "item", named) == ["m5", "m5"]
    assert column(rows, "split", named) == column(rows, "unit", named) == [None, None]

    items = chosen.json()["items"]
    assert column(rows, "item", chosen) == [own["item"] for own in items]
    for name in "output.score", "output.probability", "probability":
        assert column(rows, name, chosen) == [np.float32(own["score"]) for own in items]
    assert column(rows, "unit", chosen) == ["17"] * 3
    assert column(rows, "input.genres", chosen) == [None] * 3
    assert None not in column(rows, "output.logit", chosen)


class Shapes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 2)

    def forward(self, ids, grid, flags):
        total = self.table(ids).sum((1, 2)) + (grid.sum(2) * flags).sum(1)
        return {"grid": grid * 2, "positive": total > 0, "first": ids[:, 0]}


def test_every_kind_of_input_and_output_keeps_its_shape(tmp_path, logs):
    ids, grid, flags = torch.randint(9, (5, 4)), torch.randn(5, 2, 3), torch.rand(5, 2) > 0.5
    store(cut(Shapes().eval(), ids, grid, flags), tmp_path / "models" / "shapes")
    features = {
        "weighted": ("t", "sum", {"weighted": True}),
        "text": ("t", "sum", HASHED),
        "age": ("t", "sum", {"raw": Buckets(boundaries=(1, 2))}),
        "sequence": ("t", "none"),
    }
    store(bare_tables({"t": T}, features), tmp_path / "models" / "bags")
    shop.give_catalog(tmp_path / "models" / "bags", {"sku": [7, 8], "age": [0.5, 3.0]}, "sku")
    with logging(tmp_path / "models", logs) as server:
        shapes = server.infer("shapes", {"ids": ids, "grid": grid, "flags": flags})
        row = {"weighted": [1, 2], "weighted.weights": [0.5, 2], "text": 2**64 - 1, "age": 1.5}
        other = {"weighted": [], "text": ["", "a"], "sku": 8}
        bags = server.predict("bags", {"context": {"sequence": [1, 3]}, "instances": [row, other]})
        raw = {"name": "text", "datatype": "BYTES", "shape": [1]}
        inputs = [tensor(name, [1]) for name in ("weighted", "sequence")] + [tensor("sku", [7])]
        head = {"inputs": [*inputs, raw | {"parameters": {"binary_data_size": 6}}]}
        head = json.dumps(head | {"outputs": [{"name": "age"}]}).encode()
        length = {"Inference-Header-Content-Length": str(len(head))}
        binary = server.post("bags", head + b"\2\0\0\0a\xff", length)
        assert feedback(server, binary.id, clicked=["7"]).json() == {"counted": True}
    rows = rows_in(logs / "predictions")
    for name, sent in {"ids": ids, "grid": grid.double(), "flags": flags}.items():
        assert column(rows, f"input.{name}", shapes) == sent.tolist()
    for name, given in shapes.outputs.items():
        np.testing.assert_allclose(column(rows, f"output.{name}", shapes), given, rtol=1e-6)
    assert column(rows, "probability") == [None] * 8
    for name, cells in {
        "input.weighted": [[1, 2], []],
        "input.weighted.weights": [[0.5, 2], []],
        "input.text": [[str(2**64 - 1)], ["", "a"]],
        "input.age": [[1.5], None],
        "input.sequence": [[1, 3]] * 2,
        "output.sequence": [[[20, 20], [40, 40]]] * 2,
        "item": [None, "8"],
    }.items():
        assert column(rows, name, bags) == cells
    assert column(rows, "input.text", binary) == [["a\\xff"]]
    assert column(rows, "output.age", binary) == [[10, 10]]
    assert column(rows, "output.text", binary) == [None]


def test_keys_that_no_input_reads_may_be_anything(tmp_path, logs):
    model = store(bare_tables({"t": T[:, :1]}, {"f": ("t", "sum")}), tmp_path / "m")
    shop.give_catalog(model, {"sku": ["a", "7"], "f": [0, 1]}, "sku")
    odd = [{"f": 1, "sku": key} for key in (1.5, [], ["a", "b"], {}, True, [7.0], "a")]
    shared = {"context": {"f": 1, "sku": "x" * 300}}
    with logging(model, logs) as server:
        for reply, items in [
            (server.infer("m", {"f": [0] * 3, "sku": ["a", "7"]}), [None] * 3),
            (server.predict("m", {"instances": odd}), [None] * 5 + ["7", "a"]),
            (server.predict("m", shared | {"instances": [{}, {}]}), ["x" * 300] * 2),
            (server.predict("m", shared | {"instances": [{}, {"sku": "a"}]}), [None, "a"]),
        ]:
            assert column(await_rows(logs / "predictions", 14), "item", reply) == items


def test_random_values_read_back_exactly_in_two_readers(tmp_path, logs):
    features = {
        "ids": ("t", "sum", {"unknown": "skip", "weighted": True}),
        "text": ("t", "sum", HASHED),
        "sequence": ("t", "none"),
    }
    model = bare_tables({"t": T}, features)
    inputs = [
        replace(own, default=[]) if own.name == "text" else own for own in model.manifest.inputs
    ]
    store(replace(model, manifest=replace(model.manifest, inputs=tuple(inputs))), tmp_path / "m")
    random, sent, top = np.random.default_rng(0), {}, 2**63 - 1

    def row_of(low, high):
        ids = random.integers(low, high, random.choice([0, 1, 3, 40]), endpoint=True).tolist()
        texts = [f"é{n}" * (n % 3) for n in random.integers(0, 700, random.integers(0, 4))]
        row = {"ids": ids, "ids.weights": random.normal(size=len(ids)).tolist()}
        return row | ({"text": texts} if random.random() < 0.8 else {})

    with logging(tmp_path / "m", logs) as server:
        # Each range of ids has row groups of its own, since the range decides their encoding.
        for ends in (5, 5), (0, 1), (-9, 99_999), (0, 2**31 - 1), (top - 9, top), (-top - 1, top):
            for count in 1, 2, 9, 130:
                rows = [row_of(*ends) for _ in range(count)]
                shared = {"sequence": [1] * random.choice([0, 2, 9])}
                reply = server.predict("m", {"context": shared, "instances": rows})
                embedded = {"output.sequence": [[20, 20]] * len(shared["sequence"])}
                for position, row in enumerate(rows):
                    own = {f"input.{k}": v for k, v in ({"text": None} | row | shared).items()}
                    sent[reply.id, position] = own | embedded
            await_rows(logs / "predictions", len(sent))
    query = duckdb.read_parquet(str(logs / "predictions" / "*"))
    for table in pq.read_table(logs / "predictions"), pa.table(query):
        assert len(table) == len(sent)
        for row in table.to_pylist():
            assert row == row | sent[row["request_id"], row["position"]]
    # These filters skip row groups by their bounds.
    first = table["time"][0].as_py()
    filters = [("model", "=", "m"), ("time", ">=", first), ("version", "<", "2")]
    assert len(pq.read_table(logs / "predictions", filters=filters)) == len(sent)


def test_files_agree_on_types_whatever_the_values_versions_and_models(tmp_path, logs):
    def add(model, number, features, **inputs):
        tables = bare_tables({"t": T}, features)
        own = tuple(replace(spec, **inputs.get(spec.name, {})) for spec in tables.manifest.inputs)
        draft = store(
            replace(tables, manifest=replace(tables.manifest, inputs=own)), tmp_path / "x"
        )
        (tmp_path / "models" / model).mkdir(parents=True, exist_ok=True)
        (draft / "1").rename(tmp_path / "models" / model / str(number))

    def flushed(model, **row):
        count = len(rows_in(logs / "predictions"))
        assert server.predict(model, {"instances": [row]}).status == 200
        await_rows(logs / "predictions", count + 1)

    both = {"user": ("t", "sum", HASHED), "history": ("t", "sum", HASHED)}
    add("m", 1, both)
    add("plain", 1, {"user": ("t", "sum")})
    with logging(tmp_path / "models", logs) as server:
        flushed("m", user="a", history=[])
        flushed("plain", user=3)
        flushed("m", user=17, history=[1])
        add("m", 2, both | {"city": ("t", "sum", HASHED)}, city={"default": "x"})
        assert server.control("m", "load").status == 200
        flushed("m", user="17", history=["m1"], city="Oslo")
    with logging(tmp_path / "models" / "plain", logs) as server:
        flushed("plain", user=2)

    files = sorted((logs / "predictions").iterdir())
    users = [["a"], None, ["17"], ["17"], None]
    assert len(files) == 5
    for order in files, files[::-1]:
        frame = pq.read_table(order).sort_by("time")
        assert frame["input.user"].to_pylist() == users
        assert frame["input.user:int64_list"].to_pylist() == [None, [3], None, None, [2]]
    assert len(pd.read_parquet(logs / "predictions")) == 5
    everything = str(logs / "predictions" / "*.parquet")
    assert len(duckdb.execute("from read_parquet(?)", [everything]).fetchall()) == 5
    added = 'select "input.city" from read_parquet(?, union_by_name = true) order by time'
    assert duckdb.execute(added, [everything]).fetchall()[2:4] == [(None,), (["Oslo"],)]


def test_an_omitted_input_is_nowhere_in_the_log_even_as_the_unit(home, logs):
    put_split(home, {1: 50, 2: 50})
    with logging(home.parent, logs, log_omit="user,history,later") as server:
        for user in "secret-1", "secret-2", "secret-1":
            server.recommend("home", {"context": {"user": user, "history": user}, "top_k": 1})
    rows = sorted(rows_in(logs / "predictions"), key=lambda row: row["time"])
    first, second, third = column(rows, "unit")
    assert first == third != second
    assert "secret" not in str(rows)
    assert "input.user" not in rows[0]
    with pytest.raises(EmbserveError, match="did you mean 'user'"):
        logging(home.parent, logs, log_omit="User")


def test_a_sample_keeps_whole_requests_and_a_limit_removes_the_oldest_files(home, logs):
    with logging(home.parent, logs, log_sample=0.25, log_flush_seconds=60) as server:
        for _ in range(200):
            server.predict("home", ask())
    (sampled,) = (logs / "predictions").iterdir()
    sizes = pd.read_parquet(sampled).groupby("request_id").size()
    assert (set(sizes), 20 < len(sizes) < 85) == ({2}, True)

    (logs / "predictions" / "0-mine.parquet").write_bytes(sampled.read_bytes())
    with logging(home.parent, logs, log_max_bytes=8000) as server:
        for count in range(1, 7):
            last = server.predict("home", ask())
            wait_until(lambda n=count: server.service.log.folder.rows()["predictions"] == 2 * n)
    mine, *own = sorted((logs / "predictions").iterdir())
    assert (mine.name, sampled.exists()) == ("0-mine.parquet", False)
    assert 4000 < sum(path.stat().st_size for path in own) <= 8000
    assert set(pd.read_parquet(own[-1]).request_id) == {last.id}


def test_a_slow_disk_drops_and_counts_but_fails_no_request(home, logs, monkeypatch):
    is_stuck, may_go_on, fsync = threading.Event(), threading.Event(), os.fsync
    with logging(home.parent, logs, log_queue_bytes=20_000) as server:
        monkeypatch.setattr(os, "fsync", lambda fd: (is_stuck.set(), may_go_on.wait(), fsync(fd)))
        monkeypatch.setattr("embserve.serving.feedback._SECONDS_FOR_THE_DISK", 0.05)
        try:
            first = server.predict("home", ask())
            assert is_stuck.wait(30)
            assert {server.predict("home", ask()).status for _ in range(50)} == {200}
            feedback(server, first.id, clicked=[0]).assert_refused(503, "too slow", "again")
            assert not rows_in(logs / "predictions")
        finally:
            may_go_on.set()
        monkeypatch.undo()
        assert feedback(server, first.id, clicked=[0]).json() == {"counted": True}
        dropped = server.metric("embserve_prediction_log_dropped_total", reason="queue")
        assert server.metric("embserve_feedback_refused_total") == 1
    assert 0 < dropped == 51 - len(rows_in(logs / "predictions")) / 2
    assert not list((logs / ".pending").iterdir())


def test_a_folder_that_cannot_be_written_stops_the_start(home, logs):
    logs.write_text("")
    with pytest.raises(EmbserveError, match="--log-predictions can't write"):
        logging(home.parent, logs)
