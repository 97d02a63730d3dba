"""Compares the server on a GPU with eager PyTorch behind FastAPI.

Run it with `python -m loadtest.server_gpu`.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from loadtest.harness import wrk
from loadtest.harness.timing import (
    describe_cpu,
    interleaved,
    print_header,
    print_row,
    require_equal,
)
from loadtest.workloads import dlrm_small
from loadtest.workloads.gpu_models import MODELS, GpuModel
from loadtest.workloads.sequence import Request

DISTINCT_ROWS = 4096


@dataclass(frozen=True)
class Case:
    title: str
    users: int
    rows: int
    connections: int

    @property
    def measures_latency(self) -> bool:
        return self.connections == 1


CASES = (
    Case("batch 1, requests/s", 1, 1, 32),
    Case("batch 1, one connection, median µs", 1, 1, 1),
    Case("batch 128, requests/s", 128, 128, 32),
    Case("1 x 256, requests/s", 1, 256, 32),
)


@dataclass(frozen=True)
class Contender:
    server: wrk.Server
    encode: Callable[[GpuModel, Request], wrk.Request]


def for_embserve(model: GpuModel, request: Request) -> wrk.Request:
    return dlrm_small.request(model.for_embserve(request), binary=False, outputs=[model.output])


def for_fastapi(_: GpuModel, request: Request) -> wrk.Request:
    body = {"ids": {}, "floats": {}, "shapes": {}}
    for name, tensor in request.items():
        body["floats" if tensor.is_floating_point() else "ids"][name] = tensor.flatten().tolist()
        body["shapes"][name] = list(tensor.shape)
    return {}, json.dumps(body).encode()


def start(stack: ExitStack, repository: Path, options: argparse.Namespace) -> dict[str, Contender]:
    device, cores, models = options.device, options.cores, ",".join(options.models)
    command = ["-m", "embserve", "serve", repository, "--device", device, "--port"]
    ours = stack.enter_context(wrk.running(command, "", cores=cores))
    contenders = {"embserve": Contender(ours, for_embserve)}
    for name, processes in {"FastAPI": 1, f"FastAPI, {cores} processes": cores}.items():
        command = ["-m", "loadtest.peers.fastapi_gpu_server", models, device, processes, cores]
        peer = stack.enter_context(wrk.running(command, "", cores=cores))
        contenders[name] = Contender(peer, for_fastapi)
    return contenders


def measure(server: wrk.Server, file: Path, last: wrk.Request, case: Case, seconds: int) -> float:
    rate, latency = server.load(file, case.connections, seconds)
    server.ask(last)  # This waits for wrk's leftover requests, which would slow the next server.
    return latency if case.measures_latency else rate


def compare(
    name: str,
    model: GpuModel,
    case: Case,
    contenders: dict[str, Contender],
    options: argparse.Namespace,
    scratch: Path,
) -> None:
    requests = [model.request(case.users, case.rows) for _ in range(DISTINCT_ROWS // case.rows)]
    timers = {}
    for index, (column, contender) in enumerate(contenders.items()):
        server = replace(contender.server, path=f"/v2/models/{name}/infer")
        encoded = [contender.encode(model, request) for request in requests]
        # Enough answers are checked that the last ones come from a CUDA graph.
        for request, sent in zip(requests[:8], encoded, strict=False):
            reply = server.ask(sent)
            scores = reply["scores"] if "scores" in reply else reply["outputs"][0]["data"]
            require_equal(column, torch.tensor(scores), model.eager(request).flatten(), 1e-4)
        file = server.write_requests(encoded, scratch / f"requests{index}")
        timers[column] = partial(measure, server, file, encoded[0], case, options.seconds)
    ours, *peers = interleaved(timers, options.rounds).values()
    lead = min(peers) / ours if case.measures_latency else ours / max(peers)
    print_row([f"{name}, {case.title}", ours, *peers, f"{lead:.1f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--device", default="cuda", help="`cpu` tries the benchmark without a GPU")
    parser.add_argument("--cores", type=int, default=4, help="for each server; wrk takes one more")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of these")
    parser.add_argument("--seconds", type=int, default=1, help="for each server in a round")
    options = parser.parse_args()

    torch.set_num_threads(1)
    gpu = "no GPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    print(f"{gpu}, {options.cores} cores of {describe_cpu()}")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack, torch.no_grad():
        scratch, models = Path(folder), {name: MODELS[name]() for name in options.models}
        for model in models.values():
            model.store(scratch)
        contenders = start(stack, scratch / "models", options)
        print_header(["", *contenders, "Lead over the better peer"])
        for name, model in models.items():
            # The benchmark's DLRM has no inputs that belong to the user alone.
            for case in CASES[:-1] if name == "dlrm-small" else CASES:
                compare(name, model, case, contenders, options, scratch)


if __name__ == "__main__":
    main()
