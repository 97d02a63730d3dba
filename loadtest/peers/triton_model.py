"""A model for Triton's Python backend. Its configuration names the folder and the engine."""

# The backend defines its classes only after it imports this module, so annotations must be lazy.
from __future__ import annotations

import json
from pathlib import Path

import triton_python_backend_utils as triton

from loadtest.peers import engines


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._spec = engines.Spec.read(Path(parameters["folder"]["string_value"]))
        self._engine = engines.ENGINES[parameters["engine"]["string_value"]](self._spec)

    def execute(self, requests: list[triton.InferenceRequest]) -> list[triton.InferenceResponse]:
        find = triton.get_input_tensor_by_name
        inputs = [(find(r, "dense").as_numpy(), find(r, "ids").as_numpy()) for r in requests]
        return [
            triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()])
            for outputs in engines.answer(self._engine, self._spec, inputs)
        ]
