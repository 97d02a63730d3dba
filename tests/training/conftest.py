import pytest
import torch

import embserve
from embserve import Publisher
from embserve.training import scanner
from tests.training.towers import Towers, batch


@pytest.fixture
def no_sweep(monkeypatch):
    """The sweep covers small tables whole, so it would hide a row that the tracking misses."""
    torch.manual_seed(0)
    monkeypatch.setattr(scanner, "_SWEEP_BYTES", 0)


@pytest.fixture
def saved(tmp_path):
    model = Towers(sparse=True)
    embserve.save(model, tmp_path, batch(0))
    return model, torch.optim.SGD(model.parameters(), lr=0.2), Publisher(model, tmp_path)
