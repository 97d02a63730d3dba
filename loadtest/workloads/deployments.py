"""The models that servers are compared on, and their requests in each server's form."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

import embserve
from loadtest.harness import wrk
from loadtest.workloads import dlrm_small, dlrm_v2, lookups
from models.dlrm import Dlrm

_HISTORY, _USER_FEATURES, _TOP_K = 100, 13, 10
(_MULTIHOT,) = (shape.lengths for shape in lookups.SHAPES if shape.name == "multihot")


@dataclass(frozen=True)
class Sample:
    """One request. A tensor that has only one row is shared by all the request's rows."""

    dense: torch.Tensor
    bags: list[torch.Tensor]  # [rows, ids] for each feature.
    top_k: int | None

    def repeated(self) -> "Sample":
        rows = max(map(len, self.bags))
        bags = [bag.expand(rows, -1) for bag in self.bags]
        return replace(self, dense=self.dense.expand(rows, -1).contiguous(), bags=bags)

    def for_embserve(self, binary: bool) -> wrk.Request:
        if len(self.dense) < max(map(len, self.bags)):
            sparse = dict(zip(dlrm_small.NAMES, self.bags, strict=True))
        else:
            sparse = {f"sparse.{name}": tensor for name, tensor in self._jagged().items()}
        ranking = {"parameters": {"top_k": self.top_k}} if self.top_k else {}
        return dlrm_small.request({"dense": self.dense} | sparse, binary, **ranking)

    def for_triton(self, binary: bool) -> wrk.Request:
        outputs = ["probability", "index"] if self.top_k else ["probability"]
        return dlrm_small.request(self.rectangular(), binary, outputs)

    def for_mosec(self) -> wrk.Request:
        return _plain_json({name: part.flatten() for name, part in self.rectangular().items()})

    def for_fastapi(self) -> wrk.Request:
        whole = self.repeated()
        return _plain_json({"dense": whole.dense} | whole._jagged())

    def _jagged(self) -> dict[str, torch.Tensor]:
        lengths = torch.tensor([bag.shape[1] for bag in self.bags])
        values = torch.cat([bag.flatten() for bag in self.bags])
        return {"values": values, "lengths": lengths.repeat_interleave(len(self.dense))}

    def rectangular(self) -> dict[str, torch.Tensor]:
        """Returns the smallest inputs for a peer, which knows the bags' lengths in advance."""
        whole = self.repeated()
        return {"dense": whole.dense, "ids": torch.cat(whole.bags, dim=1).int()}


@dataclass(frozen=True)
class Deployment:
    name: str
    model: Dlrm | dlrm_v2.DlrmV2
    dense_half: torch.nn.Module  # The dense stage, in the form that ONNX Runtime runs fastest.
    stored: Path  # The folder of the imported embserve model.
    lengths: tuple[int, ...]
    top_k: int | None = None
    shared_features: int = 0

    @property
    def tables(self) -> list[torch.Tensor]:
        return list(self.model.embedding_bags.parameters())

    def samples(self, batch: int, count: int) -> Iterator[Sample]:
        user_rows, ids = 1 if self.shared_features else batch, len(self.tables[0])
        for _ in range(count):
            bags = [
                torch.randint(ids, (user_rows if index < self.shared_features else batch, length))
                for index, length in enumerate(self.lengths)
            ]
            yield Sample(torch.rand(user_rows, dlrm_small.DENSE), bags, self.top_k)

    def probabilities(self, sample: Sample) -> torch.Tensor:
        """Returns the correct answer for every row, computed by plain PyTorch."""
        whole = sample.repeated()
        pooled = [table[bag].sum(1) for table, bag in zip(self.tables, whole.bags, strict=True)]
        return self.model.interact(whole.dense, torch.stack(pooled, dim=1)).sigmoid()[:, 0]


def small(scratch: Path, rows: int | None) -> Deployment:
    model = dlrm_small.build(rows or dlrm_small.ROWS)
    stored, lengths = dlrm_small.store(model, scratch), (dlrm_small.BAG,) * dlrm_small.TABLES
    return Deployment("dlrm-small", model, dlrm_small.DenseHalf(model), stored, lengths)


def ranking(plain: Deployment) -> Deployment:
    lengths = _HISTORY, *plain.lengths[1:]
    return replace(
        plain, name="ranking", lengths=lengths, top_k=_TOP_K, shared_features=_USER_FEATURES
    )


def v2(scratch: Path, rows: int | None) -> Deployment:
    model, stored = dlrm_v2.DlrmV2(rows or dlrm_v2.ROWS), scratch / "models" / "dlrm-v2"
    deployment = Deployment("dlrm-v2", model, dlrm_v2.DenseHalf(model), stored, _MULTIHOT)
    (sample,) = deployment.samples(batch=4, count=1)
    # torch.export treats a length of 1 as fixed, so the example's bags need at least two ids.
    bags = (bag.repeat(1, 2) for bag in sample.bags)
    sparse = dict(zip(model.embedding_bags, bags, strict=True))
    embserve.save(model, stored, example_inputs=(sample.dense, sparse))
    return deployment


def _plain_json(tensors: dict[str, torch.Tensor]) -> wrk.Request:
    return {}, json.dumps({name: tensor.tolist() for name, tensor in tensors.items()}).encode()
