"""The server that teams write themselves: FastAPI, pydantic and FBGEMM. It takes its port."""

import sys

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from embserve.tables.rows import Table
from loadtest import dlrm_small, workloads


class Request(BaseModel):
    dense: list[list[float]]
    values: list[int]
    lengths: list[int]


class Reply(BaseModel):
    probability: list[float]


def main(port: int) -> None:
    torch.set_num_threads(1)
    model = dlrm_small.build()
    weights = model.embedding_bags.parameters()
    tables = workloads.as_fbgemm(
        [Table(w.view(torch.uint8), dlrm_small.DIM, "fp32") for w in weights]
    )
    app = FastAPI()

    # On one core, a coroutine is faster than FastAPI's thread pool.
    @app.post("/predict")
    async def predict(request: Request) -> Reply:
        with torch.inference_mode():
            offsets = torch.tensor([0, *request.lengths]).cumsum(0).int()
            pooled = tables(torch.tensor(request.values, dtype=torch.int32), offsets)
            pooled = pooled.view(-1, dlrm_small.TABLES, dlrm_small.DIM)
            logits = model.interact(torch.tensor(request.dense), pooled)
            return Reply(probability=logits.sigmoid().flatten().tolist())

    uvicorn.run(
        app, host="127.0.0.1", port=port, loop="uvloop", http="httptools", log_level="warning"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
