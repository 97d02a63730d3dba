"""A model's stored computation, `dense(inputs, lookup(ids(inputs)))`, and its JSON form."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch

from embserve.errors import ModelError
from embserve.model import allowed_ops

# `weights` is a bag input's weights, `rows` the batch's size, and `device` where the stage runs.
Kind = Literal["node", "constant", "input", "weights", "feature", "rows", "device"]
_TORCH_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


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
    args: list[Any]  # References, plain values, and lists of them.
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def ref(self) -> Ref:
        return Ref("node", self.name)

    @property
    def family(self) -> str:
        return allowed_ops.family(self.op)

    def reads(self) -> list[Ref]:
        return list(_refs_in([self.args, list(self.kwargs.values())]))

    def with_refs(self, change: Callable[[Ref], Any]) -> "Node":
        kwargs = {key: substitute(value, change) for key, value in self.kwargs.items()}
        return Node(self.name, self.op, substitute(self.args, change), kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@dataclass(frozen=True)
class Stage:
    nodes: list[Node]
    outputs: dict[str, Ref]

    def reads(self, *kinds: Kind) -> list[Ref]:
        """What it needs of these kinds, in order of first use."""
        refs = [ref for node in self.nodes for ref in node.reads()] + list(self.outputs.values())
        return list(dict.fromkeys(ref for ref in refs if ref.kind in kinds))

    def inputs_behind(self) -> dict[str, set[str]]:
        """For each output, the inputs whose values, and not just sizes, reach it."""
        behind = {ref: {ref.name} for ref in self.reads("input")}
        for node in self.nodes:
            if node.family not in ("sym_size", "sym_numel"):
                behind[node.ref] = {name for ref in node.reads() for name in behind.get(ref, ())}
        return {name: behind.get(ref, set()) for name, ref in self.outputs.items()}

    def pruned(self) -> "Stage":
        """Without the nodes that no output needs."""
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
            return Graph(
                _stage_from_json(stored["ids"]), _stage_from_json(stored["dense"]), constants
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ModelError(f"graph.json is malformed: {error!r}") from error

    def check(self, inputs: Iterable[Ref], features: Iterable[Ref]) -> None:
        """Refuses an operation that is not allowed, and a reference to nothing."""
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


def _refs_in(value: Any) -> Iterator[Ref]:
    if isinstance(value, Ref):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _refs_in(item)


def _require_known(refs: Iterable[Ref], known: set[Ref]) -> None:
    for ref in refs:
        if ref not in known:
            raise ModelError(f"the graph reads the {ref.kind} {ref.name!r}, which the model lacks")


def _stage_to_json(stage: Stage) -> dict[str, Any]:
    nodes = [
        {"name": node.name, "op": node.op, "args": _encode(node.args)}
        | (
            {"kwargs": {key: _encode(value) for key, value in node.kwargs.items()}}
            if node.kwargs
            else {}
        )
        for node in stage.nodes
    ]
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
