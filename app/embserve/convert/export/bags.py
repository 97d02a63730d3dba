"""Finds which of a module's inputs are bags of ids, however the module splits them.

TorchRec alone has many ways to turn a KeyedJaggedTensor's values and lengths into each feature's
ids and offsets. So this module doesn't match patterns in the graph. It runs that part of the graph
on distinct ids, and sees where each feature's ids end up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from embserve.convert.export.batch_safety import refuse_data_dependent
from embserve.convert.export.program import Lowered
from embserve.errors import ModelError
from embserve.model import allowed_ops
from embserve.model.graph import Node, Ref, Stage

# How a "divider" input marks the bags. `offsets` includes the last bag's end; `starts` doesn't.
Form = Literal["lengths", "offsets", "starts"]
_MOVES = allowed_ops.VIEWS | {"operator.getitem", "clone", "_to_copy"}


@dataclass(frozen=True)
class Jagged:
    """A group of inputs that holds the bags of one or more features, one feature after another."""

    values: Ref
    divider: Ref
    form: Form
    weights: Ref | None
    features: int
    # Maps each `embedding_bag` call on these inputs to the index of the feature that it pools.
    calls: dict[Ref, int]
    # These map each node that holds exactly one feature's ids, or weights, to the feature's index.
    own_values: dict[Ref, int]
    own_weights: dict[Ref, int]

    @property
    def inputs(self) -> list[Ref]:
        return [self.values, self.divider, *([self.weights] if self.weights else [])]


def to_divider(lengths: torch.Tensor, form: Form) -> torch.Tensor:
    if form == "lengths":
        return lengths
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return offsets if form == "offsets" else offsets[:-1]


def to_lengths(divider: torch.Tensor, form: Form, total: int) -> torch.Tensor:
    if form == "lengths":
        return divider
    return divider.diff(append=divider.new_tensor([total]) if form == "starts" else None)


def weights_of(call: Node) -> Ref | None:
    weights: Ref | None = call.argument(6, "per_sample_weights")
    return weights


def find_jagged(program: Lowered, example: Mapping[Ref, Any], rows: int) -> list[Jagged]:
    """Finds the groups of bag inputs. `example` holds the module's inputs for `rows` rows."""
    groups: dict[Ref, tuple[Ref, list[Node]]] = {}
    for call in program.nodes:
        dividers = program.inputs_behind(call.args[2]) if call.family == "embedding_bag" else []
        if not dividers:
            continue
        values = [ref for ref in program.inputs_behind(call.args[1]) if ref not in dividers]
        if len(dividers) != 1 or len(values) != 1:
            behind = Stage(program.nodes, {"": call.args[1]}).pruned().nodes
            filters = [node for node in behind if node.family in ("nonzero", "masked_select")]
            refuse_data_dependent(filters, program.traced, program.lines)
            raise ModelError(
                f"the bags that {dividers[0].name!r} divides must come from one input of ids: "
                f"pass their offsets as an input of its own, or use a mask{program.line(call.ref)}"
            )
        divider, calls = groups.setdefault(values[0], (dividers[0], []))
        if divider != dividers[0]:
            raise ModelError(f"input {values[0].name!r} is divided into bags in two ways")
        calls.append(call)
    return [_probe(program, example, rows, values, *group) for values, group in groups.items()]


def _probe(
    program: Lowered,
    example: Mapping[Ref, Any],
    rows: int,
    values: Ref,
    divider: Ref,
    calls: Sequence[Node],
) -> Jagged:
    weighted = [ref for call in calls if (ref := weights_of(call))]
    sources = {ref for read in weighted for ref in program.inputs_behind(read)} - {values, divider}
    if len(sources) > 1:
        raise ModelError(f"the weights of {values.name!r} must come from one input")
    weights = next(iter(sources), None)
    flat = example[values].dim() == example[divider].dim() == 1
    for form in get_args(Form) if flat else ():
        features, extra = divmod(len(example[divider]) - (form == "offsets"), rows)
        found = Jagged(values, divider, form, weights, features, {}, {}, {})
        if features and not extra and _follow(found, program, example, rows, calls):
            return found
    raise ModelError(
        f"{values.name!r} and {divider.name!r} must be flat ids and their lengths or offsets, a "
        "feature after another, and no ids may be computed before the features are split apart"
    )


def _follow(
    jagged: Jagged, program: Lowered, example: Mapping[Ref, Any], rows: int, calls: Sequence[Node]
) -> bool:
    """Fills in `jagged`'s three maps. Returns False if the graph doesn't use `jagged.form`."""
    lengths = torch.randint(
        1, 4, (jagged.features, rows), generator=torch.Generator().manual_seed(0)
    )
    counts = lengths.sum(dim=1).tolist()
    given = {jagged.divider: to_divider(lengths.flatten(), jagged.form)}
    given |= dict.fromkeys(set(jagged.inputs) - {jagged.divider}, torch.arange(sum(counts)))
    known = dict(example) | {ref: tensor.to(example[ref].dtype) for ref, tensor in given.items()}

    def find_parts(source: Ref, found: dict[Ref, int]) -> None:
        parts = known[source].split(counts)
        holders = {source}
        moves = (n for n in program.nodes if n.family in _MOVES and n.args[0] in holders)
        for node in moves if jagged.features > 1 else ():
            value = program.evaluate(node.ref, known)
            same = (i for i, part in enumerate(parts) if _is_equal(value, part))
            if (index := next(same, None)) is None:
                holders.add(node.ref)
            else:
                found[node.ref] = index
        if jagged.features == 1:
            found[source] = 0

    try:
        find_parts(jagged.values, jagged.own_values)
        if jagged.weights:
            find_parts(jagged.weights, jagged.own_weights)
        for call in calls:
            behind = Stage(program.nodes, {"": call.args[1]}).pruned().reads("node", "input")
            indices = {jagged.own_values[ref] for ref in behind if ref in jagged.own_values}
            if len(indices) != 1:
                return False
            index = jagged.calls[call.ref] = indices.pop()
            form: Form = "offsets" if call.argument(7, "include_last_offset") else "starts"
            if not _is_equal(
                program.evaluate(call.args[2], known), to_divider(lengths[index], form)
            ):
                return False
    except (RuntimeError, IndexError):
        return False
    return True


def _is_equal(value: Any, expected: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and torch.equal(value.to(expected.dtype), expected)
