"""Replaces the last nodes of the ids stage with recipes, which native code runs without torch.

A recipe picks columns, casts them to integers and applies arithmetic with constants. It is found by
tracing two sample batches, not by matching operations: a tensor that holds each source element's
position goes through the chain's views, and so shows where each id comes from.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from embserve.compiler.interpreter import TorchStep, Values
from embserve.compiler.simplify import is_whole_slice
from embserve.model import allowed_ops
from embserve.model.graph import ROWS, Node, Ref, Stage
from embserve.model.manifest import Manifest

_PICKS = allowed_ops.VIEWS | {"clone", "index", "index_select", "operator.getitem"}
_SLICES = ("diagonal", "narrow", "slice", "split", "split_with_sizes", "unfold")
_ARITHMETIC = ("add", "sub", "mul", "remainder")
_MOST_RESERVED_ROWS = 5
_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Recipe:
    """`csrc/schema/id_recipe.h` describes each field."""

    columns: list[int] = field(default_factory=list)
    row_shape: list[int] = field(default_factory=list)
    steps: list[tuple[str, list[int]]] = field(default_factory=list)
    field_starts: list[int] = field(default_factory=list)
    field_sizes: list[int] = field(default_factory=list)


class Folded(NamedTuple):
    source: Ref  # An input, or a node that torch must still compute.
    recipe: Recipe | None


class _Link(NamedTuple):
    node: Node
    before: Ref  # The node's only argument that depends on a request's values.


def fold_ids(manifest: Manifest, stage: Stage, samples: Sequence[Values]) -> dict[str, Folded]:
    """Returns each feature's recipe. `samples` are the stage's values at several batch sizes."""
    nodes = {node.ref: node for node in stage.nodes}
    varying = set(stage.reads("input", "weights"))
    for node in stage.nodes:
        if node.family not in allowed_ops.SIZES and varying.intersection(node.reads()):
            varying.add(node.ref)

    folded = {}
    for feature in manifest.features:
        end = stage.outputs.get(feature.ids, Ref("input", feature.ids))
        chain: list[_Link] = []
        while link := _link(nodes.get(chain[0].before if chain else end), varying, samples[0]):
            chain.insert(0, link)
        sources = [link.before for link in chain] + [end]
        offsets = [_offsets_in(sources[0], nodes, varying, sample) for sample in samples]
        tails = (
            _fold(source, chain[start:], samples, offsets if start == 0 else ())
            for start, source in enumerate(sources)
        )
        folded[feature.name] = next(filter(None, tails), Folded(end, None))
    return _with_fields(manifest, folded)


def cast_inputs(stage: Stage) -> list[tuple[Ref, Ref]]:
    """Finds casts of an input's unchanged columns to integers. Returns (input, columns) pairs."""
    origins = {ref: ref for ref in stage.reads("input")}
    found = []
    for node in stage.nodes:
        first = node.args[0] if node.args else None
        if isinstance(first, Ref) and first in origins:
            if node.family in _PICKS:
                origins[node.ref] = origins[first]
            elif _is_cast(node):
                found.append((origins[first], first))
    return found


def _is_cast(node: Node) -> bool:
    return node.family == "_to_copy" and node.kwargs.get("dtype") in _INTEGERS


def _link(node: Node | None, varying: set[Ref], sample: Values) -> _Link | None:
    reads = [ref for ref in node.reads() if ref in varying] if node else []
    if not node or len(reads) != 1:
        return None
    (before,), is_first = reads, node.args[0] == reads[0]
    if node.family in _ARITHMETIC:
        plain = len(node.args) == 2 and not node.kwargs and sample[before].dtype in _INTEGERS
        fits = plain and sample[node.ref].dtype == torch.int64
        return _Link(node, before) if fits and (is_first or node.family in ("add", "mul")) else None
    if _is_cast(node):
        narrows = (sample[before].dtype, node.kwargs["dtype"]) == (torch.int64, torch.int32)
        return None if narrows or sample[before].dtype == torch.bool else _Link(node, before)
    return _Link(node, before) if node.family in _PICKS and is_first else None


def _offsets_in(ref: Ref, nodes: dict[Ref, Node], varying: set[Ref], sample: Values) -> Any:
    """Returns the constant last added to each element: 0 and 10 for `cat([a, b + 10], 1)`."""
    node, value = nodes.get(ref), sample[ref]
    link = _link(node, varying, sample)
    if node and link and node.family == "add":
        return _constant(link, sample).expand(value.shape)
    if node and (node.family in ("cat", "stack") or (link and node.family in _PICKS)):
        parts = [link.before] if link else node.args[0]
        return _run(node, sample | {p: _offsets_in(p, nodes, varying, sample) for p in parts})
    return torch.zeros_like(value, dtype=torch.int64) if isinstance(value, torch.Tensor) else value


def _constant(link: _Link, sample: Values) -> torch.Tensor:
    other = link.node.args[link.node.args[0] == link.before]
    return torch.as_tensor(sample[other] if isinstance(other, Ref) else other)


def _fold(
    source: Ref, chain: Sequence[_Link], samples: Sequence[Values], offsets: Sequence[Any]
) -> Folded | None:
    """Returns None if the chain can't be folded. `offsets` has `_offsets_in` for each sample."""
    value = samples[0][source]
    # A recipe rejects fractional ids, but a model may rely on a cast to truncate a computed float.
    if not torch.is_tensor(value) or (value.is_floating_point() and source.kind != "input"):
        return None
    # A few samples can't show what a slice keeps of an axis whose length each request chooses.
    row_shapes = {sample[source].shape[1:] for sample in samples}
    is_free = len(row_shapes) > 1 or value.shape[:1] != (samples[0][ROWS],)
    if is_free and any(node.family in _SLICES and not is_whole_slice(node) for node, _ in chain):
        return None
    added = offsets if offsets and offsets[0].any() else [None] * len(samples)
    if not chain and added[0] is None:
        return None
    first, *others = (_trace(source, chain, *pair) for pair in zip(samples, added, strict=True))
    return Folded(source, first) if first and all(other == first for other in others) else None


def _trace(
    start: Ref, chain: Sequence[_Link], sample: Values, offsets: torch.Tensor | None
) -> Recipe | None:
    source, rows = sample[start], sample[ROWS]
    positions = torch.arange(source.numel()).view(source.shape)
    tracks, names = [positions], []  # Each id's source position, then each step's constant.
    if offsets is not None:  # Subtract and re-add the offsets, to check fields in between.
        tracks, names = [positions, -offsets, offsets], ["add", "add"]
    for node, before in chain:
        if node.family in _ARITHMETIC:
            constant = _constant(_Link(node, before), sample)
            tracks.append(-constant if node.family == "sub" else constant)
            tracks = [track.expand(sample[node.ref].shape) for track in tracks]
            names.append("add" if node.family == "sub" else node.family)
        elif not _is_cast(node):
            tracks = [_run(node, sample | {before: track}) for track in tracks]

    def row_of(track: torch.Tensor) -> list[int]:
        """Returns the first row, or an empty list if the rows are not all equal."""
        alike = track.shape[:1] == (rows,) and bool((track == track[0]).all())
        return track[0].flatten().tolist() if alike else []

    picked, *constants = tracks
    lists = [c.unique().tolist() if len(c.unique()) == 1 else row_of(c) for c in constants]
    steps = list(zip(names, lists, strict=True))
    if not all(own and (name != "remainder" or min(own) > 0) for name, own in steps):
        return None
    if torch.equal(picked, positions):
        return Recipe(steps=steps)
    if source.shape[:1] != (rows,) or picked.shape[:1] != (rows,):
        return None
    width = source[0].numel()
    columns = row_of(picked - width * torch.arange(rows).view(-1, *[1] * (picked.dim() - 1)))
    return Recipe(columns, list(picked.shape[1:]), steps) if columns else None


def _run(node: Node, values: Values) -> torch.Tensor:
    TorchStep(node).run(values, [])
    result: torch.Tensor = values[node.ref]
    return result


def _with_fields(manifest: Manifest, folded: dict[str, Folded]) -> dict[str, Folded]:
    """Adds range checks for tables with several fields: an id must stay below the next offset."""
    split = {name: _without_offsets(own.recipe or Recipe()) for name, own in folded.items()}
    starts: dict[str, set[int]] = defaultdict(set)
    by_column = {f.table for f in manifest.features if len(split[f.name][1]) > 1}
    for feature in manifest.features:
        starts[feature.table].update(split[feature.name][1])

    for feature in manifest.features:
        table = manifest.table_of(feature)
        bounds = [*sorted(starts[feature.table]), table.rows]
        sizes = {start: end - start for start, end in pairwise(bounds)}
        # Offsets that are one apart are positions, not fields. A small offset on a whole input only
        # skips reserved rows.
        has_fields = any(sizes[start] > 1 for start in bounds[:-2]) and (
            feature.table in by_column or bounds[-2] > _MOST_RESERVED_ROWS
        )
        if has_fields and table.fields and 0 <= bounds[0] <= bounds[-2] < bounds[-1]:
            recipe, own = split[feature.name]
            recipe = replace(recipe, field_starts=own, field_sizes=[sizes[start] for start in own])
            folded[feature.name] = Folded(folded[feature.name].source, recipe)
    return folded


def _without_offsets(recipe: Recipe) -> tuple[Recipe, list[int]]:
    match recipe.steps:
        case [*steps, ("add", offsets)]:
            return replace(recipe, steps=steps), offsets
    return recipe, [0]
