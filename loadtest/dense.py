"""Compares `dlrm-small`'s dense stage with ONNX Runtime on one thread.

Run it with `python -m loadtest.dense`.
"""

import ctypes
import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from embserve import _native
from embserve.compiler.dense.compiler import DenseCompiler
from embserve.compiler.dense.precision import Precision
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
)
from loadtest.peers import runtimes
from loadtest.workloads import dlrm_small
from loadtest.workloads.dlrm_small import DenseHalf
from models.dlrm import Dlrm

BATCHES = (1, 16, 128, 512)
ROUNDS = 11
PEAK_STEPS = 5_000_000
CHECKED_ROWS = 512
# The logits' error, as a share of how much they vary from row to row.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.02, "int8": 0.06}
Run = Callable[[], Any]


def export(half: DenseHalf, path: Path, *inputs: torch.Tensor) -> Path:
    """The batch size is fixed, so that ONNX Runtime can plan its memory."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(half, inputs, path, input_names=["dense", "pooled"], verbose=False)
    return path


def onnx_runtime(path: Path, dense: torch.Tensor, pooled: torch.Tensor) -> Run:
    peer = runtimes.onnx_runtime(path)
    return partial(peer.run, peer.prepare({"dense": dense, "pooled": pooled}))


def quantized(path: Path) -> Iterator[Path]:
    """Writes the model with each setting of ONNX Runtime's dynamic quantization."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(path)
    # The quantizer transposes weights, and then stumbles over the shapes that the export noted.
    del model.graph.value_info[:]
    layers = [f"{node.name}_MatMul" for node in model.graph.node if node.op_type == "Gemm"]
    types, thin = (QuantType.QInt8, QuantType.QUInt8), [layers[0], layers[-1]]
    settings = product(types, (False, True), (False, True), ([], thin))
    for index, (weight_type, per_channel, reduce_range, excluded) in enumerate(settings):
        out = path.with_stem(f"int8-{index}")
        logging.disable(logging.WARNING)
        quantize_dynamic(
            deepcopy(model),
            out,
            ["MatMul"],
            per_channel=per_channel,
            reduce_range=reduce_range,
            weight_type=weight_type,
            nodes_to_exclude=excluded,
        )
        logging.disable(logging.NOTSET)
        yield out


def error_of(run: Run, model: Dlrm, dense: torch.Tensor, pooled: torch.Tensor) -> float:
    """Refills the inputs that `run` reads until it has answered enough rows to judge."""
    found, expected = [], []
    for _ in range(max(1, CHECKED_ROWS // len(dense))):
        expected.append(model.interact(dense.uniform_(), pooled.normal_()))
        answer = run()
        probabilities = torch.as_tensor(answer[0] if isinstance(answer, list) else answer)
        found.append(probabilities.double().logit())
    errors = torch.cat(found) - torch.cat(expected)
    return float(errors.square().mean().sqrt() / torch.cat(expected).std())


def best_int8_peer(path: Path, model: Dlrm, calls: int, *inputs: torch.Tensor) -> Run:
    """Returns the fastest setting with right answers. On AVX2, the sums of some saturate."""
    runs = {own.stem: onnx_runtime(own, *inputs) for own in quantized(path)}
    right = [name for name in runs if error_of(runs[name], model, *inputs) <= TOLERANCES["int8"]]
    times = interleaved({name: partial(microseconds, runs[name], calls) for name in right}, 3)
    return runs[min(right, key=times.__getitem__)]


def embserve(compiler: DenseCompiler, dense: torch.Tensor, pooled: torch.Tensor) -> Run:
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
    dtypes = ["fp32", *["bf16"] * _native.has_bf16_instructions(), "int8"]
    compilers = {own: DenseCompiler.of_dense_stage(parts, Precision(own)) for own in dtypes}
    at_peak, operations = peak_timer(), operations_per_row(half)

    print(f"{describe_cpu()}, {operations / at_peak(operations) / 1e3:.0f} GFLOP/s at its peak")
    if "bf16" not in compilers:
        print("bf16 is not measured: this CPU lacks the instructions")
    rivals = dict.fromkeys(dtypes, "ONNX Runtime") | {"int8": "ONNX Runtime int8"}
    print_header(
        [
            "Batch",
            *(f"embserve {dtype}, µs" for dtype in dtypes),
            *("ONNX Runtime", "ONNX Runtime int8", "torch"),
            *("Arithmetic floor", "fp32, of the peak"),
            *(f"{dtype}, against {rival}" for dtype, rival in rivals.items()),
            *("Error of int8", "Error of ONNX Runtime int8"),
        ]
    )
    for batch in BATCHES:
        inputs = (
            torch.rand(batch, dlrm_small.DENSE),
            torch.randn(batch, dlrm_small.TABLES, dlrm_small.DIM),
        )
        path, calls = export(half, scratch / "dense.onnx", *inputs), max(10, 2000 // batch)
        runs = {dtype: embserve(own, *inputs) for dtype, own in compilers.items()} | {
            "ONNX Runtime": onnx_runtime(path, *inputs),
            "ONNX Runtime int8": best_int8_peer(path, model, calls, *inputs),
            "torch": partial(half, *inputs),
        }
        errors = {name: error_of(run, model, *inputs) for name, run in runs.items()}
        for name, error in errors.items():
            if not error <= TOLERANCES.get(name.split()[-1], TOLERANCES["fp32"]):
                raise SystemExit(f"{name} gives other answers: the relative error is {error:.2g}")
        timers = {name: partial(microseconds, run, calls) for name, run in runs.items()}
        times = interleaved(timers | {"floor": partial(at_peak, batch * operations)}, ROUNDS)
        print_row(
            [
                *(batch, *times.values(), f"{times['floor'] / times['fp32']:.0%}"),
                *(f"{times[rival] / times[dtype]:.2f}x" for dtype, rival in rivals.items()),
                *(f"{errors[name]:.1%}" for name in ("int8", rivals["int8"])),
            ]
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        main(Path(scratch))
