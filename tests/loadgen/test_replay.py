import gzip
import json
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embserve.errors import EmbserveError
from embserve.loadgen import logged
from embserve.loadgen.bodies import rows_in
from embserve.loadgen.replay import Recording
from embserve.loadgen.scenario import Scenario
from tests.helpers.server import body
from tests.loadgen.fake_server import FakeServer, reply

BODIES = [
    {"context": {"user": "é\u2028"}, "instances": [{"item": "m3"}] * 200},
    {"context": {"user": "u1"}, "top_k": 3},
    body({"user": ["u1"], "item": ["m1", "m2"]}),
]
TEXTS = [json.dumps(own, ensure_ascii=False) for own in BODIES]
LINES = "\n".join(TEXTS)


def read(tmp_path, content, **settings):
    (tmp_path / "r").write_bytes(content)
    return Recording(tmp_path / "r", Scenario(model="m", **settings)).bodies()


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        "\r\n\r\n".join(f"\ufeff{text}" for text in TEXTS).encode(),
        f"{LINES}\r\n".encode("utf-16"),
        gzip.compress(f"{LINES}\n".encode(), mtime=0),
        json.dumps(BODIES).encode(),
        json.dumps(BODIES, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        "\n".join(json.dumps(own, indent=4) for own in BODIES).encode(),
    ],
    ids=["lines", "joined", "utf-16", "gzip", "array", "indented array", "indented bodies"],
)
def test_request_files_come_in_many_forms(tmp_path, content):
    found = read(tmp_path, content)
    assert [json.loads(own.content) for own in found] == BODIES
    assert [own.route for own in found] == ["predict", "recommend", "infer"]
    assert [own.rows for own in found] == [200, None, 2]
    assert not any(b"\n" in own.content for own in found)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "holds no requests"),
        (b"[ ]", "holds no requests"),
        (b'{"inputs": []}\r\n\r\n{"inputs": [', "line 3 is not JSON"),
        (b'[\n{"top_k": 1},\n{"top_k": }]', r"line 3 \(request 2\) is not JSON"),
        (b'[\n{"top_k": 1},\n', "line 1 opens an array that never ends"),
        (b'[{}, {"user": 1}]', r'line 1 \(request 2\) must be a request body: {"instances"'),
        (b'{"inputs": {"x": 1}, "outputs": []}', "line 1 must be a request body"),
        (b'{"inputs": [{"name": "x"}]}', "line 1 has no binary form"),
        (b'{"instances": [1]}', "--binary applies only to the infer route"),
        (b'{}\n{"instances": ["\xe9"]}', "line 2 is not UTF-8"),
        (b"\x1f\x8b\x08", "can't be read as text"),
    ],
)
def test_a_bad_request_file_is_refused_by_line(tmp_path, content, message):
    with pytest.raises(EmbserveError, match=message):
        read(tmp_path, content, binary=True)


@pytest.mark.parametrize(
    ("inputs", "rows"),
    [
        ({"user": [1], "f": [1] * 9, "f.weights": [1.0] * 9, "f.lengths": [4, 5]}, 2),
        ({"f": [1] * 9, "f.offsets": [0, 2, 4, 9]}, 3),
        ({"dense": [[0.5]] * 2, "sparse.values": [1] * 9, "sparse.lengths": [1, 2, 3, 3]}, 2),
        ({"sparse.values": [1] * 9, "sparse.lengths": [4, 5]}, None),
    ],
)
def test_rows_are_counted_in_every_form_of_input(inputs, rows):
    assert rows_in(body(inputs), "infer") == rows


def test_each_body_goes_to_its_route_and_a_name_stays_text(loadtest, tmp_path):
    file, page = tmp_path / "<i>.jsonl", tmp_path / "page.html"
    file.write_text(LINES)
    with FakeServer() as server:
        run = loadtest(server.url, "--requests", file, "--rate", 200, "--report", page)
    paths = "/v1/models/m:predict", "/v1/models/m:recommend", "/v2/models/m/infer"
    sent = zip(server.heads, server.bodies, strict=True)
    assert {(head.split()[1], own.decode()) for head, own in sent} == {
        *zip(paths, TEXTS, strict=True)
    }
    assert run.json["route"] == "mixed"
    assert run.json["workload"]["routes"] == {"predict": 1, "recommend": 1, "infer": 1}
    assert "&lt;i&gt;.jsonl" in page.read_text() and "<i>" not in page.read_text()


def test_rejected_rows_are_no_candidates(loadtest, tmp_path):
    async def infer(number):
        return reply(400 if len(server.bodies[-1]) > 1000 else 200)

    file = tmp_path / "r.json"
    file.write_text(json.dumps([{"instances": [1] * rows} for rows in (2000, 3, 3)]))
    with FakeServer(infer) as server:
        found = loadtest(server.url, "--requests", file, "--concurrency", 1).json
    assert found["errors"]["HTTP 400"] and found["candidates_per_request"] == 3
    assert found["candidates_per_second"] == pytest.approx(3 * found["throughput"])


def test_a_replay_is_described_as_it_was(loadtest, real, tmp_path):
    file, page = tmp_path / "r.json", tmp_path / "page.html"
    file.write_text(json.dumps(BODIES[0], indent=2))
    run = loadtest(real.address, "--requests", file, "--rate", 100, "--report", page, model="demo")
    assert (run.status, run.json["errors"], run.json["route"]) == (0, {}, "predict")
    assert run.json["workload"]["rows"] == {"min": 200, "mean": 200, "max": 200}
    assert run.json["candidates_per_second"] == pytest.approx(200 * run.json["throughput"])
    assert run.json["scenario"]["batch"] is run.json["scenario"]["ids"] is None
    for text in run.printed, page.read_text():
        assert f"1 replayed from {file}, for the :predict route; 200 rows each" in text
        assert "may measure the cache" in text and "uniform" not in text


def request(name, second, *rows, model="m", **shared):
    """Returns a request's rows in a log. A row's `item` is that column, and the rest are inputs."""
    time = datetime.fromtimestamp(second, UTC)
    return [
        {"request_id": name, "time": time, "model": model, "position": position, **shared}
        | {key if key == "item" else f"input.{key}": value for key, value in row.items()}
        for position, row in enumerate(rows)
    ]


def write_log(file, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    names = dict.fromkeys(name for row in rows for name in row)
    pq.write_table(pa.table({n: [row.get(n) for row in rows] for n in names}), file, **options)
    return file


def replayed(path, key="sku", **settings):
    bodies = logged.LoggedRequests(path, Scenario(model="m", **settings)).bodies(key)
    return [json.loads(own.content, parse_constant=str) for own in bodies]


def test_a_log_becomes_its_requests_in_order_of_time(tmp_path):
    user = {"user": ["u1"], "dense": [float("nan"), 1.0], "tags": ["a"]}
    rows = [user | {"item": "k1", "tags.weights": [1.0]}, user | {"item": "k2", "genre": "War"}]
    ranked = request("b", 1, *rows, route="infer")
    picked = request("a", 3, *[{"user": ["u2"], "item": "k1"}] * 3, route="recommend")
    other = request("c", 0, {"x": 1}, model="other")
    write_log(tmp_path / "predictions" / "1.parquet", picked + other + ranked[::-1])
    # A later file has no `route`, and two other types for `user`.
    later = request("d", 2, {"user:int64": 7, "sku": 5, "item": "5"}) + request(
        "e", 4, {"user": ""}
    )
    write_log(tmp_path / "predictions" / "2.parquet", later)
    (tmp_path / "predictions" / ".3.parquet").write_text("half written")
    expected = [
        {
            "context": {"user": ["u1"], "dense": ["NaN", 1.0]},
            "instances": [
                {"tags": ["a"], "tags.weights": [1.0], "sku": "k1"},
                {"tags": ["a"], "genre": "War", "sku": "k2"},
            ],
        },
        {"instances": [{"user": 7, "sku": 5}]},
        {"context": {"user": ["u2"]}, "top_k": 3},
        {"instances": [{"user": ""}]},
    ]
    assert replayed(tmp_path) == replayed(tmp_path / "predictions") == expected
    assert replayed(tmp_path / "predictions" / "2.parquet") == expected[1::2]
    assert replayed(tmp_path, recommend=True) == [expected.pop(2)]
    assert replayed(tmp_path, recommend=False) == expected
    assert "sku" not in replayed(tmp_path, key=None)[0]["instances"][0]


@pytest.mark.parametrize(("limit", "value"), [("MOST_REQUESTS", 2), ("MOST_BYTES", 1)])
def test_a_large_log_gives_whole_requests_from_its_newest_files(
    tmp_path, monkeypatch, limit, value
):
    monkeypatch.setattr(logged, limit, value)
    (tmp_path / "1.parquet").write_text("never opened")
    rows = [r for n in range(9) for r in request(f"r{n}", n, *({"x": x} for x in range(700)))]
    write_log(tmp_path / "2.parquet", rows)
    assert [len(own["instances"]) for own in replayed(tmp_path)] == [700, 700]
    (warning,) = logged.LoggedRequests(tmp_path, Scenario(model="m")).warnings()
    assert "replays 2 requests" in warning


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (None, [], "holds no Parquet files"),
        (b"PAR1 cut off", [], "1.parquet can't be read as a log"),
        ([{"request_id": "a", "label": 1}], [], "no column 'time': give a prediction log"),
        (request("a", 0, {}, model="mm"), [], "no requests to model 'm'; did you mean 'mm'"),
        (request("a", 0, {}), ["--recommend"], "that can be replayed with --recommend"),
        (request("a", 0, {"x": b"1"}), [], "an input with no JSON form"),
        (request("a", 0, {}), ["--binary"], "--binary applies only to the infer route"),
        (request("a", 0, {}), ["--input-data", "-"], "in place of the prediction log"),
    ],
)
def test_a_log_that_cannot_be_replayed_is_refused(loadtest, tmp_path, rows, flags, message):
    file = tmp_path / "log" / "1.parquet"
    file.parent.mkdir()
    if rows:
        file.write_bytes(rows) if type(rows) is bytes else write_log(file, rows)
    with FakeServer() as server, pytest.raises(EmbserveError, match=message):
        loadtest(server.url, "--requests", file.parent, *flags)


def test_a_server_takes_the_requests_of_a_log(loadtest, real, tmp_path):
    # The demo needs an `item`, so only its key under the server's name for it gets an answer.
    rows = [{"user": ["u1"], "item": key} for key in ("m1", "m2", "m2")]
    log = request("a", 0, *rows, model="demo") + request("b", 1, *rows[1:], model="demo")
    log += request("c", 2, *rows, model="demo", route="recommend")
    file = write_log(tmp_path / "log", log)
    run = loadtest(real.address, "--requests", file, "--rate", 100, model="demo")
    assert (run.status, run.json["errors"]) == (0, {})
    assert run.json["workload"]["routes"] == {"predict": 2, "recommend": 1}
