"""Joins elementwise operations and reductions into loops, whose intermediate values aren't stored.

A loop stores one value, its root. Any value that only one loop reads is computed inside that loop,
unless the loop would compute it more often than it must. Reductions along the loop's last axis
count too, so a layer norm or a masked softmax is one loop, with the work on either side of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from embserve.compiler.dense.backend import program
from embserve.compiler.dense.backend.program import Instruction
from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.sizes import Shape
from embserve.compiler.dense.ir.values import BOOL, FLOAT, Use, Value

_ACCUMULATORS = {"sum": "add", "amax": "maximum", "amin": "minimum"}


@dataclass(eq=False)
class Loop:
    """Every `Use` in a loop is labelled with the loop's axes."""

    root: Value
    extents: Shape
    result: Use  # What the loop stores. In a reduction, what it reduces.
    stored_axes: list[int | None]  # For each of the loop's axes, the root's axis, if it has one.
    # The values that the loop computes, users first, each with its operands.
    members: dict[Use, list[Use]] = field(default_factory=dict)

    @property
    def last(self) -> int:
        return len(self.extents) - 1

    @property
    def on_floats(self) -> bool:
        return _is_on_floats(self.root)

    @property
    def name(self) -> str:
        """Names the loop for a trace, by its functions if it has few."""
        ops = [use.value.op for use in reversed(self.members)] + [self.root.op]
        names = dict.fromkeys(op.function for op in ops if isinstance(op, ir.Map | ir.Reduce))
        if len(names) > 2:
            return "reduction" if any(isinstance(op, ir.Reduce) for op in ops) else "elementwise"
        return "_".join(names) or ("concat" if isinstance(self.root.op, ir.Concat) else "copy")


def _is_on_floats(value: Value) -> bool:
    return all(own.dtype in (FLOAT, BOOL) for own in (value, *(u.value for u in value.operands)))


def form_loops(order: Sequence[Value]) -> tuple[dict[Value, list[Loop]], dict[Value, int]]:
    """Returns the loops that store each root. Also returns, for each stored value, how many loops
    and other operations read it."""
    loops: dict[Value, list[Loop]] = {}
    places: dict[Value, dict[tuple[Loop, Use], None]] = defaultdict(dict)
    other_readers: dict[Value, int] = defaultdict(int)
    stored: dict[Value, int] = {}

    def compute_in(loop: Loop, use: Use) -> None:
        axes = [*use.axes, loop.last]  # A reduction's inner axis is the loop's last.
        loop.members[use] = [operand.within(axes) for operand in use.value.operands]
        for operand in loop.members[use]:
            places[operand.value][loop, operand] = None

    for value in reversed(order):
        own = list(places[value])
        if not other_readers[value] and _can_be_inlined(value, own):
            for loop, use in own:
                compute_in(loop, use)
            continue
        stored[value] = other_readers[value] + len(own)
        if isinstance(value.op, ir.Map):
            loops[value] = [Loop(value, value.shape, value.whole, list(value.whole.axes))]
            compute_in(loops[value][0], value.whole)
        elif isinstance(value.op, ir.Reduce | ir.Concat | ir.Output):
            loops[value] = [_loop_over(value, index) for index in range(len(value.operands))]
            for loop in loops[value]:
                places[loop.result.value][loop, loop.result] = None
        else:
            for use in value.operands:
                other_readers[use.value] += 1
    return loops, stored


def _loop_over(root: Value, index: int) -> Loop:
    """Returns the loop that reads one operand of a reduction, a concatenation or an output."""
    use, rank, sizes = root.operands[index], len(root.shape), (*root.shape, *root.inner)
    labels: Sequence[int] = range(rank)
    stored_as: dict[int, int] = {axis: axis for axis in labels}
    if isinstance(root.op, ir.Reduce):
        labels = use.axes
    elif isinstance(root.op, ir.Concat):
        stored_as[rank + index] = root.made[0]
        labels = [rank + index if axis in root.made else axis for axis in labels]
        labels = [label for label in labels if sizes[label] != 1]
    result = use.renamed({label: axis for axis, label in enumerate(labels)})
    return Loop(root, tuple(sizes[n] for n in labels), result, list(map(stored_as.get, labels)))


def _can_be_inlined(value: Value, places: Sequence[tuple[Loop, Use]]) -> bool:
    on_floats = _is_on_floats(value)
    if not isinstance(value.op, ir.Map | ir.Reduce) or not places:
        return False
    if any(loop.on_floats != on_floats for loop, _ in places):
        return False
    if value.is_outer_product and on_floats:
        return True
    (loop, use), *others = places
    if others or value.scope != loop.root.scope or (value.dtype == FLOAT and not on_floats):
        return False
    missing = set(range(len(loop.extents))) - set(use.axes)
    if isinstance(value.op, ir.Reduce):
        reads_rows = value.operands[0].axes[-1] == len(value.shape)
        return reads_rows and missing == {loop.last} and value.inner == loop.extents[-1:]
    return not missing or (on_floats and missing == {loop.last})


def translate(loop: Loop, sources: list[Use]) -> program.Loop | program.IntegerLoop:
    """Returns the loop's instructions, and appends the values that they load to `sources`."""
    code: list[Instruction] = []
    known: dict[tuple[Use, bool], int] = {}

    def add(instruction: Instruction) -> int:
        code.append(instruction)
        return len(code) - 1

    def read(use: Use, column: bool) -> int:
        if (use, column) in known:
            return known[use, column]
        if (use, True) in known and use in loop.members:
            instruction = Instruction("spread", False, [known[use, True]])
        elif (number := use.value.number) is not None:
            integer = 0 if loop.on_floats else int(number)
            instruction = Instruction("number", column, (), float(number), integer)
        else:
            sources.extend([] if use in sources else [use])
            instruction = Instruction("load", column, [sources.index(use)])
        known[use, column] = add(instruction)
        return len(code) - 1

    for use, operands in reversed(loop.members.items()):
        op = use.value.op
        assert isinstance(op, ir.Map | ir.Reduce)
        column = loop.on_floats and bool(loop.extents) and loop.last not in use.axes
        reads = [read(own, column and isinstance(op, ir.Map)) for own in operands]
        is_copy = op.function == "copy"
        known[use, column] = reads[0] if is_copy else add(Instruction(op.function, column, reads))
    result, store = read(loop.result, False), "load"
    assert result == len(code) - 1
    if not loop.on_floats:
        return program.IntegerLoop(code)
    if isinstance(loop.root.op, ir.Reduce):
        function, *outer, last = loop.root.op.function, *loop.stored_axes
        if last is None:
            add(Instruction(function, True, [result]))
        store = _ACCUMULATORS[function] if None in outer else store
    return program.Loop(_with_dot_products(code), store)


def _with_dot_products(code: list[Instruction]) -> list[Instruction]:
    """Replaces each sum of products by one instruction, and drops what nothing reads any more."""
    for index, own in enumerate(code):
        if own.op == "sum" and (summed := code[own.operands[0]]).op == "mul":
            code[index] = own._replace(op="dot", operands=summed.operands)
    read = {len(code) - 1, *(index for own in code if own.op != "load" for index in own.operands)}
    places = {old: new for new, old in enumerate(sorted(read))}
    return [
        own if own.op == "load" else own._replace(operands=[places[i] for i in own.operands])
        for own in map(code.__getitem__, places)
    ]
