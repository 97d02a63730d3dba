"""Converts an exported program to embserve's graph nodes."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from embserve.convert.export import recurrent, structures, user_lines
from embserve.convert.export.entry import PREFIX
from embserve.convert.export.folding import fold_weights
from embserve.convert.export.program import HALF_TYPES, Lowered
from embserve.convert.export.tracing import export as export
from embserve.errors import ModelError, first_line
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Node, Ref, find_all

# The cut replaces these operations or explains them, which it couldn't do with their parts.
_KEPT_WHOLE = ("embedding_bag", "dropout", "batch_norm")
# Export's default rules leave these operations whole.
_UPSAMPLING = [
    getattr(torch.ops.aten, f"upsample_{kind}")
    for kind in ("nearest1d", "nearest2d", "nearest3d", "bilinear2d", "bicubic2d", "trilinear3d")
]
# A stored graph must not read memory that another request has left behind.
_CLEARED = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}


def lower(exported: ExportedProgram, inputs: Sequence[Ref]) -> Lowered:
    """Converts the program to nodes. `inputs` has a reference for each flattened input."""
    program = _lower(_decomposed(exported, {}), inputs)
    if any(_is_foreign(node.op) for node in program.nodes):
        # Torch can write many of its rarer operations with common ones.
        rules = torch.export.default_decompositions().materialize()
        rules |= get_decompositions(_UPSAMPLING)
        with suppress(ModelError):
            foreign = {op: rule for op, rule in rules.items() if _is_foreign(str(op))}
            return _lower(_decomposed(exported, foreign), inputs)
    return program


def _is_foreign(op: str) -> bool:
    return not allowed_ops.is_allowed(op) and not any(word in op for word in _KEPT_WHOLE)


def _decomposed(exported: ExportedProgram, rules: dict[Any, Any]) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch warns about its own tree specs.
            lowered: ExportedProgram = exported.run_decompositions(rules)
            return lowered
    except Exception as error:
        raise ModelError(f"torch.export can't lower the model: {first_line(error)}") from error


def _lower(program: ExportedProgram, inputs: Sequence[Ref]) -> Lowered:
    results = []
    specs = program.graph_signature.output_specs
    for spec, result in zip(specs, program.graph.output_node().args[0], strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(result)
        elif spec.kind != OutputKind.USER_INPUT_MUTATION and not _renorms(result):
            raise ModelError(
                f"the model changes {weight_name(str(spec.target))!r} as it runs, as batch norm "
                "does in training mode, where it mixes the rows of a batch: export the model after "
                "`.eval()`" + _line(result)
            )

    refs, held = _name_placeholders(program, inputs)
    constants = {name: _on_host(tensor.detach()) for name, tensor in held.items()}
    nodes, traced, functions, lines, renorms = [], {}, {}, {}, {}
    for fx_node in program.graph.nodes:
        if fx_node.target is torch.ops.aten.detach.default:
            refs[fx_node.name] = refs[fx_node.args[0].name]
        elif _renorms(fx_node) and (table := refs[fx_node.args[0].name]).kind == "constant":
            # `max_norm` rescales each row when it is first read, so all rows are rescaled now.
            _, _, max_norm, power = fx_node.args
            constants[table.name] = constants[table.name].renorm(power, 0, max_norm)
            refs[fx_node.name], renorms[table.name] = table, (float(power), float(max_norm))
        elif fx_node.op == "call_function":
            ref = refs[fx_node.name] = Ref("node", fx_node.name)
            respelt = _respelt(fx_node, refs)
            nodes.append(respelt or _lower_node(fx_node, refs))
            functions[ref] = allowed_ops.resolve(respelt.op) if respelt else fx_node.target
            lines[ref] = _line(fx_node)
        elif fx_node.op == "get_attr":
            raise ModelError(
                "the model holds a nested graph, such as torch.cond or an autocast region"
            )
        if fx_node.name in refs:
            traced[refs[fx_node.name]] = fx_node.meta.get("val")
    outputs = _lower_argument(results, refs)
    if not all(isinstance(traced.get(ref), torch.Tensor) for ref in outputs):
        raise ModelError("every output of the model must be a tensor")
    # Pruning drops export's own assertions, which hold for any batch that the manifest allows.
    lowered = Lowered(
        nodes, outputs, constants, traced, functions, lines, held=held, renorms=renorms
    )
    return fold_weights(lowered.pruned())


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps a tensor that repeats one number, as a stand-in for a table does, from growing."""
    is_one_number = tensor.dim() == 2 and not any(tensor.stride())
    return tensor[:1, :1].cpu().expand(tensor.shape) if is_one_number else tensor.cpu()


def _renorms(fx_node: torch.fx.Node) -> bool:
    return fx_node.target is torch.ops.aten.embedding_renorm.default


def _line(fx_node: torch.fx.Node) -> str:
    """Quotes the user's line. A saved program holds only export's own record of the stack."""
    if line := fx_node.meta.get("custom", {}).get("line"):
        return str(line)
    return user_lines.last_in(fx_node.meta.get("stack_trace") or "")


def as_function(exported: ExportedProgram) -> Callable[[Sequence[Any]], list[Any]]:
    """Returns the program as a function on flat lists, without the guards that refuse one row."""
    held = {**exported.state_dict, **exported.constants}
    signature = exported.graph_signature

    def call(leaves: Sequence[Any]) -> list[Any]:
        given = iter(leaves)
        arguments = [
            next(given) if spec.kind == InputKind.USER_INPUT else held[str(spec.target)]
            for spec in signature.input_specs
        ]
        results = zip(signature.output_specs, exported.graph_module(*arguments), strict=True)
        return [result for spec, result in results if spec.kind == OutputKind.USER_OUTPUT]

    return call


def input_names(exported: ExportedProgram) -> list[str]:
    """Returns the user's own argument names and dict keys, which export's placeholders mangle."""
    spec = exported.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    signature = exported.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"input_{i}" for i in range(len(args))]
    named = dict(zip(names, args, strict=False)) | kwargs
    return structures.input_names(structures.leaf_paths(named))


def output_names(exported: ExportedProgram) -> list[str]:
    spec = exported.call_spec.out_spec
    results = pytree.tree_unflatten(range(spec.num_leaves), spec)
    return structures.output_names(structures.leaf_paths(results))


def weight_name(target: str) -> str:
    """Returns a weight's path in the user's module, without the parts that wrappers add."""
    return target.removeprefix(PREFIX).replace("_orig_mod.", "")


def memory_of(tensor: torch.Tensor) -> object:
    """Returns a key that is equal for tied weights, even if they are different objects."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _name_placeholders(
    program: ExportedProgram, inputs: Sequence[Ref]
) -> tuple[dict[str, Ref], dict[str, torch.Tensor]]:
    refs, held = {}, {}
    user_inputs = iter(inputs)
    first_names: dict[object, str] = {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            refs[spec.arg.name] = next(user_inputs)
            continue
        target = str(spec.target)
        tensor = program.state_dict.get(target, program.constants.get(target))
        if not isinstance(tensor, torch.Tensor):
            raise ModelError(f"the model holds {target!r}, which is not a tensor")
        # Tied weights are stored once, under the first of their names.
        name = first_names.setdefault(memory_of(tensor), weight_name(target))
        held[name] = tensor
        refs[spec.arg.name] = Ref("constant", name)
    return refs, held


def _respelt(fx_node: torch.fx.Node, refs: Mapping[str, Ref]) -> Node | None:
    node = _lower_node(fx_node, refs)
    if own := recurrent.as_aten(node):
        return own
    if node.op in _CLEARED:
        kwargs = {key: value for key, value in node.kwargs.items() if key != "memory_format"}
        return Node(node.name, _CLEARED[node.op], node.args, kwargs)
    source = next(iter(fx_node.all_input_nodes), None)
    if source and str(fx_node.target).startswith("aten.squeeze."):
        # A squeeze would also remove the batch axis from a batch of one row.
        sizes = source.meta["val"].shape
        named = find_all(int, fx_node.args[1]) if fx_node.args[1:] else range(len(sizes))
        axes = [axis % len(sizes) for axis in named if sizes and str(sizes[axis]) == "1"]
        if fx_node.args[1:] and len(axes) == len(named):
            return None
        return Node(fx_node.name, "aten.squeeze.dims", [refs[source.name], axes])
    if source and source.target is torch.ops.aten.split_with_sizes.default:
        # A slice states its columns, which fusion and the spec's `columns` both need to know.
        split, (_, index) = _lower_node(source, refs), _lower_argument(fx_node.args, refs)
        whole, counts = split.args[:2]
        if all(isinstance(count, int) for count in counts):
            span = sum(counts[:index]), sum(counts[:index]) + counts[index]
            return Node(
                fx_node.name, "aten.slice.Tensor", [whole, split.argument(2, "dim", 0), *span]
            )
    return None


def _lower_node(fx_node: torch.fx.Node, refs: Mapping[str, Ref]) -> Node:
    target: Any = fx_node.target
    is_aten = isinstance(target, torch._ops.OpOverload)
    op = str(target) if is_aten else f"{target.__module__.lstrip('_')}.{target.__name__}"
    args = _lower_argument(fx_node.args, refs)
    kwargs = {key: _lower_argument(value, refs) for key, value in fx_node.kwargs.items()}
    return Node(fx_node.name, op, args, kwargs)


def _lower_argument(value: Any, refs: Mapping[str, Ref]) -> Any:
    if isinstance(value, torch.fx.Node):
        return refs[value.name]
    if isinstance(value, list | tuple):
        return [_lower_argument(item, refs) for item in value]
    if isinstance(value, torch.dtype) and value in HALF_TYPES:
        return torch.float32
    return DEVICE if isinstance(value, torch.device) else value
