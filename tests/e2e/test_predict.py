"""Raw values, from a spec through both routes and Python."""

import json
import shutil

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from torch import nn

import embserve
from embserve.convert.importer import import_checkpoint
from embserve.errors import ModelError
from tests.helpers.server import ADMIN, ADMIN_TOKEN, Server, tensor

# Row i of the table holds i, so each output shows the ids that were used.
IDS_SPEC = """
architecture = "tables"
features = [
  { name = "user", table = "t", pooling = "sum", vocabulary = "users.txt", default = "u1" },
  { name = "item", table = "t", pooling = "sum", vocabulary = "items.csv", first_id = 1, unknown = "default", default_id = 99, default = [] },
  { name = "tags", table = "t", pooling = "mean", vocabulary = "users.txt", unknown = "skip", default = [] },
  { name = "query", table = "t", pooling = "sum", hash = "murmur3_32", default = [] },
  { name = "device", table = "t", pooling = "sum", modulus = 7, first_id = 10, default = [] },
  { name = "age", table = "t", pooling = "sum", boundaries = [0.1, 18, 65], default = [] },
  { name = "recent", table = "t", pooling = "sum", max_length = 2, keep = "last", weighted = true, default = [] },
  { name = "path", table = "t", pooling = "none", padding = { length = 3, side = "left", id = 0 }, default = [] },
]
"""  # noqa: E501
RANKER_SPEC = """
features = [
  { name = "item", vocabulary = "films.json", first_id = 2, unknown = "default", default_id = 1 },
  { name = "history", vocabulary = "films.json", first_id = 2, unknown = "skip", padding = { length = 4, side = "right", id = 0 } },
]
[inputs.numbers]
fill = [0, 3]
min = [0, -inf]
max = [inf, 10]
log1p = [true, false]
mean = [1, 2]
std = [2, 4]
"""  # noqa: E501


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.films, self.head = nn.Embedding(52, 4), nn.Linear(10, 1)

    def forward(self, numbers, item, history):
        interest = (self.films(history) * (history != 0)[..., None]).sum(1)
        logit = self.head(torch.cat([numbers, self.films(item), interest], dim=1))
        return {"score": logit.sigmoid(), "risk": -logit}


RANKER = Ranker().requires_grad_(False)
EXAMPLE = torch.rand(3, 2), torch.tensor([2, 3, 4]), torch.randint(52, (3, 4))


def import_ids(job, out, spec=IDS_SPEC):
    torch.save({"t": torch.arange(100.0)[:, None]}, job / "model.pt")
    (job / "users.txt").write_text('u0\nu1\nZoë\na "b"\n17\n')
    (job / "items.csv").write_text(f"item_id\n17\n{2**53}\n{2**53 + 1}\n{2**64 - 1}\n-5\n")
    (job / "spec.toml").write_text(spec)
    import_checkpoint(job / "model.pt", out, job / "spec.toml")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Moved after their import, whose checkpoint and vocabularies are then deleted."""
    job, home = tmp_path_factory.mktemp("job"), tmp_path_factory.mktemp("home")
    import_ids(job, job / "models" / "ids")
    (job / "films.json").write_text(json.dumps([f"m{i}" for i in range(50)]))
    (job / "spec.toml").write_text(RANKER_SPEC)
    embserve.save(RANKER, job / "models" / "ranker", EXAMPLE, spec=job / "spec.toml")
    moved = shutil.move(job / "models", home / "moved")
    shutil.rmtree(job)
    return moved


@pytest.fixture(scope="module")
def server(models):
    flags = "--max-rows", 2000, "--max-ids", 5000, "--admin-token", ADMIN_TOKEN
    with Server(models, *flags, cwd="/") as server:
        yield server


def predictions(server, model, **body):
    reply = server.predict(model, body)
    assert reply.status == 200, reply.body
    return reply.json()["predictions"]


def ids_of(server, name, *values):
    return predictions(server, "ids", instances=[{name: v} for v in values], outputs=[name])


def test_each_kind_of_raw_value_gives_its_row(server):
    users = "u0", "Zoë", "Zoe\u0308", 'a "b"', 17, 17.0, None, ["u1", "17"]
    assert ids_of(server, "user", *users) == [0, 2, 2, 3, 4, 4, 1, 5]
    items = 17, 17.0, "17", "17.0", 2**53, 2**53 + 1, 2**64 - 1, -5, -1, "x"
    assert ids_of(server, "item", *items) == [1, 1, 1, 1, 2, 3, 4, 5, 99, 99]
    assert ids_of(server, "tags", ["u1", "?", "17"], "?", []) == [2.5, 0, 0]
    queries = ["shoes", "", "été", 17]
    hashed = embserve.hash_ids(queries, 100, function="murmur3_32").tolist()
    assert ids_of(server, "query", *queries) == hashed
    devices = 9, "9", -1, 2**64 - 1
    assert ids_of(server, "device", *devices) == [10 + int(id_) % 7 for id_ in devices]
    assert ids_of(server, "age", -3, 0.1, 0.11, 18, 65.5, 1e300) == [0, 0, 1, 1, 3, 3]
    assert ids_of(server, "recent", [1000, 2, 30], "4", [5.0]) == [32, 4, 5]
    assert ids_of(server, "path", 7, [1, 2, 3, 4], []) == [
        [[0], [0], [7]],
        [[2], [3], [4]],
        [[0], [0], [0]],
    ]


def test_weights_follow_their_ids_and_default_to_one(server):
    rows = [{"recent": [9, 9]}, {"recent.weights": [7, 10, 100], "recent": [1, 2, 3]}, {}]
    assert predictions(server, "ids", instances=rows, outputs=["recent"]) == [18, 320, 0]


def test_unknown_values_are_counted_under_every_policy(server):
    before = server.metric("embserve_unknown_ids_total", model="ids")
    ids_of(server, "tags", ["?", "!"])
    ids_of(server, "item", 0)
    reply = server.predict("ids", {"instances": [{"user": "u0"}, {"user": "nobody"}]})
    reply.assert_refused(400, "'user', row 1", "'nobody' is not in its vocabulary")
    assert server.metric("embserve_unknown_ids_total", model="ids") == before + 4


@pytest.mark.parametrize("binary", [False, True])
def test_the_stock_client_sends_raw_values_as_tensors(server, binary):
    arrays = {
        "user": ("BYTES", np.array(["Zoë", "u1"], object)),
        "item": ("UINT64", np.array([2**64 - 1, 17], np.uint64)),
        "age": ("FP32", np.array([0.1, 70], np.float32)),
    }
    inputs = [
        triton.InferInput(name, [2], kind).set_data_from_numpy(array, binary)
        for name, (kind, array) in arrays.items()
    ]
    result = triton.InferenceServerClient(server.address).infer("ids", inputs)
    assert [result.as_numpy(name).ravel().tolist() for name in arrays] == [[2, 1], [4, 1], [0, 3]]


def test_bad_binary_strings_are_refused(server):
    def post(packed):
        sent = {"name": "user", "datatype": "BYTES", "shape": [1]}
        head = json.dumps({"inputs": [sent | {"parameters": {"binary_data_size": len(packed)}}]})
        return server.post(
            "ids", head.encode() + packed, {"Inference-Header-Content-Length": len(head)}
        )

    post(b"\xff\xff\xff\xffu1").assert_refused(400, "'user'", "4-byte length")
    post(b"\x01\0\0\0u1").assert_refused(400, "'user'", "4-byte length")
    post(b"\x01\0\0\0\xff").assert_refused(400, "\\xff", "vocabulary")


def test_python_takes_the_same_values(models):
    found = embserve.load(models / "ids").infer({"user": ["Zoë", "u1"], "item": np.array([17, 3])})
    assert (found["user"].tolist(), found["item"].tolist()) == ([[2], [1]], [[1], [99]])


def ranking(count=40, **more):
    context = {"history": ["m7", "gone", "m1"], "numbers": [None, 99]}
    return {"context": context, "instances": [{"item": f"m{i % 30}"} for i in range(count)], **more}


def test_a_graph_sees_prepared_inputs_wherever_it_reads_them(server):
    rows = [
        {"item": "m3", "history": ["m7", "gone", "m1"], "numbers": [-4, 99]},
        {"item": "new", "history": "m0", "numbers": [np.e - 1, None]},
        {"item": ["m4"], "history": [f"m{i}" for i in range(9)]},
    ]
    numbers = torch.tensor([[-0.5, 2], [0, 0.25], [-0.5, 0.25]])
    history = torch.tensor([[9, 3, 0, 0], [2, 0, 0, 0], [2, 3, 4, 5]])
    expected = RANKER(numbers, torch.tensor([5, 1, 6]), history)["score"][:, 0]
    found = predictions(server, "ranker", instances=rows)
    assert [row["score"] for row in found] == pytest.approx(expected.tolist(), abs=1e-6)


@pytest.mark.parametrize("k", [1, 30, 40, 41])
@pytest.mark.parametrize("by", ["score", "risk"])
def test_top_k_of_a_context_is_a_full_sort_of_the_repeated_rows(server, k, by):
    body = ranking()
    repeated = [body["context"] | instance for instance in body["instances"]]
    whole = predictions(server, "ranker", instances=repeated)
    order = sorted(range(40), key=lambda row: -whole[row][by])[:k]
    best = predictions(server, "ranker", **body, top_k=k, top_k_by=by)
    assert [entry.pop("index") for entry in best] == order
    assert best == [pytest.approx(whole[row], abs=1e-6) for row in order]


def test_rows_are_counted_by_instances_alone(server):
    assert predictions(server, "ranker", **ranking(0)) == []
    assert predictions(server, "ids", instances=[], top_k=3, top_k_by="user") == []
    shared = {"context": {"user": "Zoë"}, "outputs": ["user"]}
    assert predictions(server, "ids", instances=[{}] * 600, **shared) == [2] * 600


def test_it_has_the_traces_of_any_request_with_no_value_in_them(server):
    content = "\ufeff".encode() + json.dumps(ranking(trace=True, signature_name="x")).encode()
    reply = server.request("POST", "/v1/models/ranker/versions/1:predict", content)
    kept = server.get(f"/v2/traces/{reply.id}")
    for trace in reply.json()["trace"], kept.json():
        assert {"vocabulary", "scale", "lookup"} <= {kernel["op"] for kernel in trace["kernels"]}
    assert b"gone" not in kept.body


@pytest.mark.parametrize(
    ("model", "body", "status", "words"),
    [
        ("ranker", ranking(top_k=0), 400, ["top_k"]),
        ("ranker", ranking(topk=3), 400, ["'topk'", "did you mean 'top_k'"]),
        ("ranker", ranking(2001), 413, ["2000"]),
        ("ranker", {"context": {}}, 400, ["instances"]),
        ("ranker", {"instances": {}}, 400, ["must be a list"]),
        ("ranker", {"instances": ["m1"]}, 400, ["instance 0", "object"]),
        ("ranker", {"instances": [{"itme": "m1"}]}, 400, ["'itme'", "did you mean 'item'"]),
        ("ranker", {"instances": [{"item": "m1"}]}, 400, ["'history'", "missing"]),
        ("ranker", ranking(instances=[{"item": "m1"}, {}]), 400, ["'item', row 1", "missing"]),
        ("ranker", ranking(instances=[{"item": "m1", "history": []}]), 400, ["not in both"]),
        ("ranker", ranking(instances=[{"item": ["m1", "m2"]}]), 400, ["'item'", "shape"]),
        ("ranker", ranking(context={"history": [], "numbers": [1]}), 400, ["'numbers'", "shape"]),
        ("ranker", ranking(context={"history": [], "numbers": [1, "x"]}), 400, ["a number"]),
        ("ids", {"instances": [{"user": 1.5}]}, 400, ["'user', row 0", "whole"]),
        ("ids", {"instances": [{"user": True}]}, 400, ["'user', row 0", "string"]),
        ("ids", {"instances": [{"user": [["u1"]]}]}, 400, ["flat list"]),
        ("ids", {"instances": [{"device": "x"}]}, 400, ["'device'", "whole numbers"]),
        ("ids", {"instances": [{"age": [None]}]}, 400, ["'age'", "no bucket"]),
        ("ids", {"instances": [{"recent": 2**63}]}, 400, ["'recent'", "64-bit"]),
        ("ids", {"instances": [{"recent": 100}]}, 400, ["'recent'", "out of range"]),
        ("ids", {"instances": [{"recent": 1, "recent.weights": [1, 2]}]}, 400, ["one weight"]),
        ("ids", {"instances": [{"user.weights": 1}]}, 400, ["no feature 'user.weights'"]),
        ("ids", {"instances": [{"recent": [1] * 5001}]}, 413, ["limit"]),
        ("ids", {"instances": [{"path": 1}] * 1700}, 413, ["'path'", "5000"]),
        ("ids", b'{"instances": [{"age": 1, "age": 2}]}', 400, ["twice"]),
        ("ids", b'{"instances": [', 400, ["JSON"]),
        ("idz", {"instances": []}, 404, ["'ids'"]),
    ],
)
def test_a_bad_body_is_told_what_to_change(server, model, body, status, words):
    server.predict(model, body).assert_refused(status, *words)


def test_metadata_and_the_docs_page_give_requests_that_work(server):
    for model in "ids", "ranker":
        listed = server.get(f"/v2/models/{model}", ADMIN).json()["inputs"]
        raw = [given for given in listed if "examples" in given.get("parameters", ())]
        sent = [
            tensor(given["name"], given["parameters"]["examples"][:1], given["datatype"])
            for given in raw
        ]
        assert server.post(model, {"inputs": sent}).status == 200
        assert server.get(f"/v1/models/{model}").json() == {"name": model, "ready": True}
    paths = server.get("/openapi.json", ADMIN).json()["paths"]
    for path in "/v1/models/{name}:predict", "/v2/models/{name}/infer":
        route = paths[path]["post"]
        example = route["requestBody"]["content"]["application/json"]["example"]
        name = route["parameters"][0]["schema"]["examples"][0]
        assert server.request("POST", path.format(name=name), example).status == 200


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"users.txt"', '"user.txt"', r"user\.txt can't be read"),
        ("modulus = 7", "modulus = 91", "ids reach 100"),
        ("modulus = 7", 'modulus = 7, hash = "xxh64"', "both give ids"),
        ("murmur3_32", "md5", "xxh64"),
        ("18, 65", "65, 18", "rising"),
        ("max_length = 2, ", "", "keep needs"),
        ('default = "u1"', 'default = "u9"', "default of 'user' can't be used"),
        ("id = 0 }", "id = 100 }", "padding is 100"),
    ],
)
def test_a_spec_that_cannot_work_writes_nothing(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=message):
        import_ids(tmp_path, tmp_path / "out", IDS_SPEC.replace(old, new))
    assert not (tmp_path / "out").exists()


def test_columns_that_hold_ids_are_never_scaled(tmp_path):
    class Packed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 1)

        def forward(self, x):
            return self.table(x[:, 1].long()) + x[:, :1]

    spec = tmp_path / "spec.toml"
    spec.write_text("inputs.x.mean = [2, 3]")
    with pytest.raises(ModelError, match="column 1 of input 'x' holds ids"):
        embserve.save(Packed(), tmp_path / "out", torch.ones(2, 2), spec=spec)
    spec.write_text("inputs.x.mean = [2, 0]")
    embserve.save(module := Packed(), tmp_path / "out", torch.ones(2, 2), spec=spec)
    found = embserve.load(tmp_path / "out").infer({"x": [[7, 4]]})["output_0"]
    assert found.item() == pytest.approx(module(torch.tensor([[5.0, 4]])).item())
