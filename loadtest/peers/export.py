"""Writes a deployment as the files that `engines` reads."""

import copy
import json
import logging
import warnings
from collections.abc import Collection
from itertools import groupby
from pathlib import Path

import torch
from torch import nn

from loadtest.workloads.deployments import Deployment


class _Whole(nn.Module):
    """The whole model for ONNX Runtime, with one gather for each run of equally long bags.

    The table is an input, so that ONNX Runtime reads it in place from NumPy's huge pages.
    """

    def __init__(self, deployment: Deployment) -> None:
        super().__init__()
        self.dense_half = deployment.dense_half
        self.runs = [(len(list(run)), length) for length, run in groupby(deployment.lengths)]
        starts = torch.arange(len(deployment.lengths)) * len(deployment.tables[0])
        self.starts = nn.Buffer(starts.repeat_interleave(torch.tensor(deployment.lengths)).int())

    def forward(self, dense: torch.Tensor, ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
        parts = (ids + self.starts).split([count * length for count, length in self.runs], dim=1)
        pooled = [
            nn.functional.embedding(part, table)
            if length == 1
            else nn.functional.embedding(part.reshape(-1, count, length), table).sum(2)
            for part, (count, length) in zip(parts, self.runs, strict=True)
        ]
        return self.dense_half(dense, torch.cat(pooled, dim=1))


def write(deployment: Deployment, scratch: Path) -> Path:
    folder, tables = scratch / "peers" / deployment.name, deployment.tables
    folder.mkdir(parents=True)
    table, table_file = torch.cat(tables), folder.parent / f"{deployment.stored.name}.tables"
    if not table_file.exists():
        table.numpy().tofile(table_file)
    (sample,) = deployment.samples(batch=2, count=1)
    whole = sample.repeated()
    spec = {
        "tables": str(table_file),
        "rows": len(tables[0]),
        "dim": table.shape[1],
        "dense": whole.dense.shape[1],
        "lengths": deployment.lengths,
        "top_k": deployment.top_k,
    }
    (folder / "spec.json").write_text(json.dumps(spec))

    without_tables = {id(weight): nn.Parameter(torch.empty(0)) for weight in tables}
    torch.save(copy.deepcopy(deployment.model, without_tables), folder / "dense.pt")
    pooled, ids = torch.zeros(2, len(tables), table.shape[1]), torch.cat(whole.bags, dim=1).int()
    to_onnx(deployment.dense_half, folder / "dense.onnx", {"dense": whole.dense, "pooled": pooled})
    inputs = {"dense": whole.dense, "ids": ids, "table": table}
    to_onnx(_Whole(deployment), folder / "whole.onnx", inputs, fixed=["table"])
    return folder


def to_onnx(
    module: nn.Module, path: Path, inputs: dict[str, torch.Tensor], fixed: Collection[str] = ()
) -> None:
    """Every input but the `fixed` ones may have any number of rows."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch = torch.export.Dim("batch")
    shapes = [None if name in fixed else {0: batch} for name in inputs]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_shapes=shapes,
            verbose=False,
        )
