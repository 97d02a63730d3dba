"""The whole server against FastAPI with FBGEMM, under wrk: `python -m loadtest.server`."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from loadtest import dlrm_small, wrk
from loadtest.timing import describe_cpu, interleaved, print_header, print_row, require_equal

INFER = "/v2/models/dlrm-small/infer"
ROUNDS = 3
# Their embeddings add up to 200 MB, far more than any cache holds.
DISTINCT_ROWS = 8192
CASES = (
    ("Batch 1, 32 connections, requests/s", 1, 32),
    ("Batch 1, one connection, median µs", 1, 1),
    ("Batch 128, 4 connections, requests/s", 128, 4),
)

Encode = Callable[[dict[str, torch.Tensor]], wrk.Request]


def baseline_request(inputs: dict[str, torch.Tensor]) -> wrk.Request:
    body = {name.removeprefix("sparse."): tensor.tolist() for name, tensor in inputs.items()}
    return {}, json.dumps(body).encode()


def measure(server: wrk.Server, requests: Path, connections: int) -> float:
    rate, median = server.load(requests, connections)
    return median if connections == 1 else rate


def main(scratch: Path) -> None:
    model = dlrm_small.build()
    stored = dlrm_small.store(model, scratch)
    with (
        wrk.running(["-m", "embserve", "serve", stored, "--port"], INFER) as ours,
        wrk.running(["-m", "loadtest.baseline_server"], "/predict") as baseline,
    ):
        contenders: dict[str, tuple[wrk.Server, Encode]] = {
            "embserve, JSON": (ours, partial(dlrm_small.request, binary=False)),
            "embserve, binary": (ours, partial(dlrm_small.request, binary=True)),
            "FastAPI and FBGEMM": (baseline, baseline_request),
        }
        print(describe_cpu())
        print_header(["", *contenders, "Lead, in JSON"])
        for title, batch, connections in CASES:
            inputs = [dlrm_small.random_inputs(batch) for _ in range(DISTINCT_ROWS // batch)]
            runs = {}
            for name, (server, encode) in contenders.items():
                reply = server.ask(encode(inputs[0]))
                found = torch.tensor(reply.get("probability") or reply["outputs"][0]["data"])
                require_equal(name, found, dlrm_small.probabilities(model, inputs[0])[:, 0], 1e-5)
                requests = server.write_requests(map(encode, inputs), scratch / name)
                runs[name] = partial(measure, server, requests, connections)
            figures = list(interleaved(runs, ROUNDS).values())
            lead = figures[2] / figures[0] if connections == 1 else figures[0] / figures[2]
            print_row([title, *figures, f"{lead:.1f}x"])
        tables = sum(weight.nbytes for weight in model.embedding_bags.parameters())
        beyond = ours.peak_memory() - tables
        print(f"Peak resident memory: {tables >> 20} MiB of tables + {beyond >> 20} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
