"""Finds a model's tables and layers in its state dict, and records which keys were used."""

import re
from collections import Counter
from collections.abc import Mapping

import torch
from torch import nn

from embserve.convert.checkpoints.key_names import is_bookkeeping
from embserve.convert.checkpoints.matrices import Matrix, Stored
from embserve.convert.checkpoints.read import StateDict
from embserve.convert.spec.schema import TableSpec
from embserve.convert.state_dict import quantized
from embserve.errors import ModelError, suggest

_TORCHREC_TABLE = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings)\.([^.]+)\.weight$")
_RESEARCH_TABLE = re.compile(r"(?:^|\.)(emb_l\.\d+)\.weight$")


class Weights:
    """A state dict whose keys are matched by suffix, so that a wrapper's prefix doesn't matter."""

    def __init__(self, state: StateDict, specs: Mapping[str, TableSpec]) -> None:
        self.state = state
        self._specs = specs
        self.used: set[str] = set()
        # These keys hold floats, or bytes that may be quantized floats.
        self.floats = dict.fromkeys(
            key
            for key, tensor in state.items()
            if (tensor.dtype.is_floating_point or quantized.is_bytes(tensor))
            and not is_bookkeeping(key)
        )
        matrices = self.matrices = [key for key in self.floats if len(state[key].shape) == 2]
        found = {k: _TORCHREC_TABLE.search(k) or _RESEARCH_TABLE.search(k) for k in matrices}
        short = {key: match[1] for key, match in found.items() if match}
        counts = Counter(short.values())
        named = {name if counts[name] == 1 else key: key for key, name in short.items()}
        # Maps each likely table's shortest name to its key. If none is found, all matrices count.
        self.tables = named or {key: key for key in matrices}
        self._names = [*self.tables, *matrices]

    def key(self, ending: str) -> str | None:
        if ending in self.state:
            return ending
        keys = [key for key in self.state if key.endswith(f".{ending}")]
        if rivals := [key for key in keys if self.state[key] is not self.state[keys[0]]]:
            raise ModelError(f"{ending!r} could be {keys[0]!r} or {rivals[0]!r} of the checkpoint")
        return keys[0] if keys else None

    def table_key(self, name: str) -> str:
        """Finds a table's key from the whole key, a TorchRec table name, or a module path."""
        known = name if name in self.state else self.tables.get(name)
        if key := known or self.key(f"{name}.weight") or self.key(name):
            return key
        raise ModelError(f"the checkpoint has no table {name!r}; {suggest(name, self._names)}")

    def table(self, name: str) -> Matrix:
        key = self.table_key(name)
        table = self._take(key)
        if len(table.shape) == 2 and quantized.is_bytes(table):
            parts = [self._take(k) for k in (f"{key}_qscale", f"{key}_qbias") if k in self.state]
            affine = (parts[0], parts[1]) if len(parts) == 2 else None
            spec = self._specs.get(name, TableSpec())
            return quantized.read_bytes(
                name, table, spec, affine, bool(_TORCHREC_TABLE.search(key))
            )
        if len(table.shape) != 2 or not table.dtype.is_floating_point:
            raise ModelError(
                f"table {name!r} must be a matrix of floats or of quantized bytes, "
                f"not {table.dtype} {list(table.shape)}"
            )
        return table

    def tensor(self, ending: str) -> torch.Tensor | None:
        """Returns a dense weight in fp32, or None if no key has this ending."""
        key = self.key(ending)
        if key is None:
            return None
        weight = self._take(key)[:].detach().float()
        if not weight.isfinite().all():
            raise ModelError(f"the weight {key!r} holds a NaN or an infinity")
        return weight

    def linear(self, path: str) -> nn.Linear | None:
        weight = self.tensor(f"{path}.weight")
        return None if weight is None else as_linear(path, weight, self.tensor(f"{path}.bias"))

    def layers(self, path: str, step: int = 1) -> list[nn.Linear]:
        """Returns the layers at `path.format(i)` for i = 0, `step`, ... Raises if there is none."""
        layers: list[nn.Linear] = []
        while layer := self.linear(path.format(step * len(layers))):
            layers.append(layer)
        if not layers:
            raise missing(f"{path.format(0)}.weight")
        return layers

    def _take(self, key: str) -> Stored:
        if self.state[key].dtype == torch.bits8:
            raise ModelError(f"{key!r} has a dtype that can't be imported: save it as floats")
        self.used.add(key)
        return self.state[key]


def as_linear(path: str, weight: torch.Tensor, bias: torch.Tensor | None) -> nn.Linear:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise ModelError(f"{path} is not a linear layer")
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


def missing(key: str) -> ModelError:
    return ModelError(
        f"the checkpoint has no {key}, so it isn't of the spec's architecture; "
        "a network of your own can be imported through torch.export"
    )
