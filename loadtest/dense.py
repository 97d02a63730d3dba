"""Compares `dlrm-small`'s dense stage with ONNX Runtime on one thread.

Run it with `python -m loadtest.dense`.
"""

import ctypes
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from embserve import _native
from embserve.compiler.dense.compiler import DenseCompiler
from embserve.compiler.dense.standalone import describe_feeds
from embserve.model.graph import Ref
from embserve.runtime.loader import read_parts
from embserve.storage import version_folder
from loadtest.harness.build import build_native
from loadtest.harness.timing import (
    describe_cpu,
    interleaved,
    print_header,
    print_row,
    require_equal,
)
from loadtest.workloads import dlrm_small
from loadtest.workloads.dlrm_small import DenseHalf

BATCHES = (1, 16, 128, 512)
ROUNDS = 11
PEAK_STEPS = 5_000_000


def onnx_runtime(half: DenseHalf, path: Path, *inputs: torch.Tensor) -> Callable[[], Any]:
    """Returns a call of ONNX Runtime. The batch size is fixed, so that it can plan its memory."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(half, inputs, path, input_names=["dense", "pooled"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {"dense": inputs[0].numpy(), "pooled": inputs[1].numpy()})


def embserve(
    compiler: DenseCompiler, dense: torch.Tensor, pooled: torch.Tensor
) -> Callable[[], Any]:
    """Returns a call of the native program on raw addresses. The tensors must outlive it."""
    given = {Ref("feature", name): pooled[:, i] for i, name in enumerate(dlrm_small.NAMES)}
    given |= {Ref("input", "dense"): dense}
    feeds = describe_feeds([given[ref] for ref in compiler.inputs])
    return partial(compiler.compile(compiler.usual_feeds).run, feeds, len(dense))


def microseconds(run: Callable[[], object], calls: int) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - started) * 1e6 / calls


def peak_timer() -> Callable[[int], float]:
    """Returns a function that gives the microseconds for N float operations at the core's peak."""
    target = f"peak_{_native.isa()}"
    multiply_add = ctypes.CDLL(str(build_native(target) / f"lib{target}.so")).multiply_add
    multiply_add.restype, multiply_add.argtypes = ctypes.c_int64, [ctypes.c_int64]

    def at_peak(operations: int) -> float:
        started = time.perf_counter()
        done: int = multiply_add(PEAK_STEPS)
        return (time.perf_counter() - started) * 1e6 * operations / done

    return at_peak


def operations_per_row(half: DenseHalf) -> int:
    """Counts a multiply and an add for each weight, and for each term of the dot products."""
    weights = sum(p.numel() for p in half.parameters() if p.dim() == 2)
    return 2 * (weights + len(half.triangle) * dlrm_small.DIM)


def main(scratch: Path) -> None:
    torch.set_num_threads(1)
    model = dlrm_small.build(rows=10)
    half = DenseHalf(model).eval()
    version = version_folder.served_version(dlrm_small.store(model, scratch))
    parts = read_parts(version, version_folder.read_manifest(version), ())
    compilers = {"fp32": DenseCompiler.of_dense_stage(parts)}
    if _native.has_bf16_instructions():
        compilers["bf16"] = DenseCompiler.of_dense_stage(parts, "bf16")
    at_peak, operations = peak_timer(), operations_per_row(half)

    print(f"{describe_cpu()}, {operations / at_peak(operations) / 1e3:.0f} GFLOP/s at its peak")
    if "bf16" not in compilers:
        print("bf16 is not measured: this CPU lacks the instructions")
    print_header(
        [
            "Batch",
            *(f"embserve {dtype}, µs" for dtype in compilers),
            *("ONNX Runtime", "torch", "Arithmetic floor", "fp32, of the peak"),
            *(f"{dtype}, against ONNX Runtime" for dtype in compilers),
        ]
    )
    for batch in BATCHES:
        inputs = (
            torch.rand(batch, dlrm_small.DENSE),
            torch.randn(batch, dlrm_small.TABLES, dlrm_small.DIM),
        )
        runs = {dtype: embserve(own, *inputs) for dtype, own in compilers.items()} | {
            "ONNX Runtime": onnx_runtime(half, scratch / "dense.onnx", *inputs),
            "torch": partial(half, *inputs),
        }
        for name, run in runs.items():
            require_equal(
                name,
                torch.as_tensor(run() if name == "torch" else run()[0]),
                model.interact(*inputs).sigmoid(),
                1e-2 if name == "bf16" else 1e-5,
            )
        calls = max(10, 2000 // batch)
        timers = {name: partial(microseconds, run, calls) for name, run in runs.items()}
        times = interleaved(timers | {"floor": partial(at_peak, batch * operations)}, ROUNDS)
        speedups = [f"{times['ONNX Runtime'] / times[dtype]:.2f}x" for dtype in compilers]
        print_row([batch, *times.values(), f"{times['floor'] / times['fp32']:.0%}", *speedups])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(Path(scratch))
