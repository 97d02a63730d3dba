"""`embserve inspect` says what runs in torch."""

import re

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from embserve.cli.main import app
from embserve.runtime.torch_share import torch_shares
from tests.helpers.models import Attender, converted, cut, parts_of, store


class PartlyInTorch(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(9, 4), nn.Linear(4, 4)

    def forward(self, ids):
        h = self.layer(self.table(ids.cumsum(1) % 9))
        return torch.atan2(h, h.sort(2).values).sum(1)


@pytest.fixture(scope="module")
def partly_in_torch():
    return cut(PartlyInTorch(), torch.ones(3, 5, dtype=torch.int64))


def test_both_stages_operations_are_listed_by_their_share(partly_in_torch):
    shares = torch_shares(parts_of(partly_in_torch))
    assert set(shares) == {("cumsum",), ("atan2",), ("sort",)}
    assert list(shares.values()) == sorted(shares.values(), reverse=True)
    assert min(shares.values()) > 0 and sum(shares.values()) < 1


def test_inspect_prints_them(partly_in_torch, tmp_path):
    def inspect(name, model):
        return CliRunner().invoke(app, ["inspect", str(store(model, tmp_path / name))]).stdout

    printed = inspect("partly", partly_in_torch)
    assert set(re.findall(r"^(\w+) +\d+%$", printed, re.MULTILINE)) == {"cumsum", "atan2", "sort"}
    assert "wholly native" not in printed
    assert "wholly native" in inspect("wholly", converted(Attender)[1])
