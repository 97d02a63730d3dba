"""Five sequence and mixture models, from torch-rechub's and RecBole's own classes."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models import multi_task, ranking

import embserve
from loadtest.workloads.weights import randomize

ROWS, DIM, HISTORY = 20_000, 64, 50
USER_FIELDS = [f"user_{index}" for index in range(8)]
ITEM_FIELDS = [f"item_{index}" for index in range(8)]
MLP = {"dims": [256, 128]}
# Each case gives the number of users and the number of rows in a request.
CASES = {"1": (1, 1), "128": (128, 128), "1 x 256": (1, 256)}

Request = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    module: nn.Module
    request: Callable[[int, int], Request]
    method: str = "forward"
    # Whether the model's own code broadcasts one user's row over the candidates.
    broadcasts: bool = False

    def __call__(self, request: Request) -> torch.Tensor:
        return getattr(self.module, self.method)(request)

    def for_peers(self, request: Request) -> Request:
        """Repeats the user's row for each candidate, unless the model broadcasts it."""
        if self.broadcasts:
            return request
        rows = max(map(len, request.values()))
        return {n: t.expand(rows, *t.shape[1:]).contiguous() for n, t in request.items()}

    def store(self, folder: Path) -> Path:
        entry = self.module if self.method == "forward" else getattr(self.module, self.method)
        return embserve.save(entry, folder, example_inputs=(self.request(4, 4),))


def din() -> Workload:
    """The first item field is the candidate, and the history holds ids of the same table."""
    candidate, *others = _features(ITEM_FIELDS)
    history = SequenceFeature("history", ROWS, DIM, "concat", candidate.name, padding_idx=0)
    fields = _features(USER_FIELDS) + others
    module = ranking.DIN(fields, [history], [candidate], MLP, {"dims": [80, 40]})
    return Workload(module, lambda users, rows: _fields(users, rows) | {"history": _history(users)})


def sasrec() -> Workload:
    from recbole.config import Config
    from recbole.model.sequential_recommender import SASRec

    # RecBole's Config reads the command line, hides GPUs, and sets aliases that NumPy 2 refuses.
    with (
        mock.patch("sys.argv", [""]),
        mock.patch.dict(os.environ),
        mock.patch.object(Config, "compatibility_settings"),
    ):
        config = Config(SASRec, "random", None, {"gpu_id": "", "train_neg_sample_args": None})
    assert (config["hidden_size"], config["MAX_ITEM_LIST_LENGTH"]) == (DIM, HISTORY)

    def request(users: int, rows: int) -> Request:
        history = _history(users)
        return {"item_id_list": history, "item_length": (history > 0).sum(1), "item_id": _ids(rows)}

    module = SASRec(config, SimpleNamespace(num=lambda field: ROWS))
    return Workload(module, request, "predict", broadcasts=True)


def autoint() -> Workload:
    fields = _features(USER_FIELDS + ITEM_FIELDS)
    return Workload(ranking.AutoInt(fields, [], num_layers=3, num_heads=2, mlp_params=MLP), _fields)


def mmoe() -> Workload:
    """The experts are MLPs of 256-128, and each task's tower has one hidden layer of 64."""
    fields, tasks = _features(USER_FIELDS + ITEM_FIELDS), ["classification"] * 2
    return Workload(multi_task.MMOE(fields, tasks, 4, MLP, [{"dims": [64]}] * 2), _fields)


def dcn_v2() -> Workload:
    fields = _features(USER_FIELDS + ITEM_FIELDS)
    return Workload(ranking.DCNv2(fields, 3, MLP, use_low_rank_mixture=False), _fields)


MODELS = {"DIN": din, "SASRec": sasrec, "AutoInt": autoint, "MMoE": mmoe, "DCNv2": dcn_v2}


def build(name: str) -> Workload:
    """Returns the same weights every time, so that a stored model can be used again."""
    torch.manual_seed(0)
    workload = MODELS[name]()
    randomize(workload.module)
    return workload


def _features(names: list[str]) -> list[SparseFeature]:
    return [SparseFeature(name, ROWS, DIM) for name in names]


def _ids(*shape: int) -> torch.Tensor:
    return torch.randint(1, ROWS, shape)


def _fields(users: int, rows: int) -> Request:
    return {name: _ids(users) for name in USER_FIELDS} | {name: _ids(rows) for name in ITEM_FIELDS}


def _history(users: int) -> torch.Tensor:
    """Draws each length uniformly from 1 to HISTORY, and pads on the right with id 0."""
    lengths = torch.randint(1, HISTORY + 1, (users, 1))
    return _ids(users, HISTORY) * (torch.arange(HISTORY) < lengths)
