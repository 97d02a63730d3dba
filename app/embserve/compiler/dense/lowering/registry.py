"""The table of rules, each of which lowers one ATen operation.

A rule takes the operation's arguments under torch's own names. It raises `Unsupported` for a case
that it doesn't handle, and an overload whose arguments don't fit the rule is left to torch too.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from embserve.compiler.dense.ir.builder import Builder
from embserve.compiler.dense.lowering.tensor import Unsupported, require
from embserve.model.graph import Node

Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: dict[str, tuple[Callable[..., Any], inspect.Signature]] = {}
# These arguments say where a tensor is stored, which doesn't change its values.
_PLACEMENT = ("device", "layout", "memory_format", "non_blocking", "pin_memory")


def lowers(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule under families, such as `add`, or overloads, such as `max.dim`.

    A first parameter named `build` gets the builder, and a keyword `node` gets the node's name.
    """

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, (rule, inspect.signature(rule))))
        return rule

    return register


def apply_rule(build: Builder, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    overload = node.op.removeprefix("aten.")
    name = overload if overload in _RULES else overload.partition(".")[0]
    require(name in _RULES)
    rule, signature = _RULES[name]
    args = [build, *args] if "build" in signature.parameters else args
    kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
    if "node" in signature.parameters:
        kwargs["node"] = node.name
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Unsupported from error
    return rule(*args, **kwargs)
