"""A plain model to train and publish, and a check of what its folder serves."""

import copy

import torch
from torch import nn

import embserve
from tests.helpers.torchrec_models import (
    assert_same,
    scores_of,
)

ROWS = 200


class Towers(nn.Module):
    def __init__(self, sparse=False, rows=ROWS, **options):
        super().__init__()
        self.users = nn.Embedding(rows, 8, sparse=sparse, **options)
        self.tags = nn.EmbeddingBag(rows, 8, sparse=sparse)
        self.top = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, user, tags):
        return self.top(torch.cat([self.users(user), self.tags(tags)], 1))


def batch(seed, rows=6):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(ROWS, (rows,), generator=random), torch.randint(
        ROWS, (rows, 3), generator=random
    )


def assert_served(model, folder):
    user, tags = torch.arange(ROWS), batch(99, ROWS)[1]
    served = embserve.load(folder).infer({"user": user, "tags": tags})
    assert_same(
        served, scores_of(copy.deepcopy(model) if type(model) is Towers else model, user, tags)
    )
