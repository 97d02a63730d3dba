"""The server that a team would write itself, with FastAPI, pydantic, FBGEMM and eager torch.

Its arguments are FOLDER ROUTE PORT.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import uvicorn
from fastapi import FastAPI
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from pydantic import BaseModel

from loadtest.peers import engines


class Request(BaseModel):
    dense: list[list[float]]
    values: list[int]
    lengths: list[int]


class Reply(BaseModel):
    probability: list[float]
    index: list[int] = []


def fbgemm(spec: engines.Spec) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", spec.rows, spec.dim, SparseType.FP32, EmbeddingLocation.HOST)] * len(spec.lengths),
        device="cpu",
        output_dtype=SparseType.FP32,
        bounds_check_mode=BoundsCheckMode.NONE,
    )
    module.initialize_weights()
    tables = torch.from_numpy(spec.table()).view(torch.uint8).split(spec.rows)
    for table, (rows, _) in zip(tables, module.split_embedding_weights(), strict=True):
        rows.copy_(table)
    return module


def main(folder: Path, route: str, port: int) -> None:
    torch.set_num_threads(1)
    spec = engines.Spec.read(folder)
    tables, model = fbgemm(spec), torch.load(folder / "dense.pt", weights_only=False)
    app = FastAPI()

    # On one core, a coroutine is faster than FastAPI's thread pool.
    @app.post(route)
    async def predict(request: Request) -> Reply:
        with torch.inference_mode():
            offsets = torch.tensor([0, *request.lengths]).cumsum(0).int()
            pooled = tables(torch.tensor(request.values, dtype=torch.int32), offsets)
            pooled = pooled.view(-1, len(spec.lengths), spec.dim)
            probability = model.interact(torch.tensor(request.dense), pooled).sigmoid().numpy()
        outputs = engines.outputs(probability, spec.top_k)
        return Reply(**{name: values.ravel().tolist() for name, values in outputs.items()})

    uvicorn.run(
        app, host="127.0.0.1", port=port, loop="uvloop", http="httptools", log_level="warning"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
