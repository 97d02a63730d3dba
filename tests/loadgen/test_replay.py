import gzip
import json

import pytest

from embserve.errors import EmbserveError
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
