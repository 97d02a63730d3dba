"""Computes at import whatever depends only on weights, such as a table under `weight_norm`."""

import re
from dataclasses import replace
from typing import Any

import torch

from embserve.convert.export.program import Lowered
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Node, Ref, Stage

# These are the names under which parametrizations keep what `weight` is computed from.
_PARAMETRIZED = re.compile(r"(parametrizations\.weight\..*|weight_(orig|mask|g|u|v))$")


def fold_weights(program: Lowered) -> Lowered:
    """Replaces each result that needs no input, but reads weights, by a new constant."""
    # Maps each value that needs no input to the names of the constants that it is computed from.
    origins: dict[Ref, set[str]] = {Ref("constant", name): {name} for name in program.constants}
    origins[DEVICE] = set()
    computed: set[Ref] = set()
    for node in program.nodes:
        reads = node.reads()
        if all(ref in origins for ref in reads) and not _is_random(program.functions[node.ref]):
            origins[node.ref] = set().union(*(origins[ref] for ref in reads))
            if _is_worth_folding(node, origins[node.ref]) or computed.intersection(reads):
                computed.add(node.ref)

    rest = [node for node in program.nodes if node.ref not in origins]
    tables = {node.args[0] for node in rest if node.family in ("embedding", "embedding_bag")}
    indexed = tables | {node.args[0] for node in rest if node.family in ("index", "index_select")}
    constants, traced, sources = dict(program.constants), dict(program.traced), {}
    values: dict[Ref, Any] = {}
    folded: dict[Ref, Any] = {}
    outputs: dict[str, Ref] = {}
    read_as_numbers: set[str] = set()
    for ref in Stage(rest, {}).reads("node"):
        if ref not in computed and not (ref in tables and ref in origins):
            continue
        with torch.no_grad():
            value = program.evaluate(ref, values)
        if not isinstance(value, torch.Tensor):
            folded[ref] = value
            read_as_numbers |= origins[ref]
            continue
        name = _name(ref, origins[ref], constants, value if ref in indexed else None)
        constants[name], sources[name], outputs[name] = value, origins[ref], ref
        folded[ref] = Ref("constant", name)
        traced[folded[ref]] = traced[ref]
    nodes = [node.with_refs(lambda ref: folded.get(ref, ref)) for node in program.nodes]
    return replace(
        program,
        nodes=nodes,
        constants=constants,
        traced=traced,
        sources=sources,
        folded=Stage(program.nodes, outputs).pruned(),
        read_as_numbers=read_as_numbers,
    ).pruned()


def _is_random(function: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())


def _is_worth_folding(node: Node, origins: set[str]) -> bool:
    """A view costs nothing to run, and a call such as `arange` is smaller than its result."""
    if not allowed_ops.is_allowed(node.op):
        return True
    return bool(origins) and node.family not in {*allowed_ops.VIEWS, "operator.getitem"}


def _name(
    ref: Ref, origins: set[str], constants: dict[str, torch.Tensor], table: torch.Tensor | None
) -> str:
    """Names a constant after the largest weight behind it. A table prefers one with its rows."""
    if not origins:
        return f"computed:{ref.name}"

    def likeness(name: str) -> tuple[bool, int]:
        weight = constants[name]
        return table is not None and weight.shape[:1] == table.shape[:1], weight.numel()

    largest = max(sorted(origins), key=likeness)
    name = _PARAMETRIZED.sub("weight", largest)
    if name not in constants:
        return name
    stem = name.removesuffix(".weight")
    return stem if table is not None and stem not in constants else f"{stem}:{ref.name}"
