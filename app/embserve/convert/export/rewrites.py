"""Rewrites the lookups and outputs that the server can't take in the form that the model has."""

import math
from dataclasses import replace
from typing import Any

from embserve.convert.export.bags import weights_of
from embserve.convert.export.folded_rows import folded_input, scatterer
from embserve.convert.export.program import Lowered
from embserve.convert.export.symbolic_sizes import is_fixed
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import Node, Ref, Stage, substitute

_SUM, _MEAN, _MAX = range(3)


class _Writer:
    """Builds a program node by node, and traces the shape of each new node."""

    def __init__(self, program: Lowered) -> None:
        self.program = replace(
            program,
            nodes=[],
            traced=dict(program.traced),
            functions=dict(program.functions),
            lines=dict(program.lines),
        )

    def add(self, origin: Ref, op: str, *args: Any) -> Ref:
        """Appends a node that does part of the work of `origin`."""
        program = self.program
        node = Node(f"{origin.name}:{len(program.nodes)}", f"aten.{op}", list(args))
        function = program.functions[node.ref] = allowed_ops.resolve(node.op)
        program.traced[node.ref] = function(*substitute(node.args, program.traced.__getitem__))
        program.lines[node.ref] = program.line(origin)
        program.nodes.append(node)
        return node.ref

    def rename_last(self, origin: Ref) -> None:
        """Lets the last node take the place of `origin`."""
        last = self.program.nodes.pop()
        self.program.nodes.append(replace(last, name=origin.name))
        self.program.functions[origin] = self.program.functions[last.ref]

    def sizes(self, origin: Ref, tensor: Ref, axes: range) -> list[Any]:
        shape = self.program.traced[tensor].shape
        return [
            int(shape[axis])
            if is_fixed(shape[axis])
            else self.add(origin, "sym_size.int", tensor, axis)
            for axis in axes
        ]

    def by_row(self, origin: Ref, flat: Ref, given: Ref) -> Ref:
        """Reshapes [B * N, ...] to [B, N, ...]. The input `given` has B rows."""
        rest = self.sizes(origin, flat, range(1, self.program.traced[flat].dim()))
        rows = self.sizes(origin, given, range(1))
        return self.add(origin, "reshape.default", flat, [*rows, -1, *rest])


def with_rows_in_outputs(program: Lowered, names: list[str]) -> Lowered:
    """Turns each output of the shape [B * N, ...], as after `scores.view(-1)`, into [B, N, ...]."""
    writer, outputs = _Writer(program), []
    writer.program.nodes.extend(program.nodes)
    for name, output in zip(names, program.outputs, strict=True):
        given = folded_input(program, output)
        if given and (node := scatterer(program, output, given)):
            raise ModelError(
                f"output {name!r} has several entries for each row of the batch, which lie apart: "
                f"give it the shape [B, N], as `torch.stack(parts, 1)` does{program.line(node.ref)}"
            )
        outputs.append(writer.by_row(output, output, given) if given else output)
    return replace(writer.program, outputs=outputs)


def with_plain_bags(program: Lowered) -> Lowered:
    """Pools in the dense stage wherever a matrix of ids needs more than the lookup's pooling."""
    nodes, writer = {node.ref: node for node in program.nodes}, _Writer(program)
    for node in program.nodes:
        call = nodes.get(node.args[0]) if node.op == "operator.getitem" else None
        is_bag = call and call.family == "embedding_bag" and node.args[1] == 0
        if call and is_bag and (ids := _matrix_to_pool(program, nodes, call)):
            _pool(writer, node.ref, call, ids)
            writer.rename_last(node.ref)
        else:
            writer.program.nodes.append(node)
    return writer.program.pruned()


def _matrix_to_pool(program: Lowered, nodes: dict[Ref, Node], call: Node) -> Ref | None:
    flattening = nodes.get(call.args[1])
    if not flattening or flattening.family not in allowed_ops.RESHAPES:
        return None
    ids: Ref = flattening.args[0]
    if program.traced[ids].dim() != 2 or program.inputs_behind(call.args[2]):
        return None
    weights = weights_of(call)
    behind = Stage(program.nodes, {"": weights} if weights else {}).pruned()
    is_learnt = any(program.constants[r.name].is_floating_point() for r in behind.reads("constant"))
    is_plain = call.argument(4, "mode", _SUM) != _MAX and not is_learnt
    is_per_row = program.inputs_behind(ids) and not folded_input(program, ids)
    return None if is_plain and is_per_row else ids


def _pool(writer: _Writer, origin: Ref, call: Node, ids: Ref) -> None:
    def add(op: str, *args: Any) -> Ref:
        return writer.add(origin, op, *args)

    table, mode, padding = (
        call.args[0],
        call.argument(4, "mode", _SUM),
        call.argument(8, "padding_idx"),
    )
    vectors = add("embedding.default", table, ids)
    if weights := weights_of(call):
        shape = [*writer.sizes(origin, ids, range(2)), 1]
        vectors = add("mul.Tensor", vectors, add("reshape.default", weights, shape))
    if padding is None:
        add(("sum.dim_IntList", "mean.dim", "amax.default")[mode], vectors, [1])
        return
    padded = add("eq.Scalar", ids, padding % writer.program.traced[table].shape[0])
    hidden = add("unsqueeze.default", padded, 2)
    if mode == _MAX:
        largest = add("amax.default", add("masked_fill.Scalar", vectors, hidden, -math.inf), [1])
        add("masked_fill.Scalar", largest, add("all.dim", hidden, 1), 0)
        return
    total = add("sum.dim_IntList", add("masked_fill.Scalar", vectors, hidden, 0), [1])
    if mode == _MEAN:
        counts = add("sum.dim_IntList", add("logical_not.default", hidden), [1])
        add("div.Tensor", total, add("clamp_min.default", counts, 1))


def with_rows_in_ids(program: Lowered) -> Lowered:
    """Gives the batch its own axis in ids that the model computes after flattening the batch."""
    nodes, writer = {node.ref: node for node in program.nodes}, _Writer(program)
    for node in program.nodes:
        ids = node.args[1] if node.family == "embedding" else None
        source = ids
        # The lookup undoes a mere reshaping itself, which lets it read an input directly.
        while source in nodes and nodes[source].family in allowed_ops.RESHAPES:
            source = nodes[source].args[0]
        given = ids and source and folded_input(program, source) and folded_input(program, ids)
        if not (ids and given and program.inputs_behind(ids)) or scatterer(program, ids, given):
            writer.program.nodes.append(node)
            continue
        rows = writer.by_row(node.ref, ids, given)
        vectors = writer.add(node.ref, "embedding.default", node.args[0], rows)
        rest = writer.sizes(node.ref, vectors, range(2, writer.program.traced[vectors].dim()))
        writer.add(node.ref, "reshape.default", vectors, [-1, *rest])
        writer.rename_last(node.ref)
    return writer.program
