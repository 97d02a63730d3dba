"""Compares `Model.infer` with its peers on sequence and mixture models, in fp32 on one thread.

Run it with `python -m loadtest.sequence`. Set EMBSERVE_ISA=avx2 to compare on AVX2. With
`--dense-dtype`, embserve runs in a lower precision, and the peers stay in fp32.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

import embserve
from embserve import _native
from loadtest.harness.timing import (
    describe_cpu,
    interleaved,
    print_header,
    print_row,
    require_equal,
)
from loadtest.peers import runtimes
from loadtest.peers.runtimes import Runtime
from loadtest.workloads import sequence
from loadtest.workloads.sequence import Request, Workload

ROUNDS = 11
TOLERANCES = {"fp32": 1e-5, "bf16": 0.02, "int8": 0.06}
CHECKED_ROWS = 64
TURN_MICROSECONDS = 30_000
READERS = {"ONNX Runtime": runtimes.onnx_runtime, "OpenVINO": runtimes.openvino}
PEERS = [*READERS, "PyTorch"]
# These limit torch's own kernels, its matrix products, and oneDNN in both torch and OpenVINO.
AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


def microseconds(runtime: Runtime, draw: Callable[[], Request], calls: int) -> float:
    """Times calls on fresh ids. One more call first brings the weights back into the cache."""
    first, *requests = (runtime.prepare(draw()) for _ in range(calls + 1))
    run = runtime.run
    run(first)
    started = time.perf_counter()
    for request in requests:
        run(request)
    return (time.perf_counter() - started) * 1e6 / calls


def timer(runtime: Runtime, draw: Callable[[], Request]) -> Callable[[], float]:
    calls = max(1, round(TURN_MICROSECONDS / microseconds(runtime, draw, 1)))
    return partial(microseconds, runtime, draw, calls)


def measure(
    workload: Workload, model: embserve.Model, dtype: str, case: str, folder: Path
) -> dict[str, float]:
    """Returns each contender's median microseconds for a call."""
    draw = partial(workload.request, *sequence.CASES[case])

    def draw_for_peers() -> Request:
        return workload.for_peers(draw())

    ours = Runtime(dict, lambda request: model.infer(request)["output_0"])
    path = folder / f"{case.replace(' ', '')}.onnx"
    if not path.exists():
        runtimes.export(workload.module, workload.method, draw_for_peers(), path)
    peers = {name: read(path) for name, read in READERS.items()}
    peers["PyTorch"] = Runtime(dict, workload)

    repeated = draw_for_peers()
    expected = workload(repeated)
    # A single score may lie near zero, so embserve's rounding is judged over many requests.
    checked = [draw() for _ in range(max(1, CHECKED_ROWS // len(expected)))]
    wanted = torch.cat([workload(workload.for_peers(own)) for own in checked])
    require_equal("embserve", torch.cat([*map(ours.run, checked)]), wanted, TOLERANCES[dtype])
    for name, peer in peers.items():
        require_equal(name, torch.as_tensor(peer.run(peer.prepare(repeated))), expected, 1e-5)

    timers = {name: timer(peer, draw_for_peers) for name, peer in peers.items()}
    return interleaved({"embserve": timer(ours, draw), **timers}, ROUNDS)


def compare(names: list[str], kept: Path, dtype: str) -> None:
    print_header(
        ["Model", "Batch", f"embserve {dtype}, µs", *PEERS, *(f"Against {p}" for p in PEERS)]
    )
    ratios: dict[str, list[float]] = {peer: [] for peer in PEERS}
    for name in names:
        workload, folder = sequence.build(name), kept / name
        if not (folder / "model").exists():
            workload.store(folder / "model")
        model = embserve.load(folder / "model", threads=1, dense_dtype=dtype)
        for case in sequence.CASES:
            times = measure(workload, model, dtype, case, folder)
            for peer in PEERS:
                ratios[peer].append(times[peer] / times["embserve"])
            print_row([name, case, *times.values(), *(f"{ratios[p][-1]:.2f}x" for p in PEERS)])
    means = (f"{geometric_mean(ratios[peer]):.2f}x" for peer in PEERS)
    print_row(["Geometric mean", "", "", *[""] * len(PEERS), *means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=sequence.MODELS, default=[*sequence.MODELS])
    parser.add_argument(
        "--keep", type=Path, help="a folder that keeps the stored models and ONNX files for reuse"
    )
    parser.add_argument("--dense-dtype", choices=TOLERANCES, default="fp32")
    options = parser.parse_args()
    if options.dense_dtype == "bf16" and not _native.has_bf16_instructions():
        parser.error("this CPU lacks the instructions for bf16")
    on_avx2 = os.environ.get("EMBSERVE_ISA") == "avx2"
    if on_avx2 and not AVX2.items() <= os.environ.items():
        # The libraries may read these variables as they load, which they have already done.
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)

    torch.set_num_threads(1)
    print(describe_cpu())
    if on_avx2:
        print(
            "PyTorch is held to AVX2. OpenVINO is held only in its oneDNN kernels, which leaves "
            "out its linear layers. ONNX Runtime can't be held, and uses all that this CPU has."
        )
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        compare(options.models, options.keep or Path(scratch), options.dense_dtype)


if __name__ == "__main__":
    main()
