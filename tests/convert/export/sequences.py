"""Saves a function of one padded history, and compares the stored model with PyTorch."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

import embserve

ROWS, DIM, LENGTH = 30, 8, 10


class OverHistory(nn.Module):
    """Runs `body(self, ids)`, which may use a table and any other parts."""

    def __init__(self, body, table=None, **parts):
        super().__init__()
        self.body, self.table = body, table or nn.Embedding(ROWS, DIM)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, ids):
        return self.body(self, ids)


def histories(rows, length):
    """Returns ids that are padded at the end with 0. Each row has at least one real id."""
    lengths = torch.randint(1, length + 1, (rows, 1))
    return torch.randint(1, ROWS, (rows, length)) * (torch.arange(length) < lengths)


def assert_answers(model, request, expected):
    found = model.infer(request).values()
    tensors = [leaf for leaf in pytree.tree_leaves(expected) if leaf is not None]
    for own, wanted in zip(found, tensors, strict=True):
        torch.testing.assert_close(own.flatten(), wanted.flatten(), rtol=1e-4, atol=1e-4)


def assert_imports(module, folder, lengths=(1, 2, 5, LENGTH, 13)):
    """Checks the answers at each length, and that saving left the module as it was."""
    weights = {name: weight.clone() for name, weight in module.state_dict().items()}
    attributes = [set(vars(part)) for part in module.modules()]
    model = embserve.load(embserve.save(module, folder, histories(3, LENGTH)))
    torch.testing.assert_close(dict(module.state_dict()), weights, rtol=0, atol=0)
    assert [set(vars(part)) for part in module.modules()] == attributes
    assert all(part.training for part in module.modules())
    for length in lengths:
        ids = histories(5, length)
        with torch.no_grad():
            assert_answers(model, {"ids": ids}, module.eval()(ids))
    return model
