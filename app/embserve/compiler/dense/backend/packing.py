"""Copies weights into native memory, once for all the programs of a model."""

import torch

from embserve import _native
from embserve.compiler.dense.ir.weights import Weights
from embserve.compiler.dense.precision import DenseDtype, Precision


class Packer:
    """Any thread may use a packer, and a race only packs twice. What it returns is immutable."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.int8_layers: set[str] = set()  # The names of the weights that were packed in int8.
        self._layers: dict[object, _native.Layer] = {}
        self._tensors: dict[object, _native.Weights] = {}

    def layer(self, weights: Weights, dtype: DenseDtype) -> _native.Layer:
        if (key := (weights.key, dtype)) not in self._layers:
            matrix = weights.compute().float().contiguous()
            outputs, inputs = matrix.shape
            self._layers[key] = _native.Layer(matrix.data_ptr(), inputs, outputs, dtype)
            if dtype == "int8":
                self.int8_layers.add(weights.name)
        return self._layers[key]

    def tensor(self, weights: Weights) -> _native.Weights:
        if weights.key not in self._tensors:
            tensor = weights.compute()
            tensor = (tensor.float() if tensor.dtype == torch.bool else tensor).contiguous()
            self._tensors[weights.key] = _native.Weights(tensor.data_ptr(), tensor.nbytes)
        return self._tensors[weights.key]
