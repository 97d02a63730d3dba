"""Renames a graph's outputs, and splits a packed input into named columns, as the spec asks."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from embserve.convert.converted import Converted
from embserve.convert.expected_outputs import Case
from embserve.convert.spec.schema import Spec
from embserve.errors import ModelError, suggest
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Graph, Node, Ref, Stage
from embserve.model.manifest import TORCH_TYPES, Input

Columns = Mapping[str, int | tuple[int, int]]


@dataclass(frozen=True)
class _Part:
    ref: Ref
    start: int
    stop: int
    single: bool  # The part is one column, which requests send with the shape [B].


def apply_names(model: Converted, spec: Spec) -> Converted:
    if spec.outputs:
        model = _name_outputs(model, spec.outputs)
    for name, own in spec.inputs.items():
        if own.columns:
            model = _unpack(model, name, own.columns)
    return model


def renamed_case(case: Case, before: Converted, after: Converted, spec: Spec) -> Case:
    """Rewrites a case for the model `before` to use the names that the spec gave to `after`."""
    inputs = dict(case.inputs)
    ids = {given.name for given in after.manifest.inputs if given.datatype.startswith("INT")}
    for name, own in spec.inputs.items():
        if own.columns and name in inputs:
            given = inputs.pop(name)
            packed = given if torch.is_tensor(given) else torch.tensor(np.array(given, float))
            for part in _parts(own.columns):
                columns = packed[:, part.start if part.single else slice(part.start, part.stop)]
                whole = part.ref.name in ids and bool((columns == columns.long()).all())
                inputs[part.ref.name] = columns.long() if whole else columns
    names = dict(zip((o.name for o in before.manifest.outputs), spec.outputs, strict=False))
    outputs = {names.get(name, name): value for name, value in case.outputs.items()}
    return replace(case, inputs=inputs, outputs=outputs)


def _name_outputs(model: Converted, names: Sequence[str]) -> Converted:
    manifest, graph = model.manifest, model.graph
    old = [output.name for output in manifest.outputs]
    if not graph:
        raise ModelError("the outputs of bare tables are named after their features")
    if len(names) != len(old):
        raise ModelError(f"the spec names {len(names)} outputs, but the model gives {old}")
    new = dict(zip(old, names, strict=True))
    manifest = replace(
        manifest,
        outputs=tuple(replace(output, name=new[output.name]) for output in manifest.outputs),
        score=manifest.score and replace(manifest.score, output=new[manifest.score.output]),
    )
    dense = Stage(graph.dense.nodes, {new[name]: ref for name, ref in graph.dense.outputs.items()})
    return replace(model, manifest=manifest, graph=replace(graph, dense=dense))


def _parts(columns: Columns) -> list[_Part]:
    parts = [
        _Part(Ref("input", name), *((at, at + 1, True) if isinstance(at, int) else (*at, False)))
        for name, at in columns.items()
    ]
    return sorted(parts, key=lambda part: part.start)


def _unpack(model: Converted, name: str, columns: Columns) -> Converted:
    """Replaces an input by its parts. A part that is only cast to ids becomes an integer input."""
    manifest, graph, parts = model.manifest, model.graph, _parts(columns)
    matrices = {
        i.name: i for i in manifest.inputs if i.kind == "tensor" and len(i.shape or ()) == 1
    }
    if name not in matrices or not graph:
        raise ModelError(f"the model has no matrix input {name!r}; {suggest(name, matrices)}")
    packed = matrices[name]
    (width,) = packed.shape or ()
    stops = [0, *(part.stop for part in parts)]
    tiled = all(p.start == stop < p.stop for p, stop in zip(parts, stops, strict=False))
    if not tiled or (isinstance(width, int) and stops[-1] != width):
        raise ModelError(
            f"the columns of {name!r} must cover 0 to {width} once each; a range is "
            "[first, after the last]"
        )

    whole = Ref("input", name)
    # If a lookup reads the whole input, the ids stage must join the parts for that lookup.
    sources = {source for f in manifest.features for source in (f.ids, f.weights)}
    ids = Stage(graph.ids.nodes, graph.ids.outputs | ({name: whole} if name in sources else {}))
    ids, dense = (_read_parts(stage, packed, parts) for stage in (ids, graph.dense))
    floats = packed.datatype.startswith("FP")
    inputs = {}
    for part in parts:
        read = any(part.ref in stage.reads("input") for stage in (ids, dense))
        is_ids = floats and read and all(_only_cast(part.ref, stage) for stage in (ids, dense))
        shape = () if part.single else (part.stop - part.start,)
        datatype = "INT64" if is_ids else packed.datatype
        inputs[part.ref] = Input(part.ref.name, "tensor", datatype, shape, optional=not read)

    # If a lookup's ids are exactly one integer part, the lookup reads that input directly.
    casts = {node.ref: node.args[0] for node in ids.nodes if _casts_to_ids(node)}
    direct = {
        output: source.name
        for output, ref in ids.outputs.items()
        if (source := casts.get(ref, ref)) in inputs and inputs[source].datatype.startswith("INT")
    }
    ids = Stage(ids.nodes, {k: ref for k, ref in ids.outputs.items() if k not in direct}).pruned()
    manifest = replace(
        manifest,
        inputs=tuple(n for i in manifest.inputs for n in (inputs.values() if i is packed else [i])),
        features=tuple(replace(f, ids=direct.get(f.ids, f.ids)) for f in manifest.features),
    )
    return replace(model, manifest=manifest, graph=Graph(ids, dense, graph.constants))


def _read_parts(stage: Stage, packed: Input, parts: Sequence[_Part]) -> Stage:
    """Redirects each read of `packed` to the one part that covers it, or to all parts joined."""
    whole = Ref("input", packed.name)
    matrices = {
        part: Node(f"{whole.name}:{part.ref.name}", "aten.unsqueeze.default", [part.ref, 1])
        for part in parts
        if part.single
    }
    as_matrix = {part: matrices[part].ref if part.single else part.ref for part in parts}
    joined = Node(f"{whole.name}:joined", "aten.cat.default", [list(as_matrix.values()), 1])
    nodes, same = [*matrices.values(), joined], {whole: joined.ref}
    for original in stage.nodes:
        node = original.with_refs(lambda ref: same.get(ref, ref))
        if node.family == "slice" and node.args == [joined.ref, 0, 0, sys.maxsize]:
            same[node.ref] = joined.ref
            continue
        if node.family in ("new_full", "new_ones", "new_zeros") and node.args[0] == joined.ref:
            # Such a call reads only the input's type, which must not keep the ids as floats.
            kwargs = {"dtype": TORCH_TYPES[packed.datatype], "device": DEVICE} | node.kwargs
            node = Node(node.name, node.op.replace("new_", ""), node.args[1:], kwargs)
        span = _columns_taken(node, parts[-1].stop) if node.args[:1] == [joined.ref] else None
        part = next((p for p in parts if span and p.start <= span[0] and span[1] <= p.stop), None)
        if not span or not part:
            nodes.append(node)
        elif node.family == "select" and part.single:
            same[node.ref] = part.ref
        elif node.family == "slice" and span == (part.start, part.stop):
            same[node.ref] = as_matrix[part]
        else:
            within = [index - part.start for index in span[: 1 + (node.family == "slice")]]
            nodes.append(Node(node.name, node.op, [part.ref, 1, *within]))
    return Stage(nodes, {name: same.get(ref, ref) for name, ref in stage.outputs.items()}).pruned()


def _columns_taken(node: Node, width: int) -> tuple[int, int] | None:
    match node.family, *node.args[1:]:
        case "select", 1 | -1, int(index):
            return index % width, index % width + 1
        case "slice", 1 | -1, int() | None as start, int() | None as stop:
            first, last, _ = slice(start, stop).indices(width)
            return (first, last) if first < last else None
    return None


def _casts_to_ids(node: Node) -> bool:
    return node.family == "_to_copy" and node.kwargs.get("dtype") in (torch.int32, torch.int64)


def _only_cast(source: Ref, stage: Stage) -> bool:
    return source not in stage.outputs.values() and all(
        _casts_to_ids(node) or (node.family in allowed_ops.VIEWS and _only_cast(node.ref, stage))
        for node in stage.nodes
        if source in node.reads()
    )
