"""Defines the architectures whose state dicts can be imported, and rebuilds them as graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import isqrt

import torch
from torch import nn

from embserve.convert.checkpoints.matrices import Matrix, own_row_type
from embserve.convert.converted import Converted
from embserve.convert.export.lowering import export, lower
from embserve.convert.spec.schema import FeatureSpec, Spec
from embserve.convert.state_dict.managed_maps import with_managed_maps
from embserve.convert.state_dict.unused import check_unused
from embserve.convert.state_dict.weights import Weights, as_linear, missing
from embserve.errors import ModelError, suggest
from embserve.model.graph import Graph, Ref, Stage
from embserve.model.manifest import Feature, Input, Manifest, Output, Score, TableInfo


class _Interaction(nn.Module):
    """Combines a list of vectors: the bottom MLP's output first, then one for each feature."""

    features: int  # The number of features that the checkpoint's layers take.


class _Dots(_Interaction):
    def __init__(self, features: int, pairs: torch.Tensor) -> None:
        super().__init__()
        self.features, self.pairs = features, pairs.tolist()

    def forward(self, vectors: list[torch.Tensor]) -> torch.Tensor:
        stacked = torch.stack(vectors, dim=1)
        first, second = (torch.tensor(half) for half in self.pairs)
        dots = torch.bmm(stacked, stacked.transpose(1, 2))[:, first, second]
        return torch.cat([vectors[0], dots], dim=1)


class _LowRankCross(_Interaction):
    def __init__(self, dim: int, down: Sequence[nn.Linear], up: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.features = down[0].in_features // dim - 1
        self.down, self.up = nn.ModuleList(down), nn.ModuleList(up)

    def forward(self, vectors: list[torch.Tensor]) -> torch.Tensor:
        crossed = first = torch.cat(vectors, dim=1)
        for down, up in zip(self.down, self.up, strict=True):
            crossed = first * up(down(crossed)) + crossed
        return crossed


class _DeepAndFactorized(_Interaction):
    """DeepFM's interaction. As in TorchRec, the FM term treats every scalar as its own field."""

    def __init__(self, dim: int, deep: nn.Linear) -> None:
        super().__init__()
        self.features, self.deep = deep.in_features // dim - 1, deep

    def forward(self, vectors: list[torch.Tensor]) -> torch.Tensor:
        flat = torch.cat(vectors, dim=1)
        total = flat.sum(dim=1, keepdim=True)
        factorized = (total * total - (flat * flat).sum(dim=1, keepdim=True)) * 0.5
        return torch.cat([vectors[0], self.deep(flat).relu(), factorized], dim=1)


class _Ranker(nn.Module):
    """The dense stage of every architecture. A ReLU follows every layer but the last."""

    def __init__(
        self, bottom: Sequence[nn.Linear], interaction: _Interaction, top: Sequence[nn.Linear]
    ) -> None:
        super().__init__()
        self.bottom, self.interaction = nn.ModuleList(bottom), interaction
        self.top, self.last = nn.ModuleList(top[:-1]), top[-1]
        self.dense_width, self.dim = bottom[0].in_features, bottom[-1].out_features

    def forward(self, dense: torch.Tensor, pooled: list[torch.Tensor]) -> list[torch.Tensor]:
        for layer in self.bottom:
            dense = layer(dense).relu()
        hidden = self.interaction([dense, *pooled])
        for layer in self.top:
            hidden = layer(hidden).relu()
        logit = self.last(hidden)
        return [logit.sigmoid(), logit]


def _torchrec_mlps(weights: Weights) -> tuple[list[nn.Linear], list[nn.Linear]]:
    bottom = weights.layers("dense_arch.model._mlp.{}._linear")
    top = weights.layers("over_arch.model.0._mlp.{}._linear")
    return bottom, [*top, _linear(weights, "over_arch.model.1")]


def _linear(weights: Weights, path: str) -> nn.Linear:
    if layer := weights.linear(path):
        return layer
    raise missing(f"{path}.weight")


def _vectors_with(pairs: int) -> int:
    """Returns the number of vectors n for which n * (n - 1) / 2 equals `pairs`."""
    count = (1 + isqrt(1 + 8 * max(pairs, 0))) // 2
    if count < 2 or count * (count - 1) // 2 != pairs:
        raise ModelError("the top MLP's width fits no dot interaction: check the architecture")
    return count


def _dlrm(weights: Weights) -> _Ranker:
    bottom, top = _torchrec_mlps(weights)
    count = _vectors_with(top[0].in_features - bottom[-1].out_features)
    return _Ranker(bottom, _Dots(count - 1, torch.triu_indices(count, count, offset=1)), top)


def _dlrm_dcn(weights: Weights) -> _Ranker:
    bottom, top = _torchrec_mlps(weights)
    down: list[nn.Linear] = []
    up: list[nn.Linear] = []
    while (v := weights.tensor(f"crossnet.V_kernels.{len(up)}")) is not None:
        w, bias = (weights.tensor(f"crossnet.{part}.{len(up)}") for part in ("W_kernels", "bias"))
        if w is None or bias is None:
            raise missing(f"W_kernels.{len(up)} and bias.{len(up)} in its crossnet")
        down.append(as_linear("crossnet.V_kernels", v, None))
        up.append(as_linear("crossnet.W_kernels", w, bias.flatten()))
    if not down:
        raise missing("inter_arch.crossnet.V_kernels.0")
    return _Ranker(bottom, _LowRankCross(bottom[-1].out_features, down, up), top)


def _deepfm(weights: Weights) -> _Ranker:
    bottom = weights.layers("dense_arch.model.{}", step=2)
    deep = _linear(weights, "inter_arch.deep_fm.dense_module.0")
    interaction = _DeepAndFactorized(bottom[-1].out_features, deep)
    return _Ranker(bottom, interaction, [_linear(weights, "over_arch.model.0")])


def _dlrm_research(weights: Weights) -> _Ranker:
    bottom, top = weights.layers("bot_l.{}", step=2), weights.layers("top_l.{}", step=2)
    count = len(weights.tables) + 1
    # With the diagonal, n vectors give as many pairs as n + 1 vectors give without it.
    extra = _vectors_with(top[0].in_features - bottom[-1].out_features) - count
    if extra not in (0, 1):
        raise ModelError(f"the top MLP's width doesn't fit the checkpoint's {count - 1} tables")
    return _Ranker(bottom, _Dots(count - 1, torch.tril_indices(count, count, extra - 1)), top)


@dataclass(frozen=True)
class _Architecture:
    mark: str  # A key suffix that no later architecture in `_RANKERS` has.
    build: Callable[[Weights], _Ranker]


_RANKERS = {
    "dlrm_dcn": _Architecture("inter_arch.crossnet.V_kernels.0", _dlrm_dcn),
    "dlrm": _Architecture("over_arch.model.0._mlp.0._linear.weight", _dlrm),
    "deepfm": _Architecture("inter_arch.deep_fm.dense_module.0.weight", _deepfm),
    "dlrm_research": _Architecture("top_l.0.weight", _dlrm_research),
}
ARCHITECTURES = [*sorted(_RANKERS), "tables"]


def recognize(weights: Weights) -> tuple[str, int | None]:
    """Returns the architecture that the keys suggest, and how many features its layers take."""
    name = _marked(weights)
    return (name, _RANKERS[name].build(weights).interaction.features) if name else ("tables", None)


def convert_state_dict(weights: Weights, spec: Spec) -> Converted:
    name = spec.architecture
    if name not in ARCHITECTURES:
        raise ModelError(
            f"the spec's architecture is {name!r}; {suggest(name or '', ARCHITECTURES)}"
        )
    if not spec.features:
        raise ModelError(
            "the spec needs a [[features]] section for each feature, in the model's order"
        )
    model = with_managed_maps(_bare_tables(weights, spec.features), weights, spec)
    if name in _RANKERS:
        if (marked := _marked(weights)) not in (None, name):
            raise ModelError(f"the spec's architecture is {name!r}, but the keys are {marked!r}'s")
        model = _with_dense_half(model, _RANKERS[name].build(weights))
    if name == "dlrm_research":
        for index, feature in enumerate(spec.features):
            if weights.table_key(feature.table or "") != weights.table_key(f"emb_l.{index}"):
                raise ModelError(f"feature {feature.name!r} is in the place of emb_l.{index}")
    return replace(model, unused=check_unused(weights, spec))


def _marked(weights: Weights) -> str | None:
    return next((name for name, known in _RANKERS.items() if weights.key(known.mark)), None)


def _bare_tables(weights: Weights, specs: Sequence[FeatureSpec]) -> Converted:
    inputs, features, outputs = [], [], []
    matrices: dict[str, Matrix] = {}
    for spec in specs:
        if spec.table is None or spec.pooling is None:
            raise ModelError(f"feature {spec.name!r} needs a `table` and a `pooling` in the spec")
        if spec.table not in matrices:
            matrices[spec.table] = weights.table(spec.table)
        pooled = spec.pooling != "none"
        inputs.append(Input(spec.name, "bag" if pooled else "tensor", weighted=spec.weighted))
        dim = matrices[spec.table].shape[1]
        outputs.append(Output(spec.name, shape=(dim,) if pooled else None))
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
    tables = [
        TableInfo(name, m.shape[0], m.shape[1], own_row_type(m)) for name, m in matrices.items()
    ]
    manifest = Manifest(
        inputs=tuple(inputs), features=tuple(features), tables=tuple(tables), outputs=tuple(outputs)
    )
    return Converted(manifest, None, matrices)


def _with_dense_half(sparse: Converted, ranker: _Ranker) -> Converted:
    features, dim = sparse.manifest.features, ranker.dim
    for feature in features:
        if feature.pooling == "none" or sparse.manifest.table_of(feature).dim != dim:
            raise ModelError(f"feature {feature.name!r} must be pooled, from a table {dim} wide")
    if len(features) != ranker.interaction.features:
        raise ModelError(
            f"the checkpoint's layers take {ranker.interaction.features} features, but the spec "
            f"has {len(features)}: list every feature, also those that share a table"
        )
    example = torch.ones(2, ranker.dense_width), [torch.ones(2, dim) for _ in features]
    sources = [Ref("input", "dense"), *(Ref("feature", feature.name) for feature in features)]
    program = lower(export(ranker, example), sources)
    stage = Stage(program.nodes, dict(zip(("probability", "logit"), program.outputs, strict=True)))
    width = ranker.last.out_features
    manifest = replace(
        sparse.manifest,
        inputs=(
            Input("dense", datatype="FP32", shape=(ranker.dense_width,)),
            *sparse.manifest.inputs,
        ),
        outputs=tuple(Output(name, shape=(width,)) for name in stage.outputs),
        score=Score("probability") if width == 1 else None,
    )
    return replace(sparse, manifest=manifest, graph=Graph(Stage([], {}), stage, program.constants))
