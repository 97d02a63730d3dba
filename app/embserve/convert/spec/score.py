"""Infers from the graph whether a model's score is a probability or a logit."""

from typing import Any, Literal

from embserve.convert.converted import Converted
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import Node, Ref, Stage
from embserve.model.manifest import Score

ScoreKind = Literal["probability", "logit"]

_SIGMOIDS = {"sigmoid", "special_expit"}
_COPIES = allowed_ops.RESHAPES | {"alias", "detach", "clone", "_to_copy"}
# These operations return some or all values of their first argument, unchanged.
_PICKS = _COPIES | allowed_ops.VIEWS | {"operator.getitem", "index", "index_select", "gather"}


def settle_score(model: Converted, output: str | None, stated: ScoreKind | None) -> Score | None:
    """Returns the model's score. `output` and `stated` are the spec's `score` and `score_kind`."""
    default = model.manifest.score
    output = output or (default.output if default else None)
    if output is None:
        return None
    found = _kind_of(model.graph.dense, output) if model.graph else None
    if stated and found and stated != found:
        raise ModelError(
            f'the spec says score_kind = "{stated}", but the graph computes the score {output!r} '
            f"as a {found}: remove `score_kind`, or name another output as `score`"
        )
    if kind := stated or found:
        return Score(output, kind)
    raise ModelError(
        f"the model doesn't show whether the score {output!r} is a probability or a logit: put "
        'score_kind = "logit" or score_kind = "probability" at the top of the spec'
    )


def _kind_of(stage: Stage, output: str) -> ScoreKind | None:
    nodes = {node.ref: node for node in stage.nodes}
    probabilities: set[Ref] = set()
    for node in stage.nodes:
        if _gives_probability(node, nodes, probabilities):
            probabilities.add(node.ref)
    if stage.outputs[output] in probabilities:
        return "probability"

    def sources(ref: Ref, through: frozenset[str]) -> list[Ref]:
        found = [ref]
        while (node := nodes.get(found[-1])) and node.family in through:
            found.append(node.args[0])
        return found

    logits = {node.ref for node in stage.nodes if node.family == "logit"}
    for ref in stage.outputs.values():
        if (last := nodes.get(sources(ref, _COPIES)[-1])) and last.family in _SIGMOIDS:
            logits.update(sources(last.args[0], _COPIES))
    return "logit" if logits.intersection(sources(stage.outputs[output], _PICKS)) else None


def _gives_probability(node: Node, nodes: dict[Ref, Node], probabilities: set[Ref]) -> bool:
    def known(value: Any) -> bool:
        return isinstance(value, Ref) and value in probabilities

    match node.family, *node.args:
        case family, *_ if family in {*_SIGMOIDS, "softmax", "_softmax", "hardsigmoid"}:
            return True
        case family, first, *_ if family in {*_PICKS, "mean", "amax", "amin", "prod"}:
            return known(first)
        case "clamp" | "clip" | "clamp_min" | "clamp_max", first, *bounds:
            limits = [bound for bound in (*bounds, *node.kwargs.values()) if bound is not None]
            return known(first) and all(isinstance(n, int | float) and 0 <= n <= 1 for n in limits)
        case ("mul" | "multiply", first, second) | ("where", _, first, second):
            return known(first) and known(second)
        case "cat" | "concat" | "stack", parts, *_:
            return all(map(known, parts))
        case "rsub", first, 1:
            return known(first) and not node.kwargs
        case "exp", first if first in nodes:
            return nodes[first].family in ("log_softmax", "_log_softmax", "log_sigmoid")
    return False
