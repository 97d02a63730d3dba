"""The models of the GPU server's benchmark, each in embserve's form and in eager PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import nn

from loadtest.workloads import dlrm_small, sequence
from loadtest.workloads.sequence import Request


@dataclass(frozen=True)
class GpuModel:
    module: nn.Module
    # Returns a request for eager PyTorch, with the given numbers of users and rows.
    request: Callable[[int, int], Request]
    eager: Callable[[Request], torch.Tensor]
    store: Callable[[Path], object]  # Takes the parent of the `models` folder.
    output: str
    for_embserve: Callable[[Request], Request] = dict


class StackedDlrm(nn.Module):
    """`dlrm-small` with one `embedding_bag` for all tables, which is eager PyTorch's best form."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.table = nn.Buffer(torch.cat(list(model.embedding_bags.parameters())))
        self.starts = nn.Buffer(torch.arange(dlrm_small.TABLES)[:, None] * dlrm_small.ROWS)
        self.dense_half = dlrm_small.DenseHalf(model)

    def forward(self, request: Request) -> torch.Tensor:
        ids = request["ids"].view(-1, dlrm_small.TABLES, dlrm_small.BAG) + self.starts
        pooled = nn.functional.embedding_bag(ids.flatten(0, 1), self.table, mode="sum")
        return self.dense_half(request["dense"], pooled.view(len(ids), dlrm_small.TABLES, -1))


def _dlrm() -> GpuModel:
    def request(_: int, rows: int) -> Request:
        ids = torch.randint(dlrm_small.ROWS, (rows, dlrm_small.TABLES * dlrm_small.BAG))
        return {"dense": torch.rand(rows, dlrm_small.DENSE), "ids": ids}

    def for_embserve(request: Request) -> Request:
        bags = request["ids"].view(-1, dlrm_small.TABLES, dlrm_small.BAG).transpose(0, 1)
        lengths = torch.full(bags.shape[:2], dlrm_small.BAG).flatten()
        return {
            "dense": request["dense"],
            "sparse.values": bags.flatten(),
            "sparse.lengths": lengths,
        }

    model = dlrm_small.build()
    stacked, store = StackedDlrm(model), partial(dlrm_small.store, model)
    return GpuModel(stacked, request, stacked, store, "probability", for_embserve)


def _from_library(name: str) -> GpuModel:
    workload = sequence.build(name)
    return GpuModel(
        workload.module,
        workload.request,
        lambda request: workload(workload.for_peers(request)),
        lambda folder: workload.store(folder / "models" / name),
        "output_0",
    )


# Each function gives the same weights in every process.
MODELS = {"dlrm-small": _dlrm} | {name: partial(_from_library, name) for name in ("DIN", "SASRec")}
