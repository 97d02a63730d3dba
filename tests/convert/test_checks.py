"""What `--check` takes, what it lets pass, and what it says of it."""

import fcntl
import json
import os

import numpy as np
import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError
from embserve.convert.importer import import_checkpoint
from embserve.runtime.tolerance import scales
from embserve.storage.publish import draft_in
from tests.helpers.operating import InProcess, command
from tests.helpers.server import tensor

SPEC = """architecture = "tables"
features = [
  { name = "user", table = "t", pooling = "sum", vocabulary = "users.txt", default = [] },
  { name = "item", table = "t", pooling = "sum", default = [] },
  { name = "age", table = "t", pooling = "sum", boundaries = [0.1, 0.3], default = [] },
  { name = "up", table = "t", pooling = "sum", boundaries = [0.1, 0.3], right=true, default = [] },
  { name = "time", table = "t", pooling = "sum", boundaries = [1700000001], default = [] },
]"""


@pytest.fixture
def check(tmp_path):
    """Imports a table whose row i is i + 1, times `scale`, and returns what is printed."""

    def check(*cases, scale=1.0):
        torch.save({"t": torch.arange(1.0, 5)[:, None] * scale}, tmp_path / "t.pt")
        (tmp_path / "spec.toml").write_text(SPEC)
        (tmp_path / "users.txt").write_text("40\n30\n20\n10\n")
        (tmp_path / "cases.json").write_text(json.dumps({"cases": cases}))
        files = "--spec", tmp_path / "spec.toml", "--check", tmp_path / "cases.json"
        return command("import", tmp_path / "t.pt", "--out", tmp_path / "m", *files)

    return check


@pytest.mark.parametrize(
    "case",
    [
        {"inputs": {"item": [3.0, 1]}},
        {"inputs": {"item": ["3", "1.0"]}},
        {"inputs": {"item": [[1, 1], [1.0]]}},
        {"sparse": {"item": {"values": [3.0, 1.0], "lengths": [1.0, 1.0]}}},
        {"inputs": [tensor("item", [3.0, 1.0], "INT64")]},
        {"instances": [{"item": [0, 2.0]}, {"item": "1", "user": 40.0}]},
    ],
)
def test_cases_take_what_requests_take(check, case):
    assert "Checked 1 cases" in check(case | {"outputs": {"item": [[4], [2]]}})
    with pytest.raises(ModelError, match="is off by 1"):
        check(case | {"outputs": {"item": [[4], [3]]}})


def test_the_summary_says_what_went_unchecked(check):
    others = {name: [0.2] for name in ("age", "up", "time")}
    raw = check({"inputs": {"user": [30], **others}, "outputs": {"user": [[2]]}})
    assert "All match" in raw and "Not checked" not in raw
    as_ids = {"user": [1], "item": [0], "age": [0], "up": [0], "time": [0]}
    printed = check({"inputs": as_ids, "outputs": {"user": [[2]]}})
    assert "All match" not in printed and "Not checked: the vocabulary of 'user'" in printed
    printed = check({"inputs": others, "outputs": {"age": [[2]]}})
    assert "Not checked: the vocabulary of 'user'." in printed


@pytest.mark.parametrize("scale", [5e-5, -1e-7, 1e-12, 1, 1e6])
def test_the_tolerance_follows_the_outputs_scale(check, scale):
    case = {"inputs": {"item": [0, 3]}}
    assert check(case | {"outputs": {"item": [scale * 1.00001, scale * 4]}}, scale=scale)
    with pytest.raises(ModelError, match="nothing was written"):
        check(case | {"outputs": {"item": [scale * 1.02, scale * 4]}}, scale=scale)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.t = nn.Embedding.from_pretrained(torch.tensor([[-10.0], [1e-7], [3], [2]]))

    def forward(self, item):
        return {"probability": self.t(item).sigmoid(), "logit": self.t(item)}


def test_a_rare_click_beside_common_ones_is_checked_but_a_logit_near_zero_may_round(tmp_path):
    ids, batch = torch.arange(4), ({0: torch.export.Dim.AUTO},)
    torch.export.save(
        torch.export.export(Heads(), (ids,), dynamic_shapes=batch), tmp_path / "m.pt2"
    )

    def check(inputs, **outputs):
        case = {"inputs": {"item": inputs}, "outputs": outputs}
        (tmp_path / "cases.json").write_text(json.dumps({"cases": [case]}))
        import_checkpoint(tmp_path / "m.pt2", tmp_path / "m", check=tmp_path / "cases.json")

    check([1], logit=[3e-7])
    clicks = Heads()(ids)["probability"].flatten()
    with pytest.raises(ModelError, match="'probability' is off"):
        check(ids.tolist(), probability=(clicks * torch.tensor([2, 1, 1, 1])).tolist())


def test_a_masked_probability_loosens_the_check_of_no_other():
    expected = torch.tensor([5e-5, 0, 0.5, 0.6])
    assert 2e-4 * scales(expected, expected)[0] < 5e-6


def test_buckets_are_pytorchs_however_an_fp32_value_arrives(check, tmp_path):
    check({"inputs": {"item": [0]}, "outputs": {"item": [1]}})
    edges = torch.tensor([0.1, 0.3])
    values = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1)])
    shortest = [float(str(value)) for value in values.numpy()]
    model = embserve.load(tmp_path / "m")
    with InProcess(tmp_path / "m") as server:

        def predict(name, numbers):
            reply = server.predict("m", {"instances": [{name: number} for number in numbers]})
            return [row[name] for row in reply.json()["predictions"]]

        for name, right in ("age", False), ("up", True):
            expected = (torch.bucketize(values, edges, right=right) + 1).tolist()
            for numbers in values.tolist(), shortest:
                assert predict(name, numbers) == expected
                assert server.infer("m", {name: numbers}).outputs[name][:, 0].tolist() == expected
            for given in values, values.double(), values.tolist(), shortest:
                assert model.infer({name: given})[name][:, 0].tolist() == expected
        assert predict("time", [1700000001, 1700000002]) == [1, 2]
    assert model.infer({"age": np.array([0.1, np.nextafter(0.1, 1)])})["age"].tolist() == [[1], [2]]


def test_a_running_import_is_known_by_a_lock_that_nfs_shares(tmp_path, monkeypatch):
    flock, out = fcntl.flock, tmp_path / "m"

    def as_on_nfs(file, operation):
        assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    (abandoned := out / ".importing-old").mkdir(parents=True)
    with draft_in(out, 0) as running:
        for holder in running.parent, abandoned:
            os.utime(holder, (0, 0))
        with draft_in(out, 0):
            assert running.exists() and not abandoned.exists()


class Uplift(nn.Module):
    def __init__(self):
        super().__init__()
        self.t, self.head = nn.Embedding(50, 8), nn.Sequential(nn.Linear(8, 9), nn.Linear(9, 1))

    def forward(self, item):
        logit = self.head(self.t(item))
        return (0.1 * logit).sigmoid() - (0.11 * logit).sigmoid()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_small_difference_of_large_values_may_round(tmp_path, dtype):
    torch.manual_seed(1)
    assert embserve.save(Uplift().to(dtype), tmp_path / "m", torch.arange(50)).name == "1"
