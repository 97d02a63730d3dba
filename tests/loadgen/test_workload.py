import json
import struct
from datetime import date

import numpy as np
import pytest

from embserve.errors import EmbserveError
from embserve.loadgen import bodies
from embserve.loadgen.ids import zipf
from embserve.loadgen.scenario import Scenario, Span, build
from embserve.loadgen.workload import Workload


def described(name, datatype="INT64", shape=(-1,), **parameters):
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": parameters}


METADATA = {
    "inputs": [
        described("dense", "FP32", (-1, 3)),
        described("history", id_count=1000),
        described("history.lengths"),
        described("history.weights", "FP32"),
        described("city", "BYTES", examples=["Oslo", "Łódź"]),
        described("sequence", "INT32", (-1, -1), id_count=2**40),
        described("mask", "BOOL", (-1, -1)),
        described("code"),
    ]
}


def made(**settings):
    workload = Workload(METADATA, Scenario(model="m", distinct=100, **settings))
    return [{tensor["name"]: tensor for tensor in r["inputs"]} for r in workload.requests()]


@pytest.mark.parametrize("exponent", [0.5, 1, 1.05, 3])
def test_zipf_ids_follow_the_law(exponent):
    counts = np.bincount(zipf(np.random.default_rng(0), 20, 200_000, exponent))
    chances = np.arange(1, 21.0) ** -exponent
    expected = 200_000 * chances / chances.sum()
    assert np.all(np.abs(np.sort(counts)[::-1] - expected) < 5 * np.sqrt(expected))


@pytest.mark.parametrize("count", [1, 2**47])
def test_zipf_ids_fit_any_table(count):
    ids = zipf(np.random.default_rng(0), count, 1000, 1.05)
    assert 0 <= ids.min() <= ids.max() < count


def test_requests_have_the_shapes_that_were_asked_for():
    requests = made(batch="2-5", bag_length=["1-3", "hist*=0-9"], shared="dense,history")
    assert {r["city"]["shape"][0] for r in requests} == {2, 3, 4, 5}
    assert {r["history.lengths"]["data"][0] for r in requests} == set(range(10))
    assert {r["sequence"]["shape"][1] for r in requests} == {1, 2, 3}
    assert {city for r in requests for city in r["city"]["data"]} == {"Oslo", "Łódź"}
    for request in requests:
        assert request["dense"]["shape"] == [1, 3]
        assert request["history"]["shape"] == request["history.lengths"]["data"]
        assert request["history"]["shape"] == request["history.weights"]["shape"]
        assert request["mask"]["shape"] == request["sequence"]["shape"]
        assert max(request["sequence"]["data"]) < 2**31
        assert all(len(t["data"]) == np.prod(t["shape"]) for t in request.values())


def test_ids_are_fresh_seeded_and_in_range():
    ids = [tuple(request["history"]["data"]) for request in made()]
    assert len(set(ids)) == 100
    assert 900 < np.max(ids) < 1000
    assert made() == made() != made(seed=1)


def test_an_input_of_unknown_range_is_reported_and_can_be_given_one():
    few, none = Workload(METADATA, Scenario(model="m")).warnings()
    assert "a few examples for 'city', so" in few and "for 'code', so" in none
    assert {request["code"]["data"][0] for request in made(id_count="code=3")} == {0, 1, 2}


def test_a_context_holds_one_row_of_each_input_beside_the_given_keys():
    hidden = described("user", "BYTES", vocabulary=True)
    metadata = METADATA | {"context": [*METADATA["inputs"], hidden], "outputs": [described("ctr")]}
    keys = {"context": {"user": "u1"}, "top_k": 9, "filter": {"added": date(2024, 1, 2)}}
    scenario = Scenario(
        model="m", distinct=100, bag_length="0-3", top_k=2, output="ctr", recommend_with=keys
    )
    requests = list(Workload(metadata, scenario).requests())
    contexts = [request.pop("context") for request in requests]
    assert requests[0] == {"top_k": 2, "filter": {"added": "2024-01-02"}, "outputs": ["ctr"]}
    assert {len(context["history"]) for context in contexts} == {0, 1, 2, 3}
    assert {context["city"] for context in contexts} == {"Oslo", "Łódź"}
    for context in contexts:
        assert (context["user"], context["code"], len(context["dense"])) == ("u1", 1, 3)
        assert len(context["history"]) == len(context["history.weights"])
        assert len(context["mask"]) == len(context["sequence"])
        assert "history.lengths" not in context


def test_binary_tensors_are_laid_out_as_the_protocol_says():
    inputs = [
        {"name": "a", "datatype": "BYTES", "shape": [2], "data": ["é", ""]},
        {"name": "b", "datatype": "INT64", "shape": [2, 1], "data": [[2**53 + 1], [-1]]},
        {"name": "c", "datatype": "BF16", "shape": [1], "data": [1.0]},
    ]
    body = bodies.encode({"inputs": inputs}, "infer", binary=True)
    split = body.headers["Inference-Header-Content-Length"]
    sizes = [
        t["parameters"]["binary_data_size"] for t in json.loads(body.content[:split])["inputs"]
    ]
    assert sizes == [10, 16, 2]
    assert body.content[split:] == struct.pack(
        "<I2sIqqH", 2, "é".encode(), 0, 2**53 + 1, -1, 0x3F80
    )


def test_flags_override_a_scenario_and_its_files_lie_beside_it(tmp_path):
    file = tmp_path / "s.toml"
    file.write_text('model = "a"\nrate = [1, 2]\nmax-p99 = 5\nrequests = "r.jsonl"')
    scenario = build(file, {"model": "b", "concurrency": ["3,4"]})
    assert (scenario.model, scenario.rate, scenario.concurrency) == ("b", [], [3, 4])
    assert (scenario.max_p99, scenario.requests) == (5, tmp_path / "r.jsonl")
    assert build(None, {"model": "m", "batch": "2-3"}).batch == Span(2, 3)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("rat = 1", {}, "unknown key 'rat'; did you mean 'rate'"),
        ("rate = ", {}, "is not TOML"),
        ("rate = 0", {}, "s.toml: rate: .* greater than 0"),
        ("", {"duration": "inf"}, "--duration: .* finite"),
        ("", {"batch": "5-2"}, "--batch: '5-2' must be a whole number, or a range"),
        ("", {"rate": "1", "concurrency": "1"}, "--rate for an open loop or --concurrency"),
        ("batch = 2", {"requests": "r"}, "--batch shapes made-up requests"),
        ("", {"recommend_with": "{filter}"}, "--recommend-with: it is not JSON"),
        ("", {"recommend_with": "[]"}, "--recommend-with: it must be an object"),
        ("recommend_with.context = 1", {}, "s.toml: recommend_with: it must be an object"),
        ("recommend_with = {}", {"recommend": False}, "can't be combined with --no-recommend"),
    ],
)
def test_a_bad_scenario_says_what_to_change(tmp_path, text, flags, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(EmbserveError, match=message):
        build(tmp_path / "s.toml", {"model": "m"} | flags)
