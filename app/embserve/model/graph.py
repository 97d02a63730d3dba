"""A model's stored computation, `dense(inputs, lookup(ids(inputs)))`, and its JSON form."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, get_args

import torch

from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.table_product import TABLE_CONSTANT, TABLE_PRODUCT
from embserve.tables.rows import Table

# `weights` means a bag's weights, `rows` the batch size, and `device` the device of the stage.
Kind = Literal["node", "constant", "input", "weights", "feature", "rows", "device"]
_TORCH_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_LOGARITHMS = ("log", "log10", "log1p", "log2")
T = TypeVar("T")


@dataclass(frozen=True, order=True)
class Ref:
    kind: Kind
    name: str = ""


ROWS = Ref("rows")
DEVICE = Ref("device")


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    args: list[Any]  # Each argument is a `Ref`, a plain value, or a list of arguments.
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def ref(self) -> Ref:
        return Ref("node", self.name)

    @property
    def family(self) -> str:
        """`linear` for `aten.linear.default`. An operation outside ATen keeps its whole name."""
        return self.op.split(".")[1] if self.op.startswith("aten.") else self.op

    def reads(self) -> list[Ref]:
        return find_all(Ref, [self.args, *self.kwargs.values()])

    def with_refs(self, change: Callable[[Ref], Any]) -> "Node":
        kwargs = {key: substitute(value, change) for key, value in self.kwargs.items()}
        return Node(self.name, self.op, substitute(self.args, change), kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass(frozen=True)
class Stage:
    nodes: list[Node]
    outputs: dict[str, Ref]

    def uses(self) -> Counter[Ref]:
        """Counts how often the nodes and the outputs read each value."""
        refs = [ref for node in self.nodes for ref in node.reads()]
        return Counter([*refs, *self.outputs.values()])

    def reads(self, *kinds: Kind) -> list[Ref]:
        """Returns the values of these kinds that the stage reads, in order of first use."""
        return [ref for ref in self.uses() if ref.kind in kinds]

    def inputs_behind(self) -> dict[str, set[str]]:
        """Maps each output to the inputs whose values (not only their sizes) it depends on."""
        behind = {ref: {ref.name} for ref in self.reads("input")}
        for node in self.nodes:
            if node.family not in allowed_ops.SIZES:
                behind[node.ref] = {name for ref in node.reads() for name in behind.get(ref, ())}
        return {name: behind.get(ref, set()) for name, ref in self.outputs.items()}

    def with_refs(self, change: Callable[[Ref], Ref]) -> "Stage":
        nodes = [node.with_refs(change) for node in self.nodes]
        return Stage(nodes, {name: change(ref) for name, ref in self.outputs.items()})

    def pruned(self) -> "Stage":
        """Returns the stage without the nodes that no output needs."""
        needed = set(self.outputs.values())
        kept = []
        for node in reversed(self.nodes):
            if node.ref in needed:
                kept.append(node)
                needed.update(node.reads())
        return Stage(kept[::-1], self.outputs)


@dataclass(frozen=True)
class Graph:
    ids: Stage  # Usually empty.
    dense: Stage
    constants: dict[str, torch.Tensor]

    def to_json(self) -> dict[str, Any]:
        return {"ids": _stage_to_json(self.ids), "dense": _stage_to_json(self.dense)}

    @staticmethod
    def from_json(stored: Any, constants: dict[str, torch.Tensor]) -> "Graph":
        try:
            ids, dense = _stage_from_json(stored["ids"]), _stage_from_json(stored["dense"])
            return Graph(ids, dense, constants)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ModelError(f"graph.json is malformed: {error!r}") from error

    @property
    def stored_constants(self) -> dict[str, torch.Tensor]:
        return {name: own for name, own in self.constants.items() if name != TABLE_CONSTANT}

    def scoring(self, table: Table) -> "Graph":
        """Returns a graph whose table product reads this table's memory."""
        nodes = [
            replace(node, kwargs=node.kwargs | {"row_type": table.dtype})
            if node.op == TABLE_PRODUCT
            else node
            for node in self.dense.nodes
        ]
        constants = self.constants | {TABLE_CONSTANT: table.data}
        return Graph(self.ids, Stage(nodes, self.dense.outputs), constants)

    def masks(self, output: str) -> bool:
        """Whether the model may set an output to -inf on purpose: by a constant or a logarithm."""
        stage = Stage(self.dense.nodes, {output: self.dense.outputs[output]}).pruned()
        numbers = [find_all(float, [node.args, *node.kwargs.values()]) for node in stage.nodes]
        constants, read = self.stored_constants, stage.reads("constant")
        return (
            any(math.isinf(number) for own in numbers for number in own)
            or any(node.family in _LOGARITHMS for node in stage.nodes)
            or any(constants[ref.name].isinf().any() for ref in read if ref.name in constants)
        )

    def check(self, inputs: Iterable[Ref], features: Iterable[Ref]) -> None:
        """Raises ModelError if a node uses a forbidden operation or reads an undefined value."""
        given = {ROWS, DEVICE, *inputs, *(Ref("constant", name) for name in self.constants)}
        for stage, known in (self.ids, given), (self.dense, given | set(features)):
            for node in stage.nodes:
                allowed_ops.resolve(node.op)
                _require_known(node.reads(), known)
                known = known | {node.ref}
            _require_known(stage.outputs.values(), known)


def substitute(value: Any, change: Callable[[Ref], Any]) -> Any:
    if type(value) is Ref:
        return change(value)
    return [substitute(item, change) for item in value] if type(value) is list else value


def find_all(kind: type[T], value: Any) -> list[T]:
    """Returns every instance of `kind` in a value, which may be nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [found for item in value for found in find_all(kind, item)]
    return [value] if isinstance(value, kind) else []


def _require_known(refs: Iterable[Ref], known: set[Ref]) -> None:
    for ref in refs:
        if ref not in known:
            raise ModelError(f"the graph reads the {ref.kind} {ref.name!r}, which the model lacks")


def _stage_to_json(stage: Stage) -> dict[str, Any]:
    nodes = []
    for node in stage.nodes:
        stored = {"name": node.name, "op": node.op, "args": _encode(node.args)}
        kwargs = {key: _encode(value) for key, value in node.kwargs.items()}
        nodes.append(stored | {"kwargs": kwargs} if kwargs else stored)
    return {"nodes": nodes, "outputs": {name: _encode(ref) for name, ref in stage.outputs.items()}}


def _stage_from_json(stored: Mapping[str, Any]) -> Stage:
    nodes = [
        Node(
            str(node["name"]),
            str(node["op"]),
            _decode(list(node["args"])),
            {key: _decode(value) for key, value in node.get("kwargs", {}).items()},
        )
        for node in stored["nodes"]
    ]
    return Stage(nodes, {name: _decode(dict(ref)) for name, ref in stored["outputs"].items()})


def _encode(value: Any) -> Any:
    match value:
        case Ref(kind, name):
            return {kind: name}
        case list():
            return [_encode(item) for item in value]
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case _ if isinstance(value, _TORCH_ENUMS):
            return {"torch": str(value).removeprefix("torch.")}
    raise ModelError(f"a graph can't hold the argument {value!r}")


def _decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_decode(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    ((kind, name),) = stored.items()
    if kind in get_args(Kind):
        return Ref(kind, str(name))
    if kind == "float":
        return float(name)
    if kind == "torch" and isinstance(vars(torch).get(name), _TORCH_ENUMS):
        return vars(torch)[name]
    raise ValueError(f"unknown argument {stored}")
