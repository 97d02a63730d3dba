"""Exports a module, and converts the exported program to embserve's graph nodes."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from embserve import torch_errors
from embserve.convert.export import structures
from embserve.convert.export.entry import PREFIX
from embserve.errors import ModelError, first_line
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Node, Ref, Stage, substitute

HALF_TYPES = (torch.float16, torch.bfloat16)
DATA_DEPENDENT = (
    "a shape or a branch in the model depends on its data, as `h[:, :lengths.max()]` does, so a "
    "row's answer would depend on its batch: use a mask"
)


@dataclass(frozen=True)
class Lowered:
    """A whole model as graph nodes, before it is cut. Half precision is widened to fp32."""

    nodes: list[Node]
    outputs: list[Ref]
    constants: dict[str, torch.Tensor]
    # Export's record of each input and node, usually a tensor with symbolic sizes and no data.
    traced: dict[Ref, Any]
    # Holds every node's function, even if the server doesn't allow the operation.
    functions: dict[Ref, Callable[..., Any]]

    def inputs_behind(self, ref: Ref) -> list[Ref]:
        """Returns the inputs whose values, and not just sizes, reach `ref`."""
        nodes = [node for node in self.nodes if node.family not in allowed_ops.SIZES]
        return Stage(nodes, {"": ref}).pruned().reads("input")

    def evaluate(self, ref: Ref, values: dict[Ref, Any]) -> Any:
        """Computes `ref`. `values` must hold the inputs, and caches every intermediate result."""

        def fetch(read: Ref) -> Any:
            if read == DEVICE:
                return torch.device("cpu")
            return self.constants[read.name] if read.kind == "constant" else values[read]

        for node in Stage([n for n in self.nodes if n.ref not in values], {"": ref}).pruned().nodes:
            kwargs = {key: substitute(value, fetch) for key, value in node.kwargs.items()}
            values[node.ref] = self.functions[node.ref](*substitute(node.args, fetch), **kwargs)
        return fetch(ref)


def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    """Exports in eval mode, with a dynamic batch size and dynamic lengths for likely sequences."""
    # Export treats a tensor that is passed twice as one input, so each argument is cloned.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, torch.clone, (tuple(args), dict(kwargs or {}))
    )
    tensors = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    sequences = {tensor.shape[:2] for tensor in tensors if not tensor.is_floating_point()}
    free: Any = torch.export.ShapesCollection()
    for tensor in tensors:
        if tensor.dim() == 0 or len(tensor) < 2:
            continue
        is_sequence = tensor.shape[:2] in sequences and tensor.dim() > 1 and tensor.shape[1] > 1
        free[tensor] = dict.fromkeys(range(1 + is_sequence), Dim.AUTO)
    try:
        with in_eval_mode(module):
            return torch.export.export(module, args, kwargs, dynamic_shapes=free)
    except Exception as error:
        if torch_errors.is_data_dependent(error):
            raise ModelError(DATA_DEPENDENT) from error
        raise ModelError(f"torch.export can't trace the model: {first_line(error)}") from error


@contextmanager
def in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def lower(exported: ExportedProgram, inputs: Sequence[Ref]) -> Lowered:
    """Converts the program to nodes. `inputs` has a reference for each flattened input."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch warns about its own tree specs.
            program = exported.run_decompositions({})
    except Exception as error:
        raise ModelError(f"torch.export can't lower the model: {first_line(error)}") from error
    results = []
    specs = program.graph_signature.output_specs
    for spec, result in zip(specs, program.graph.output_node().args[0], strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            results.append(result)
        elif spec.kind != OutputKind.USER_INPUT_MUTATION:
            raise ModelError(
                f"the model changes {spec.target!r} as it runs, as batch norm does in training "
                "mode, where it mixes the rows of a batch: export the model after `.eval()`"
            )

    refs, constants = _name_placeholders(program, inputs)
    nodes, traced, functions = [], {}, {}
    for fx_node in program.graph.nodes:
        if fx_node.op == "call_function":
            ref = refs[fx_node.name] = Ref("node", fx_node.name)
            respelt = _respelt(fx_node, refs)
            nodes.append(respelt or _lower_node(fx_node, refs))
            functions[ref] = allowed_ops.resolve(respelt.op) if respelt else fx_node.target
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
    stage = Stage(nodes, {str(index): ref for index, ref in enumerate(outputs)}).pruned()
    return Lowered(stage.nodes, outputs, constants, traced, functions)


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


def is_fixed(size: int | torch.SymInt) -> bool:
    """Whether the size is a constant. Export may find that a dynamic size has only one value."""
    return str(size).isdigit()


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
        # Tied weights are stored once, under the first of their names.
        name = first_names.setdefault(
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), weight_name(target)
        )
        constants[name] = tensor.detach().cpu()
        refs[spec.arg.name] = Ref("constant", name)
    return refs, constants


def _respelt(fx_node: torch.fx.Node, refs: Mapping[str, Ref]) -> Node | None:
    source = next(iter(fx_node.all_input_nodes), None)
    if source and fx_node.target is torch.ops.aten.squeeze.default:
        # `squeeze()` without axes would also remove the batch axis from a batch of one row.
        sizes = source.meta["val"].shape
        axes = [axis for axis, size in enumerate(sizes) if is_fixed(size) and size == 1]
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
