"""The architectures whose state dicts can be imported. Only this file knows any by name."""

import logging
import re
from collections.abc import Callable, Sequence

import torch
from torch import nn

from embserve.convert.checkpoint import StateDict
from embserve.convert.converted import Converted
from embserve.convert.exported import export, lower
from embserve.convert.spec import FeatureSpec, Spec
from embserve.errors import ModelError, suggest
from embserve.model.graph import Graph, Ref, Stage
from embserve.model.manifest import Feature, Input, Manifest, Output, Score, TableInfo
from embserve.tables.rows import row_type_of

_log = logging.getLogger("embserve.import")
_TABLE_KEY = re.compile(r"(?:^|\.)(?:embedding_bags|embeddings)\.([^.]+)\.weight$")


class _Weights:
    """A state dict, found by the ends of its keys, so that any wrapper's prefix is fine."""

    def __init__(self, state: StateDict) -> None:
        self._state = state
        self.unused = dict.fromkeys(state)

    def find(self, ending: str) -> torch.Tensor | None:
        keys = [key for key in self._state if key == ending or key.endswith(f".{ending}")]
        if len(keys) > 1:
            raise ModelError(f"the checkpoint holds both {keys[0]!r} and {keys[1]!r}: keep one")
        return self._take(keys[0]) if keys else None

    def table(self, name: str) -> torch.Tensor:
        """By its name in a TorchRec collection, by its module's path, or by its whole key."""
        keys = {key.removesuffix(".weight"): key for key, t in self._state.items() if t.dim() == 2}
        keys |= {found[1]: key for key in self._state if (found := _TABLE_KEY.search(key))}
        key = name if name in self._state else keys.get(name)
        if key is None:
            hint = suggest(name, table_names(self._state) or keys)
            raise ModelError(f"the checkpoint has no table {name!r}; {hint}")
        weight = self._take(key)
        if weight.dim() != 2 or not weight.is_floating_point():
            raise ModelError(
                f"table {name!r} must be a float matrix, not {weight.dtype} {list(weight.shape)}"
            )
        return weight

    def linear(self, path: str) -> nn.Linear | None:
        weight, bias = self.find(f"{path}.weight"), self.find(f"{path}.bias")
        if weight is None:
            return None
        if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise ModelError(f"{path} is not a linear layer")
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.float())
        if bias is not None:
            layer.bias = nn.Parameter(bias.float())
        return layer

    def perceptrons(self, path: str) -> list[nn.Linear]:
        """The layers of a TorchRec MLP."""
        layers: list[nn.Linear] = []
        while layer := self.linear(f"{path}._mlp.{len(layers)}._linear"):
            layers.append(layer)
        if not layers:
            raise ModelError(
                f"the checkpoint has no {path}._mlp.0._linear.weight, so it isn't of this "
                "architecture; a network of your own can be imported through torch.export"
            )
        return layers

    def _take(self, key: str) -> torch.Tensor:
        self.unused.pop(key, None)
        return self._state[key]


class _Dlrm(nn.Module):
    """The dense half of TorchRec's DLRM."""

    def __init__(
        self, bottom: Sequence[nn.Linear], top: Sequence[nn.Linear], last: nn.Linear
    ) -> None:
        super().__init__()
        self.bottom, self.top, self.last = nn.ModuleList(bottom), nn.ModuleList(top), last

    def forward(self, dense: torch.Tensor, pooled: list[torch.Tensor]) -> list[torch.Tensor]:
        for layer in self.bottom:
            dense = layer(dense).relu()
        vectors = torch.stack([dense, *pooled], dim=1)
        first, second = torch.triu_indices(len(pooled) + 1, len(pooled) + 1, offset=1)
        dots = torch.bmm(vectors, vectors.transpose(1, 2))[:, first, second]
        hidden = torch.cat([dense, dots], dim=1)
        for layer in self.top:
            hidden = layer(hidden).relu()
        logit = self.last(hidden)
        return [logit.sigmoid(), logit]


def table_names(state: StateDict) -> list[str]:
    return [found[1] for key in state if (found := _TABLE_KEY.search(key))]


def convert_state_dict(state: StateDict, spec: Spec) -> Converted:
    if spec.architecture is None or spec.architecture not in _ARCHITECTURES:
        raise ModelError(
            f"the spec's architecture is {spec.architecture!r}, but must be one of: "
            + ", ".join(_ARCHITECTURES)
        )
    if not spec.features:
        raise ModelError(
            "the spec needs a [[features]] section for each feature, in the model's order"
        )
    weights = _Weights(state)
    converted = _ARCHITECTURES[spec.architecture](weights, spec.features)
    if weights.unused:
        listed = ", ".join(list(weights.unused)[:8]) + (", ..." if len(weights.unused) > 8 else "")
        _log.warning("%d weights of the checkpoint were not used: %s", len(weights.unused), listed)
    return converted


def _bare_tables(weights: _Weights, specs: Sequence[FeatureSpec]) -> Converted:
    inputs, features, outputs, matrices = [], [], [], {}
    for spec in specs:
        if spec.table is None or spec.pooling is None:
            raise ModelError(f"feature {spec.name!r} needs a `table` and a `pooling` in the spec")
        matrices[spec.table] = weights.table(spec.table)
        pooled = spec.pooling != "none"
        inputs.append(Input(spec.name, "bag" if pooled else "tensor", weighted=spec.weighted))
        outputs.append(
            Output(spec.name, shape=(matrices[spec.table].shape[1],) if pooled else None)
        )
        features.append(
            Feature(
                spec.name,
                spec.table,
                spec.pooling,
                ids=spec.name,
                weights=f"{spec.name}.weights" if spec.weighted else None,
                bag=spec.name if pooled else None,
            )
        )
    tables = [TableInfo(name, len(m), m.shape[1], row_type_of(m)) for name, m in matrices.items()]
    manifest = Manifest(
        inputs=tuple(inputs), features=tuple(features), tables=tuple(tables), outputs=tuple(outputs)
    )
    return Converted(manifest, None, matrices)


def _dlrm(weights: _Weights, specs: Sequence[FeatureSpec]) -> Converted:
    sparse = _bare_tables(weights, specs)
    bottom, top = weights.perceptrons("dense_arch.model"), weights.perceptrons("over_arch.model.0")
    last = weights.linear("over_arch.model.1")
    if last is None:
        raise ModelError("the checkpoint has no over_arch.model.1.weight, DLRM's last layer")
    dim, count = bottom[-1].out_features, len(specs)
    for feature in sparse.manifest.features:
        if feature.pooling == "none" or sparse.manifest.table_of(feature).dim != dim:
            raise ModelError(f"feature {feature.name!r} must be pooled, from a table {dim} wide")
    if top[0].in_features != dim + count * (count + 1) // 2:
        raise ModelError(
            f"the top MLP takes {top[0].in_features} values, but the spec's {count} features give "
            f"{dim + count * (count + 1) // 2}: list every feature, also those that share a table"
        )

    example = torch.ones(2, bottom[0].in_features), [torch.ones(2, dim) for _ in specs]
    sources = [Ref("input", "dense"), *(Ref("feature", spec.name) for spec in specs)]
    program = lower(export(_Dlrm(bottom, top, last), example), sources)
    stage = Stage(program.nodes, dict(zip(("probability", "logit"), program.outputs, strict=True)))
    manifest = Manifest(
        inputs=(
            Input("dense", datatype="FP32", shape=(bottom[0].in_features,)),
            *sparse.manifest.inputs,
        ),
        features=sparse.manifest.features,
        tables=sparse.manifest.tables,
        outputs=tuple(Output(name, shape=(last.out_features,)) for name in stage.outputs),
        score=Score("probability") if last.out_features == 1 else None,
    )
    return Converted(
        manifest, Graph(Stage([], {}), stage.pruned(), program.constants), sparse.weights
    )


_ARCHITECTURES: dict[str, Callable[[_Weights, Sequence[FeatureSpec]], Converted]] = {
    "dlrm": _dlrm,
    "tables": _bare_tables,
}
