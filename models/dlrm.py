"""A DLRM in plain PyTorch for the recipes here. Its state dict has the keys that TorchRec's has."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn


@dataclass(frozen=True)
class Bags:
    """Any number of ids in each row, padded with -1."""

    padded: torch.Tensor

    def __getitem__(self, rows: torch.Tensor | slice) -> "Bags":
        return Bags(self.padded[rows])

    def sometimes_unknown(self) -> "Bags":
        """Turns one id in twenty into 0, so that row 0 learns to stand for any."""
        return Bags(self.padded * (torch.rand(self.padded.shape) >= 0.05))

    @property
    def values(self) -> torch.Tensor:
        return self.padded[self.padded >= 0]

    @property
    def lengths(self) -> torch.Tensor:
        return (self.padded >= 0).sum(dim=1)


class _Perceptron(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self._linear = nn.Linear(inputs, outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self._linear(x))


class _Mlp(nn.Module):
    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self._mlp = nn.Sequential(*(_Perceptron(*pair) for pair in pairwise(sizes)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self._mlp(x)
        return result


class Dlrm(nn.Module):
    def __init__(
        self, tables: Mapping[str, tuple[int, str]], bottom: Sequence[int], top: Sequence[int]
    ) -> None:
        """`tables` gives each feature's rows and pooling; `bottom` ends in the tables' width."""
        super().__init__()
        dim, count = bottom[-1], len(tables)
        self.embedding_bags = nn.ModuleDict(
            {name: nn.EmbeddingBag(rows, dim, mode=mode) for name, (rows, mode) in tables.items()}
        )
        for weight in self.embedding_bags.parameters():
            nn.init.normal_(weight, std=0.05)
        self.dense_arch = nn.ModuleDict({"model": _Mlp(bottom)})
        hidden = _Mlp([dim + count * (count + 1) // 2, *top])
        self.over_arch = nn.ModuleDict({"model": nn.Sequential(hidden, nn.Linear(top[-1], 1))})

    def forward(self, dense: torch.Tensor, sparse: Mapping[str, Bags]) -> torch.Tensor:
        """Logits of shape [rows, 1]."""
        pooled = []
        for name, table in self.embedding_bags.items():
            lengths = sparse[name].lengths
            pooled.append(table(sparse[name].values, lengths.cumsum(0) - lengths))
        return self.interact(dense, torch.stack(pooled, dim=1))

    def interact(self, dense: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        """The dense half, on embeddings of shape [rows, features, width]."""
        bottom = self.dense_arch["model"](dense)
        vectors = torch.cat([bottom.unsqueeze(1), pooled], dim=1)
        count = len(self.embedding_bags) + 1
        first, second = torch.triu_indices(count, count, offset=1)
        dots = torch.bmm(vectors, vectors.transpose(1, 2))[:, first, second]
        logits: torch.Tensor = self.over_arch["model"](torch.cat([bottom, dots], dim=1))
        return logits

    def fit(
        self, dense: torch.Tensor, sparse: Mapping[str, Bags], labels: torch.Tensor, epochs: int
    ) -> None:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3, weight_decay=0.05)
        for _ in range(epochs):
            for rows in torch.randperm(len(labels)).split(256):
                logits = self(dense[rows], {name: bags[rows] for name, bags in sparse.items()})
                loss = nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels[rows])
                optimizer.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                optimizer.step()

    def import_into(
        self, out: Path, spec: Path, vocabularies: Mapping[str, Iterable[object]]
    ) -> None:
        """Saves what a training job would, and runs `embserve import` on it."""
        with tempfile.TemporaryDirectory() as name:
            job = Path(name)
            torch.save(self.state_dict(), job / "model.pt")
            for file, entries in vocabularies.items():
                (job / file).write_text("".join(f"{entry}\n" for entry in entries), "utf-8")
            command = ["import", job / "model.pt", "--spec", shutil.copy(spec, job), "--out", out]
            subprocess.run([sys.executable, "-m", "embserve", *command], check=True)
