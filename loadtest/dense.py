"""`dlrm-small`'s dense half on one thread, against ONNX Runtime: `python -m loadtest.dense`."""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from embserve.model import folder
from embserve.model.cpu_runner import CpuRunner
from embserve.model.graph import Ref
from loadtest import dlrm_small
from loadtest.timing import describe_cpu, interleaved, print_header, print_row, require_equal
from models.dlrm import Dlrm

BATCHES = (1, 16, 128, 512)
ROUNDS = 11
Run = Callable[[], torch.Tensor]


class DenseHalf(torch.nn.Module):
    """With the interaction's triangle as one gather, which is ONNX Runtime's fastest form of it."""

    def __init__(self, model: Dlrm) -> None:
        super().__init__()
        self.bottom, self.top = model.dense_arch["model"], model.over_arch["model"]
        count = dlrm_small.TABLES + 1
        first, second = torch.triu_indices(count, count, offset=1)
        self.triangle = torch.nn.Buffer(first * count + second)

    def forward(self, dense: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        bottom = self.bottom(dense)
        vectors = torch.cat([bottom[:, None], pooled], dim=1)
        dots = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.triangle)
        return self.top(torch.cat([bottom, dots], dim=1)).sigmoid()


def onnx_runtime(half: DenseHalf, path: Path, *inputs: torch.Tensor) -> Callable[[], object]:
    """Exported for exactly this batch, which lets it plan its memory."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(half, inputs, path, input_names=["dense", "pooled"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {"dense": inputs[0].numpy(), "pooled": inputs[1].numpy()})


def embserve(runner: CpuRunner, dense: torch.Tensor, pooled: torch.Tensor) -> Run:
    """The fused program on the addresses of its inputs, as a worker runs it."""
    assert runner.dense
    (step,) = runner.dense.steps
    given = {Ref("feature", name): pooled[:, i] for i, name in enumerate(dlrm_small.NAMES)}
    given |= {Ref("input", "dense"): dense}
    inputs = [(given[ref].data_ptr(), given[ref].stride(0)) for ref in step.inputs]
    results = torch.empty(2, len(dense), 1)
    probability, outputs = results[0], [(result.data_ptr(), 1) for result in results]

    def run() -> torch.Tensor:
        step.program.run(inputs, outputs, len(probability), 1)
        return probability

    return run


def microseconds(run: Callable[[], object], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - started) * 1e6 / calls


def main(scratch: Path) -> None:
    torch.set_num_threads(1)
    model = dlrm_small.build(rows=10)
    half = DenseHalf(model).eval()
    version = folder.served_version(dlrm_small.store(model, scratch))
    runner = CpuRunner(folder.read_parts(version, folder.read_manifest(version), ()), threads=1)
    print(describe_cpu())
    print_header(["Batch", "embserve, µs", "ONNX Runtime", "torch", "Of ONNX Runtime's time"])
    for batch in BATCHES:
        inputs = (
            torch.rand(batch, dlrm_small.DENSE),
            torch.randn(batch, dlrm_small.TABLES, dlrm_small.DIM),
        )
        runs = {
            "embserve": embserve(runner, *inputs),
            "ONNX Runtime": onnx_runtime(half, scratch / "dense.onnx", *inputs),
            "torch": partial(half, *inputs),
        }
        for name, run in runs.items():
            require_equal(
                name,
                torch.as_tensor(run()[0] if "ONNX" in name else run()),
                model.interact(*inputs).sigmoid(),
                1e-5,
            )
        calls = max(10, 2000 // batch)
        times = interleaved(
            {name: partial(microseconds, run, calls) for name, run in runs.items()}, ROUNDS
        )
        print_row([batch, *times.values(), f"{times['embserve'] / times['ONNX Runtime']:.2f}x"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(Path(scratch))
