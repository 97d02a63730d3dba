"""Drops no-ops and folds constants and batch norms at load, so that fusion sees a simpler graph."""

from typing import Any

import torch

from embserve.compiler.interpreter import Interpreter, TorchStep, Values
from embserve.model.graph import DEVICE, Node, Ref, Stage, substitute

Constants = dict[str, torch.Tensor]
_WHOLE_AXIS = 2**62


def simplify(stage: Stage, constants: Constants, sample: Values) -> tuple[Stage, Constants]:
    """`sample` holds the stage's inputs for some batch; only their ranks matter."""
    constants = dict(constants)
    stage = _fold_constants(_drop_identities(stage), constants)
    values = Interpreter(stage, constants).evaluate(sample)
    return _fold_batch_norms(stage.pruned(), constants, values).pruned(), constants


def _drop_identities(stage: Stage) -> Stage:
    same: dict[Ref, Ref] = {}
    kept = []
    for original in stage.nodes:
        node = original.with_refs(lambda ref: same.get(ref, ref))
        if node.family in ("clone", "alias", "detach", "lift_fresh_copy") or is_whole_slice(node):
            same[node.ref] = node.args[0]
        else:
            kept.append(node)
    return Stage(kept, {name: same.get(ref, ref) for name, ref in stage.outputs.items()})


def is_whole_slice(node: Node) -> bool:
    if node.family != "slice":
        return False
    start, end = node.argument(2, "start"), node.argument(3, "end")
    to_the_end = end is None or (isinstance(end, int) and end >= _WHOLE_AXIS)
    return start in (0, None) and to_the_end and node.argument(4, "step", 1) == 1


def _fold_constants(stage: Stage, constants: Constants) -> Stage:
    """Precomputes the nodes that don't depend on a request, and adds the results to `constants`."""
    known: Values = {Ref("constant", name): tensor for name, tensor in constants.items()}
    known[DEVICE] = torch.device("cpu")

    def inline(ref: Ref) -> Any:
        if ref.kind != "node" or ref not in known:
            return ref
        if not isinstance(known[ref], torch.Tensor):
            return known[ref]
        name = f"folded:{ref.name}"
        constants[name] = known[ref]
        return Ref("constant", name)

    kept = []
    for node in stage.nodes:
        if all(ref in known for ref in node.reads()):
            TorchStep(node).run(known, [])
        else:
            kept.append(node.with_refs(inline))
    return Stage(kept, {name: substitute(ref, inline) for name, ref in stage.outputs.items()})


def _fold_batch_norms(stage: Stage, constants: Constants, values: Values) -> Stage:
    """Turns `getitem(batch_norm(linear(x)), 0)` into one linear layer."""
    made_by = {node.ref: node for node in stage.nodes}
    uses = stage.uses()

    def source(node: Node | None, family: str) -> Node | None:
        """Returns the `family` node that feeds only `node`, if its parameters are all constants."""
        first = node.args[0] if node and node.args else None
        maker = made_by.get(first) if isinstance(first, Ref) else None
        if not maker or maker.family != family or uses[maker.ref] != 1:
            return None
        return maker if all(ref.kind == "constant" for ref in maker.reads()[1:]) else None

    def folded(node: Node) -> Node:
        is_first_part = node.op == "operator.getitem" and node.args[1] == 0
        norm = source(node, "_native_batch_norm_legit_no_training") if is_first_part else None
        linear = source(norm, "linear")
        # With more than two axes, the linear layer and the batch norm act on different axes.
        if not norm or not linear or values[linear.ref].dim() != 2:
            return node
        weight, bias, gain, shift, mean, variance = (
            constants[ref.name].double() if ref else None
            for ref in (linear.args[1], linear.argument(2, "bias"), *norm.args[1:5])
        )
        assert weight is not None and mean is not None and variance is not None
        scale = (variance + norm.args[6]).rsqrt() * (1 if gain is None else gain)
        offset = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
        refs = [Ref("constant", f"folded:{node.name}.{part}") for part in ("weight", "bias")]
        dtype = constants[linear.args[1].name].dtype
        constants[refs[0].name] = (weight * scale[:, None]).to(dtype)
        constants[refs[1].name] = offset.to(dtype)
        return Node(node.name, linear.op, [linear.args[0], *refs])

    return Stage([folded(node) for node in stage.nodes], stage.outputs)
