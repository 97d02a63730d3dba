"""Groups the nodes that `patterns.py` matches into as few native steps as possible."""

from collections import defaultdict
from dataclasses import replace

from embserve.compiler.dense.native_step import Fused, NativeStep
from embserve.compiler.dense.patterns import Match, find_matches
from embserve.compiler.dense.precision import DenseDtype
from embserve.compiler.interpreter import Interpreter, Step, TorchStep
from embserve.compiler.shapes import Shapes
from embserve.compiler.simplify import Constants
from embserve.model.graph import ROWS, Node, Ref, Stage


def fuse(
    stage: Stage, constants: Constants, shapes: Shapes, dtype: DenseDtype, threads: int
) -> Interpreter:
    stage = _use_known_rows(stage, shapes)
    matches = find_matches(stage, constants, shapes.fixed_rows)
    if len(matches) < len(stage.nodes):  # If every node matches, fuse all to avoid torch.
        matches = _worth_fusing(matches)
    steps = _schedule(stage, matches, shapes, dtype, threads)
    left = Stage([step.node for step in steps if isinstance(step, TorchStep)], stage.outputs)
    return replace(Interpreter.unfused(left, constants), steps=steps)


def _use_known_rows(stage: Stage, shapes: Shapes) -> Stage:
    """Replaces `x.size(batch_axis)` with `ROWS`. Otherwise a native step would have to output `x`,
    and work on a shared row would seem to depend on `x`."""
    counts = {
        node.ref
        for node in stage.nodes
        if node.family == "sym_size" and node.args[1:] == [shapes.row_axes.get(node.args[0])]
    }
    nodes = [node.with_refs(lambda ref: ROWS if ref in counts else ref) for node in stage.nodes]
    return Stage(nodes, stage.outputs).pruned()


def _worth_fusing(matches: dict[Ref, Match]) -> dict[Ref, Match]:
    """Keeps the matches that do heavy work, and those connected to them through other matches."""
    neighbours = defaultdict(list)
    for ref, match in matches.items():
        for read in filter(matches.__contains__, match.reads):
            neighbours[ref].append(read)
            neighbours[read].append(ref)
    kept = {}
    waiting = [ref for ref, match in matches.items() if match.computes]
    while waiting:
        if (ref := waiting.pop()) not in kept:
            kept[ref] = matches[ref]
            waiting += neighbours[ref]
    return kept


def _schedule(
    stage: Stage, matches: dict[Ref, Match], shapes: Shapes, dtype: DenseDtype, threads: int
) -> list[Step]:
    """Grows a native graph until a torch node needs one of its results, then starts another."""

    def reads(node: Node) -> list[Ref]:
        return matches[node.ref].reads if node.ref in matches else node.reads()

    nodes: list[Node] = []
    last_use = dict.fromkeys(stage.outputs.values(), -1)  # Positions count back from the end.
    for node in reversed(stage.nodes):
        if node.ref in last_use:
            last_use = dict.fromkeys(reads(node), len(nodes)) | last_use
            nodes.append(node)

    steps: list[Step] = []
    growing = Fused(shapes.fixed_rows, dtype)
    for from_end, node in reversed(list(enumerate(nodes))):
        if node.ref in matches:
            growing.made[node.ref] = matches[node.ref].emit(growing)
            continue
        if any(ref in growing.made for ref in node.reads()):
            growing.seal([ref for ref in growing.made if last_use[ref] <= from_end])
            steps.append(NativeStep(growing, threads))
            growing = Fused(shapes.fixed_rows, dtype)
        steps.append(TorchStep(node))
    if growing.made:
        growing.seal([ref for ref in stage.outputs.values() if ref in growing.made])
        steps.append(NativeStep(growing, threads))
    return steps
