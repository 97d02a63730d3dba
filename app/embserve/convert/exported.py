"""From `torch.export`'s form of a model to embserve's nodes, with nothing cut out yet."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from embserve.errors import ModelError, first_line
from embserve.model.graph import DEVICE, ROWS, Node, Ref, Stage


@dataclass(frozen=True)
class Lowered:
    nodes: list[Node]
    outputs: list[Ref]
    constants: dict[str, torch.Tensor]
    # What export knew of each input and node: a tensor with symbolic sizes and no data.
    traced: dict[Ref, Any]


def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    """Exports in eval mode, leaving free the rows, and the length of any possible sequence."""
    tensors = [
        leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
    ]
    id_shapes = {tensor.shape for tensor in tensors if not tensor.is_floating_point()}
    free: Any = torch.export.ShapesCollection()
    for tensor in tensors:
        if tensor.dim() == 0 or len(tensor) < 2:
            raise ModelError("each example input needs two or more rows, or export fixes its size")
        axes = range(tensor.dim() if tensor.shape in id_shapes else 1)
        free[tensor] = dict.fromkeys(axes, Dim.AUTO)
    modes = {part: part.training for part in module.modules()}
    try:
        return torch.export.export(
            module.eval(), tuple(args), dict(kwargs or {}), dynamic_shapes=free
        )
    except Exception as error:
        raise ModelError(f"torch.export can't trace the model: {first_line(error)}") from error
    finally:
        for part, training in modes.items():
            part.training = training


def lower(exported: ExportedProgram, inputs: Sequence[Ref]) -> Lowered:
    """`inputs` says what each of the program's flattened inputs is to be called."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch warns about its own tree specs.
        program = exported.run_decompositions({})
    signature = program.graph_signature
    if changed := [
        spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT
    ]:
        raise ModelError(f"the model changes {changed[0]!r} as it runs: export it after `.eval()`")

    refs, constants = _name_placeholders(program, inputs)
    nodes, traced = [], {}
    for fx_node in program.graph.nodes:
        if fx_node.op == "call_function":
            refs[fx_node.name] = Ref("node", fx_node.name)
            nodes.append(_lower_node(fx_node, refs))
        elif fx_node.op == "get_attr":
            raise ModelError(
                "the model holds a nested graph, such as torch.cond or an autocast region"
            )
        if fx_node.name in refs:
            traced[refs[fx_node.name]] = fx_node.meta.get("val")
    outputs = _lower_argument(program.graph.output_node().args[0], refs)
    if not all(isinstance(traced.get(ref), torch.Tensor) for ref in outputs):
        raise ModelError("every output of the model must be a tensor")
    # Pruning drops export's own assertions, which hold for any batch that the manifest allows.
    stage = Stage(nodes, {str(index): ref for index, ref in enumerate(outputs)}).pruned()
    return Lowered(stage.nodes, outputs, constants, traced)


def is_fixed(size: int | torch.SymInt) -> bool:
    """A size that was left free can still have turned out to have one value."""
    return str(size).isdigit()


def count_rows_directly(nodes: Sequence[Node], extra_rows: Mapping[Ref, int]) -> list[Node]:
    """Makes the length of these inputs the batch's rows plus a constant, so as not to read them."""
    return [
        Node(node.name, "operator.add", [ROWS, extra_rows[node.args[0]]])
        if node.family == "sym_size" and node.args[0] in extra_rows and node.args[1] == 0
        else node
        for node in nodes
    ]


def input_names(exported: ExportedProgram) -> list[str]:
    """The user's own argument names and dict keys, which export mangles."""
    spec = exported.call_spec.in_spec
    args, kwargs = pytree.tree_unflatten(range(spec.num_leaves), spec)
    signature = exported.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"input_{i}" for i in range(len(args))]
    paths = _paths(dict(zip(names, args, strict=False)) | kwargs)
    # A dict's keys stand alone, unless that would make two inputs alike.
    short = [path[1:] if len(path) > 1 and not path[1].isdigit() else path for path in paths]
    return ["_".join(path) for path in (short if len(set(short)) == len(short) else paths)]


def output_names(exported: ExportedProgram) -> list[str]:
    spec = exported.call_spec.out_spec
    paths = _paths(pytree.tree_unflatten(range(spec.num_leaves), spec))
    return [
        "_".join(path) if path and not path[0].isdigit() else f"output_{index}"
        for index, path in enumerate(paths)
    ]


def _paths(tree: Any) -> list[tuple[str, ...]]:
    def text(key: Any) -> str:
        return str(
            next(getattr(key, kind) for kind in ("key", "idx", "name") if hasattr(key, kind))
        )

    return [tuple(map(text, path)) for path, _ in pytree.tree_leaves_with_path(tree)]


def _name_placeholders(
    program: ExportedProgram, inputs: Sequence[Ref]
) -> tuple[dict[str, Ref], dict[str, torch.Tensor]]:
    refs, constants = {}, {}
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
        # Tied weights go by the first of their names.
        name = first_names.setdefault(
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), target
        )
        constants[name] = tensor.detach().cpu()
        refs[spec.arg.name] = Ref("constant", name)
    return refs, constants


def _lower_node(fx_node: torch.fx.Node, refs: Mapping[str, Ref]) -> Node:
    target: Any = fx_node.target
    is_aten = isinstance(target, torch._ops.OpOverload)
    op = str(target) if is_aten else f"{target.__module__.lstrip('_')}.{target.__name__}"
    args = _lower_argument(fx_node.args, refs)
    if op == "aten.squeeze.default":
        # A bare squeeze would also take the rows from a batch of one.
        sizes = fx_node.all_input_nodes[0].meta["val"].shape
        op = "aten.squeeze.dims"
        args.append([axis for axis, size in enumerate(sizes) if is_fixed(size) and size == 1])
    kwargs = {key: _lower_argument(value, refs) for key, value in fx_node.kwargs.items()}
    return Node(fx_node.name, op, args, kwargs)


def _lower_argument(value: Any, refs: Mapping[str, Ref]) -> Any:
    if isinstance(value, torch.fx.Node):
        return refs[value.name]
    if isinstance(value, list | tuple):
        return [_lower_argument(item, refs) for item in value]
    return DEVICE if isinstance(value, torch.device) else value
