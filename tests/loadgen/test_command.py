import json
import os
import re
import signal
import socket
import ssl
import subprocess
from html.parser import HTMLParser

import pytest

from embserve.errors import EmbserveError
from embserve.loadgen.scenario import build
from tests.helpers.server import ADMIN, body
from tests.helpers.tools import ROOT, tool
from tests.loadgen.fake_server import TRIALS, FakeServer, reply

SCENARIOS = ROOT / "loadtest" / "scenarios"


@pytest.mark.parametrize("form", ["--binary", "--no-binary"])
@pytest.mark.parametrize("model", ["demo", "tables", "attender"])
def test_made_up_requests_are_valid_and_all_are_counted(loadtest, real, model, form):
    # The attender's mask hides id 0, and it has no answer for a history of nothing else.
    lengths = "6-9" if model == "attender" else "0-5"
    before = real.metric("embserve_requests_total", model=model, status=200)
    flags = form, "--rate", 200, "--batch", "1-9", "--bag-length", lengths, "--distinct", 50
    run = loadtest(real.address, *flags, model=model)
    assert (run.status, run.json["errors"]) == (0, {})
    served = real.metric("embserve_requests_total", model=model, status=200) - before
    assert served - TRIALS == run.json["answered"] > 30
    assert 0 < run.json["server_stages_ms"]["lookup"] < run.json["server_stages_ms"]["total"]
    assert "200 requests/s: " in run.progress


def test_the_shipped_scenarios_are_valid_and_the_ranking_one_ranks(loadtest, real, tmp_path):
    for file in SCENARIOS.glob("*.toml"):
        build(file, {"model": "demo"})
    flags = "--scenario", SCENARIOS / "ranking.toml", "--rate", 30, "--distinct", 4
    flags += "--admin-token", ""
    hidden = loadtest(real.address, *flags, model=None)
    assert "hides the vocabulary of 'user', 'genres', so" in hidden.printed.splitlines()[1]
    sources = {name: own["source"] for name, own in hidden.json["workload"]["values"].items()}
    assert sources == {
        "user": "hidden",
        "history": "catalog",
        "item": "catalog",
        "genres": "hidden",
    }
    run = loadtest(real.address, *flags, "--model-folder", ROOT / "models" / "demo", model=None)
    assert (run.status, run.json["errors"]) == (0, {})
    assert run.json["workload"]["values"]["genres"] == {
        "source": "vocabulary",
        "distinct": 8,
        "of": 8,
    }
    trace = real.get("/v2/traces?limit=1", ADMIN).json()["recent"][0]
    assert (trace["model"], trace["rows"]) == ("demo", 500)


def test_a_file_is_replayed_as_it_is_to_any_server(loadtest, tmp_path):
    lines = [json.dumps(body({"x": [n]})).encode() for n in range(3)]
    (tmp_path / "r.jsonl").write_bytes(b"\n".join(lines))
    with FakeServer() as server:
        url = f"{server.url}/behind/v2/models/old/infer"
        flags = "--requests", tmp_path / "r.jsonl", "--model-version", 7, "--rate", 50
        run = loadtest(url, *flags, model="a b")
    assert run.status == 0
    assert set(server.bodies) == set(lines)
    assert server.heads[-1].startswith("POST /behind/v2/models/a%20b/versions/7/infer ")


def test_https_and_keys_work_and_no_secret_is_kept(loadtest, tmp_path):
    key, certificate, page = tmp_path / "key", tmp_path / "certificate", tmp_path / "page.html"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate
    subprocess.run([tool("openssl"), *request.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with FakeServer(tls=tls) as server:
        with pytest.raises(EmbserveError, match=r"isn't trusted .* --ca-file"):
            loadtest(server.url)
        assert loadtest(server.url, "--rate", 50, "--insecure").json["errors"] == {}
        flags = "--ca-file", certificate, "--api-key", "s3cret", "--header", "x-team: s3cret2"
        run = loadtest(server.url, "--rate", 50, "--report", page, *flags)
    assert run.json["answered"] == run.json["requests"] > 0
    assert "\r\nAuthorization: Bearer s3cret\r\nX-Team: s3cret2\r\n" in server.heads[-1]
    assert "s3cret" not in run.printed + json.dumps(run.json) + page.read_text()


@pytest.mark.parametrize(
    ("flag", "passes", "fails"),
    [("--max-p50", 60_000, 1e-4), ("--max-p99", 60_000, 1e-4), ("--min-throughput", 1e-9, 1e6)],
)
def test_thresholds_set_the_exit_status(loadtest, flag, passes, fails):
    with FakeServer() as server:
        flags = "--rate", 50, "--distinct", 1, "--duration", 0.5, flag
        assert loadtest(server.url, *flags, passes).status == 0
        run = loadtest(server.url, *flags, fails)
    assert run.status == 3
    assert re.search(f"failed: .* {flag} ", run.printed)


def test_a_search_backs_off_from_errors_and_reports_in_one_page(loadtest, tmp_path):
    async def infer(number):
        return reply(500, b"<script>alert(1)</script>") if number == 1 else reply()

    class Page(HTMLParser):
        def __init__(self, text):
            super().__init__()
            self.tags, self.links = [], []
            self.feed(text)

        def handle_starttag(self, tag, attributes):
            self.tags.append(tag)
            self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    with FakeServer(infer) as server:
        flags = "--sla-p99", 60_000, "--rate", 320, "--duration", 0.5, "--distinct", 1
        run = loadtest(server.url, *flags, "--report", tmp_path / "page.html")
    assert [step["load"]["rate"] for step in run.json["steps"][:2]] == [320, 160]
    assert run.json["sla"]["rate"] == run.json["load"]["rate"] < 320
    text = (tmp_path / "page.html").read_text()
    page = Page(text)
    assert page.tags.count("svg") == 4
    assert "script" not in page.tags
    assert "&lt;script&gt;" in text
    assert all(link.startswith(("#", "data:")) for link in page.links)


@pytest.mark.parametrize(
    ("url", "flags", "message"),
    [
        ("{real}", ["--model", "dmeo"], "404 .*did you mean 'demo'"),
        ("{real}/wrong", [], "404 .check the URL"),
        ("{closed}", [], "can't reach http://127.0.0.1:.*refused"),
        ("https://{real}", [], "TLS failed"),
        ("ftp://{real}", [], "is not a URL"),
        ("127.0.0.1:port", [], "is not a URL"),
        ("me:secret@{real}", [], "^the URL can hold no credentials"),
        ("{real}", ["--header", "A: b\r\nC: d"], "--header must be"),
        ("{real}", ["--shared", "usr"], "--shared: .*did you mean 'user'"),
        ("{real}", ["--output", "logits"], "--output: .*did you mean 'logit'"),
        ("{real}", ["--batch", 70_000, "--distinct", 1], "answered 413: .*rows"),
        ("{real}", ["--batch", 9999999], "lower --batch"),
    ],
)
def test_a_mistake_gives_one_line_before_any_load(loadtest, real, url, flags, message):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(EmbserveError, match=message) as caught:
            loadtest(url.format(real=real.address, closed=closed), *flags, model="demo")
    assert "\n" not in str(caught.value)


def test_outputs_are_checked_first_and_never_replace_an_input(loadtest, tmp_path):
    file = tmp_path / "r.jsonl"
    file.write_text('{"inputs": []}')
    with FakeServer() as server:
        with pytest.raises(EmbserveError, match="given twice"):
            loadtest(server.url, "--requests", file, "--report", file)
        with pytest.raises(FileNotFoundError):
            loadtest(server.url, "--report", tmp_path / "absent" / "page.html")
    assert (server.bodies, list(tmp_path.iterdir())) == ([], [file])


@pytest.fixture
def input_data(loadtest, real, tmp_path):
    flags = "--batch", 3, "--bag-length", "1-5", "--distinct", 20
    loadtest(real.address, *flags, "--input-data", tmp_path / "data.json", model="demo")
    return tmp_path / "data.json"


def test_input_data_holds_valid_requests(real, input_data):
    steps = json.loads(input_data.read_text())["data"]
    assert len(steps) == 20
    inputs = {name: tensor["content"] for name, tensor in steps[0].items()}
    inputs["dense"] = [inputs["dense"][row * 2 :][:2] for row in range(3)]
    assert real.infer("demo", inputs).outputs["logit"].shape == (3, 1)


@pytest.mark.parametrize("form", ["binary", "json", "grpc"])
def test_perf_analyzer_runs_unchanged(real, input_data, form):
    before = real.metric("embserve_requests_total", model="demo", status=200)
    command = [tool("perf_analyzer"), "-u", real.address, "-m", "demo", "--input-data", input_data]
    command += ["--output-tensor-format", form]
    if form == "grpc":
        command[2:3], command[-2:] = [real.grpc_address], ["-i", "grpc"]
    printed = subprocess.check_output([*command, "--request-count", "200"], text=True, timeout=120)
    assert "Throughput: " in printed
    assert "Successful request count: " in printed
    assert real.metric("embserve_requests_total", model="demo", status=200) - before >= 200


def test_a_test_that_is_stopped_in_its_warm_up_still_reports(loadtest, tmp_path):
    async def infer(number):
        if number == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return reply()

    with FakeServer(infer) as server:
        run = loadtest(server.url, "--rate", 50, "--warmup", 600, "--report", tmp_path / "page")
    assert (run.status, run.json["requests"], run.json["timeline"]) == (130, 0, [])
    assert "was interrupted" in (tmp_path / "page").read_text()
