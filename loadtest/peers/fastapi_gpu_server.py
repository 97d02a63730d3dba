"""The GPU server that a team would write itself, with FastAPI, pydantic and eager PyTorch.

Its arguments are MODEL,... DEVICE PROCESSES CORES PORT. Each process copies the models.
"""

import multiprocessing
import socket
import sys
from itertools import chain
from multiprocessing.synchronize import Barrier

import numpy as np
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from loadtest.harness import wrk
from loadtest.workloads.gpu_models import MODELS, GpuModel


class Request(BaseModel):
    ids: dict[str, list[int]]
    floats: dict[str, list[float]]
    shapes: dict[str, list[int]]


class Reply(BaseModel):
    scores: list[float]


def on_device(request: Request, device: str) -> dict[str, torch.Tensor]:
    """Uploads all ids in one copy and all floats in another, which is faster than one per input."""
    tensors = {}
    for inputs, dtype in (request.ids, np.int64), (request.floats, np.float32):
        if inputs:
            joined = torch.from_numpy(np.fromiter(chain(*inputs.values()), dtype)).to(device)
            parts = joined.split([len(values) for values in inputs.values()])
            tensors |= {
                n: part.view(request.shapes[n]) for n, part in zip(inputs, parts, strict=True)
            }
    return tensors


def serve(models: dict[str, GpuModel], device: str, cores: int, port: int, ready: Barrier) -> None:
    wrk.become_server(cores)
    torch.set_grad_enabled(False)
    for model in models.values():
        model.module.to(device)
        model.eager({name: tensor.to(device) for name, tensor in model.request(2, 2).items()})
    app = FastAPI()

    # Eager PyTorch holds the GIL for most of a call, so a coroutine beats FastAPI's thread pool.
    @app.post("/v2/models/{name}/infer")
    async def predict(name: str, request: Request) -> Reply:
        with torch.inference_mode():
            return Reply(scores=models[name].eager(on_device(request, device)).flatten().tolist())

    ready.wait()
    # Connections spread more evenly over sockets that share a port than over one shared socket.
    listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
    config = uvicorn.Config(app, loop="uvloop", http="httptools", log_level="warning")
    uvicorn.Server(config).run([listener])


def main(names: list[str], device: str, processes: int, cores: int, port: int) -> None:
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    models = {name: MODELS[name]() for name in names}
    arguments = models, device, cores, port, context.Barrier(processes)
    for _ in range(processes - 1):
        context.Process(target=serve, args=arguments, daemon=True).start()
    serve(*arguments)


if __name__ == "__main__":
    main(sys.argv[1].split(","), sys.argv[2], *map(int, sys.argv[3:]))
