"""Compares gRPC with Triton's, and with grpcio's ceiling: `python -m loadtest.grpc_server`.

Each server gets one core, and NVIDIA's perf_analyzer sends the load from another.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import grpc
import torch

from embserve.grpc.messages import INFERENCE, Method
from embserve.model.tensors import DATATYPES
from loadtest.harness import wrk
from loadtest.harness.contest import DISTINCT_ROWS
from loadtest.harness.timing import (
    describe_cpu,
    interleaved,
    print_header,
    print_row,
    require_equal,
)
from loadtest.peers import environments, export, launch
from loadtest.peers.engines import Spec
from loadtest.workloads import deployments, dlrm_small
from loadtest.workloads.deployments import Sample

CASES = (128, 4), (1, 32)  # The rows in a request, and the calls at once.
Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Target:
    port: int
    model: str
    tensors_of: Callable[[Sample], Tensors]
    has_batch_axis: bool  # If so, perf_analyzer puts a request together from single rows.

    def answer(self, sample: Sample) -> torch.Tensor:
        method = Method(INFERENCE, "ModelInfer")
        request = method.request(model_name=self.model)
        request.outputs.add(name="probability")
        for name, tensor in self.tensors_of(sample).items():
            request.inputs.add(name=name, datatype=DATATYPES[tensor.dtype], shape=tensor.shape)
            request.raw_input_contents.append(tensor.numpy().tobytes())
        with grpc.insecure_channel(f"127.0.0.1:{self.port}") as channel:
            reply = channel.unary_unary(f"/{INFERENCE}/ModelInfer")(request.SerializeToString())
        raw = method.response.FromString(reply).raw_output_contents[0]
        return torch.frombuffer(bytearray(raw), dtype=torch.float32)

    def write(self, samples: Sequence[Sample], file: Path) -> Path:
        steps = list(map(self.tensors_of, samples))
        if self.has_batch_axis:
            rows = range(len(samples[0].dense))
            steps = [{name: t[row] for name, t in step.items()} for step in steps for row in rows]
        data = [
            {name: {"content": t.flatten().tolist(), "shape": t.shape} for name, t in step.items()}
            for step in steps
        ]
        file.write_text(json.dumps({"data": data}))
        return file

    def rate(self, file: Path, batch: int, calls: int) -> float:
        tool = shutil.which("perf_analyzer") or sys.exit("this benchmark needs perf_analyzer")
        rows = batch if self.has_batch_axis else 1
        flags = f"-i grpc -u 127.0.0.1:{self.port} -m {self.model} -b {rows} --async"
        flags += f" --concurrency-range {calls} --max-threads 1 -p 800 -s 999 --input-data {file}"
        printed = subprocess.check_output(
            [tool, *flags.split()], text=True, preexec_fn=wrk.become_client
        )
        return float(re.findall(r"Throughput: ([\d.]+) infer/sec", printed)[0]) / rows


def for_embserve(sample: Sample) -> Tensors:
    """perf_analyzer sends only what the metadata lists: each feature's flat ids and lengths."""
    tensors = {"dense": sample.dense}
    for name, bag in zip(dlrm_small.NAMES, sample.bags, strict=True):
        tensors |= {name: bag.flatten(), f"{name}.lengths": torch.full([len(bag)], bag.shape[1])}
    return tensors


def main(scratch: Path, rounds: int) -> None:
    model, python = (
        deployments.small(scratch, None),
        environments.prepare(environments.USUAL_HOME, "triton"),
    )
    with ExitStack() as stack:
        ours = Target(wrk.free_port(), model.stored.name, for_embserve, has_batch_axis=False)
        command = ["-m", "embserve", "serve", model.stored, "--grpc-port", ours.port, "--port"]
        stack.enter_context(wrk.running(command, ""))
        command = [sys.executable, "-m", "loadtest.peers.grpcio_ceiling", f"127.0.0.1:{ours.port}"]
        bare = replace(ours, port=stack.enter_context(wrk.launched(command, "")).port)
        port, spec = wrk.free_port(), Spec.read(export.write(model, scratch))
        tritons = {
            own.setting.rpartition(",")[0]: Target(port, own.target.model, Sample.rectangular, True)
            for own in launch.triton(stack, python, spec, port)
        }
        print(f"{describe_cpu()}, grpcio {grpc.__version__}")
        print_header(
            ["Requests/s", "embserve", "Triton", "Lead", "grpcio alone", "Triton's setting"]
        )
        for batch, calls in CASES:
            samples = list(model.samples(batch, DISTINCT_ROWS // batch))
            targets, timers = {"embserve": ours, **tritons}, {}
            for name, target in targets.items():
                expected = model.probabilities(samples[0])
                require_equal(name, target.answer(samples[0]), expected, 1e-5)
            for place, (name, target) in enumerate((targets | {"bare": bare}).items()):
                file = target.write(samples, scratch / f"data-{place}.json")
                timers[name] = partial(target.rate, file, batch, calls)
            # Triton's two best settings go on, so that one unlucky trial can't weaken it.
            finalists = sorted(tritons, key=lambda name: -timers[name]())[:2]
            rates = interleaved({n: timers[n] for n in ("embserve", "bare", *finalists)}, rounds)
            best = max(finalists, key=rates.__getitem__)
            lead = f"{rates['embserve'] / rates[best]:.2f}x"
            title = f"Batch {batch}, {calls} calls at once"
            print_row([title, rates["embserve"], rates[best], lead, rates["bare"], best])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        main(Path(folder), parser.parse_args().rounds)
