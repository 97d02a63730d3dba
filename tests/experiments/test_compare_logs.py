"""What `embserve compare` makes of a log: its joins, its files, its flags and its errors."""

import sys
import tempfile
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from embserve.errors import EmbserveError
from embserve.experiments.compare import database, reading
from embserve.experiments.compare.question import parse_since
from loadtest.workloads.experiments import START, Traffic, simulate, write
from tests.helpers.comparing import compared, event, reply, write_rows
from tests.helpers.experimenting import ask, demo_versions, put_split, send_feedback, version_of
from tests.helpers.operating import InProcess

SPLIT = "9=50 10=50 by user"


def test_a_real_servers_log_shows_the_version_that_users_preferred(tmp_path):
    put_split(demo_versions(tmp_path / "models" / "home"), {1: 50, 2: 50})
    with InProcess(tmp_path / "models", log_predictions=tmp_path / "log") as server:
        for visit in range(200):
            answer = server.predict("home", ask(f"u{visit % 100}"))
            clicked = ["m2", 0] if version_of(answer) == "2" and visit < 100 else [1]
            send_feedback(server, answer.headers["x-request-id"], clicked=clicked)
    results = compared(tmp_path / "log")
    assert [version["click_rate"] for version in results["versions"].values()] == [0.5, 0.75]
    assert sum(version["users"] for version in results["versions"].values()) == 100
    assert (results["differences"]["2"]["outcome"], results["warnings"]) == ("better", [])
    assert results["versions"]["2"]["auc"] is not None
    by_input = compared(tmp_path / "log", "--by", "user")["differences"]["2"]
    assert by_input["auc"] == pytest.approx(results["differences"]["2"]["auc"])


def test_a_row_takes_its_highest_label_once_and_stray_feedback_is_reported(tmp_path):
    events = [event("a", 0), event("a", 0), event("a", "m0", weight=2.0), event("a", 0, 0.0, 9.0)]
    events += [event("a", "m1", 0.5), event("a", 2, 0.0, 3.0), event("b", 0) | {"item": "m1"}]
    events += [event("a", 7), event("a", "M1"), event("gone", 0), event("other", 0)]
    write_rows(tmp_path, reply("a", rows=4) + reply("b") + reply("other", model="search"), events)
    results = compared(tmp_path)
    assert results["versions"]["1"]["click_rate"] == (2 + 0.5 + 1) / (2 + 1 + 3 + 1 + 2)
    assert results["feedback"] == {"events": 11, "without_row": 2, "without_request": 1}
    assert [text.partition(":")[0] for text in results["warnings"]] == [
        f"{count} of 11 feedback events matched no row" for count in (2, 1)
    ]
    assert results["differences"] == {}
    assert "Only version 1 answered" in results["verdict"]


def test_only_requests_that_a_split_drew_are_compared(tmp_path):
    rows = reply("a", 9, split=SPLIT, unit="x") + reply("b", 10, split=SPLIT, unit="y")
    rows += reply("c", 9, split=SPLIT, unit="y") + reply("d", 10, split=SPLIT)
    rows += reply("before", 8) + reply("named", 10) + reply("stand-in", 8, split=SPLIT, unit="z")
    results = compared(write_rows(tmp_path, rows, [event("b", 0), event("named", 0)]))
    assert [(v, found["users"]) for v, found in results["versions"].items()] == [
        ("9", 2),
        ("10", 2),
    ]
    assert results["differences"]["10"]["click_rate"]["estimate"] == 0.25
    left_out, mixed = results["warnings"]
    assert left_out.startswith("Left out 3 of 7 requests")
    assert mixed.startswith("1 user got more than one version")
    assert results["requests_without_user"] == 1


def test_a_log_without_splits_users_scores_or_feedback_says_so(tmp_path):
    results = compared(write_rows(tmp_path, reply("a", 1) + reply("b", 2)))
    assert results["versions"]["2"] == {
        "requests": 1,
        "users": 1,
        "users_who_clicked": 0,
        "click_rate": 0,
        **dict.fromkeys(["ndcg", "auc", "calibration"]),
    }
    text = " ".join(results["warnings"] + results["notes"])
    for words in "not randomized", "no feedback", "each request counts as a user", "--score":
        assert words in text


def test_files_may_differ_in_columns_and_types(tmp_path):
    folder = tmp_path / "it's [a] log*"
    write_rows(folder, reply("a", unit=17, **{"input.user": 17}))
    write_rows(folder, reply("b", unit="17", **{"input.user": ["17"], "input.User": 0.5}))
    write_rows(folder, reply("c", unit=17.0, **{"input.user": [], "input.user:int64": 17}))
    write_rows(folder, reply("d", unit=None, **{"input.user": [["u2"]]}))
    odd = {
        "request_id": pa.array([5], pa.uint8()),
        "time": pa.array([1], pa.timestamp("ns")),
        "model": pa.array(["home"]).dictionary_encode(),
        "version": [1],
        "position": [0.0],
        "item": [3],
        "unit": pa.array(["17"], pa.large_string()),
    }
    write(folder, pa.table(odd), pa.table({"request_id": ["5"], "item": ["3"], "label": [True]}))
    write(folder, pa.table({"nothing": pa.array([], pa.int8())}))
    (folder / "predictions" / ".unfinished.parquet").write_text("PAR1")
    version = compared(folder)["versions"]["1"]
    assert (version["requests"], version["users"], version["click_rate"]) == (5, 2, 1 / 9)
    assert compared(folder, "--by", "user")["versions"]["1"]["users"] == 3


def test_small_files_in_any_order_give_what_one_file_does(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_INSERT_BATCHES", 7)
    rows, clicks = simulate(Traffic(100), 0)
    for start in reversed(range(0, len(rows), 33)):
        write(tmp_path / "parts", rows.slice(start, 33), clicks.slice(start // 3, 11))
    whole, parts = compared(write(tmp_path / "whole", rows, clicks)), compared(tmp_path / "parts")
    assert parts["versions"]["2"] == pytest.approx(whole["versions"]["2"])
    assert parts["differences"]["2"]["auc"] == pytest.approx(whole["differences"]["2"]["auc"])


def test_a_file_that_a_server_removes_meanwhile_is_skipped(tmp_path, monkeypatch):
    files_in = reading.log.files_in
    write_rows(tmp_path, reply("a"))
    monkeypatch.setattr(reading.log, "files_in", lambda at: [at / "0.parquet", *files_in(at)])
    assert compared(tmp_path)["versions"]["1"]["requests"] == 1


@pytest.mark.parametrize(
    ("columns", "flags", "auc", "calibration"),
    [
        ({"probability": [0.5, 0.25], "output.p": [0.0, 1.0]}, [], 1, 0.75),
        ({"probability": [0.5, 0.25], "output.p": [0.0, 1.0]}, ["--score", "p"], 0, 1),
        ({"probability": [None, None], "output.p": [0.5, 0.25]}, [], None, None),
        ({"output.p": [0.5, 0.5], "output.rank": [1, 2]}, [], 0.5, 1),
        ({"output.p": [0.5, 0.25], "output.q": [0.5, 0.25]}, [], None, None),
        ({"output.logit:double": [3.0, -1.0]}, ["--score", "output.logit"], 1, None),
        ({"probability": [0.5, float("nan")]}, [], None, 0.5),
    ],
)
def test_the_score_is_the_named_or_the_only_output(tmp_path, columns, flags, auc, calibration):
    rows = [row | {k: v[n] for k, v in columns.items()} for n, row in enumerate(reply("a"))]
    version = compared(write_rows(tmp_path, rows, [event("a", 0)]), *flags)["versions"]["1"]
    assert (version["auc"], version["calibration"], version["ndcg"]) == (auc, calibration, 1)


def test_since_leaves_out_older_requests_without_calling_their_feedback_stray(tmp_path):
    write_rows(tmp_path, reply("old") + reply("new", day=1), [event("old", 0)])
    results = compared(tmp_path, "--since", "2026-03-02")
    assert (results["versions"]["1"]["requests"], results["warnings"]) == (1, [])


@pytest.mark.parametrize(
    "text", ["2026-03-01", "2026-03-01 00:00", "2026-03-01T01:00+01:00", "1w", "7d", "168h"]
)
def test_since_takes_dates_times_and_ages(text):
    assert parse_since(text, datetime(2026, 3, 8, tzinfo=UTC)) == START


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "hom'e"], "has no model \"hom'e\"; did you mean 'home'"),
        (["--since", "yesterday"], "--since 'yesterday' is not a time"),
        (["--since", "9999999999d"], "is not a time"),
        (["--since", "2030-01-01"], "no request to 'home' since 2030-01-01"),
        (["--by", "usr"], "the input 'usr'; did you mean 'user'"),
        (["--score", "vector"], "a single number in 'vector'; the choices are: p"),
        (["--report", "-"], "given twice"),
    ],
)
def test_a_flag_that_matches_nothing_is_explained(tmp_path, flags, message):
    write_rows(tmp_path, reply("a", **{"input.user": 1, "output.p": 0.5, "output.vector": [0.5]}))
    with pytest.raises(EmbserveError, match=message):
        compared(tmp_path, *flags)


@pytest.mark.parametrize(
    ("rows", "events", "problem"),
    [
        ([{"title": "Alien"}], [], "no column 'model'"),
        (reply("b", position=None), [], "a row has no position"),
        (reply("b", time=1.7e9), [], "not a timestamp"),
        ([], [{"request_id": "a", "label": 1}], "no column 'position' or 'item'"),
        ([], [event("a", 0, label=float("nan"))], "not a number from 0 to 1"),
        ([], [event("a", 0, weight=-1.0)], "a weight is negative"),
    ],
)
def test_a_foreign_file_is_named(tmp_path, rows, events, problem):
    write_rows(write_rows(tmp_path, reply("a"), [event("a", 0)]), rows, events)
    with pytest.raises(EmbserveError, match=f"000001.parquet can't be read .*{problem}"):
        compared(tmp_path)


def test_an_empty_or_damaged_log_is_an_error_that_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EmbserveError, match="has no predictions"):
        compared(tmp_path / "log")
    compared(write_rows(tmp_path / "log", reply("a")))
    file = tmp_path / "log/predictions/000000.parquet"
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(EmbserveError, match=r"000000\.parquet can't be read"):
        compared(tmp_path / "log", "--report", tmp_path / "page.html")
    assert [path.name for path in tmp_path.rglob("*")] == ["log", "predictions", file.name]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(EmbserveError, match=r"embserve\[experiments\]"):
        compared(tmp_path)
