"""Runs an ONNX file in ONNX Runtime or OpenVINO, in this process and on one thread."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

Request = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Runtime:
    # Converts a request to the runtime's own types. The benchmark doesn't time this step.
    prepare: Callable[[Request], Any]
    run: Callable[[Any], np.ndarray | torch.Tensor]


class _Positional(nn.Module):
    """Takes a request's tensors by position, as the ONNX exporter needs."""

    def __init__(self, module: nn.Module, method: str, names: list[str]) -> None:
        super().__init__()
        self.module, self.method, self.names = module, method, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return getattr(self.module, self.method)(dict(zip(self.names, tensors, strict=True)))


def export(module: nn.Module, method: str, request: Request, path: Path) -> None:
    """Fixes every shape to the request's, so that a runtime can fold shapes and plan its memory."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Positional(module, method, list(request)).eval(),
            tuple(request.values()),
            path,
            input_names=list(request),
            external_data=False,
            verbose=False,
        )


def onnx_runtime(path: Path) -> Runtime:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs = [output.name for output in session.get_outputs()]
    return Runtime(
        lambda request: {name: tensor.numpy() for name, tensor in request.items()},
        lambda arrays: session.run(outputs, arrays)[0],
    )


def openvino(path: Path) -> Runtime:
    # OpenVINO's converter reports usage, and the package imports it unless that import fails.
    sys.modules["openvino.tools.ovc"] = None
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": 1,
        # Pinning would move this thread, which the other contenders share, to another core.
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    call = compiled.create_infer_request()
    names = [port.any_name for port in compiled.inputs]
    buffers = [tensor.data for tensor in call.input_tensors]
    output = call.get_output_tensor().data

    # Filling the request's own buffers is faster than passing arrays to `infer`.
    def run(arrays: list[np.ndarray]) -> np.ndarray:
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer[...] = array
        call.infer(share_outputs=True)
        return output

    return Runtime(lambda request: [request[name].numpy() for name in names], run)
