"""`dlrm-small`, the model that the dense and server benchmarks run, with random weights."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from embserve.convert.importer import import_checkpoint
from embserve.model.tensors import DATATYPES
from models.dlrm import Dlrm

DENSE, TABLES, ROWS, DIM, BAG = 13, 26, 100_000, 64, 4
NAMES = [f"f{index}" for index in range(TABLES)]
INFER = "/v2/models/dlrm-small/infer"


def build(rows: int = ROWS) -> Dlrm:
    torch.manual_seed(0)
    model = Dlrm(dict.fromkeys(NAMES, (rows, "sum")), bottom=[DENSE, 512, 256, DIM], top=[512, 256])
    return model.eval().requires_grad_(False)


def store(model: Dlrm, folder: Path) -> Path:
    """Imports the model from a checkpoint, as a user would. Returns the model's folder."""
    checkpoint, spec = folder / "checkpoint.pt", folder / "spec.toml"
    torch.save(model.state_dict(), checkpoint)
    features = (
        f'[[features]]\nname = "{n}"\ntable = "{n}"\npooling = "sum"\n'
        for n in model.embedding_bags
    )
    spec.write_text('architecture = "dlrm"\n' + "".join(features))
    return import_checkpoint(checkpoint, folder / "models" / "dlrm-small", spec).version.parent


def random_inputs(batch: int) -> dict[str, torch.Tensor]:
    return {
        "dense": torch.rand(batch, DENSE),
        "sparse.values": torch.randint(ROWS, (TABLES * batch * BAG,)),
        "sparse.lengths": torch.full((TABLES * batch,), BAG),
    }


def request(
    inputs: dict[str, torch.Tensor],
    binary: bool,
    outputs: Sequence[str] = ("probability",),
    **more: object,
) -> tuple[dict[str, int], bytes]:
    """Returns the headers and body of a request in the Open Inference Protocol."""
    described = [
        {
            "name": name,
            "datatype": DATATYPES[tensor.dtype],
            "shape": list(tensor.shape),
        }
        | (
            {"parameters": {"binary_data_size": tensor.nbytes}}
            if binary
            else {"data": tensor.flatten().tolist()}
        )
        for name, tensor in inputs.items()
    ]
    text = json.dumps(
        {"inputs": described, "outputs": [{"name": n} for n in outputs], **more}
    ).encode()
    if not binary:
        return {}, text
    tensors = b"".join(tensor.numpy().tobytes() for tensor in inputs.values())
    return {"Inference-Header-Content-Length": len(text)}, text + tensors


class DenseHalf(torch.nn.Module):
    """The model without its tables. One gather takes the interaction's triangle, because that is
    the form that ONNX Runtime runs fastest."""

    def __init__(self, model: Dlrm) -> None:
        super().__init__()
        self.bottom, self.top = model.dense_arch["model"], model.over_arch["model"]
        count = TABLES + 1
        first, second = torch.triu_indices(count, count, offset=1)
        self.triangle = torch.nn.Buffer(first * count + second)

    def forward(self, dense: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom[:, None], pooled], dim=1)
        dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.triangle)
        return self.top(torch.cat([bottom, dots], dim=1)).sigmoid()
