"""Groups the steps by how many rows they run at once, and plans their memory from last uses.

Work on each token makes large values from small weights, so a few rows go through a whole group of
such steps while their values are in the cache. A large layer on each row's one vector is the
opposite: it takes a whole block of rows, so that its weights are read only once for all of them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter

from embserve.compiler.dense.backend.program import Buffer, Group, Phase, Recurrence, Slots, Step
from embserve.compiler.dense.ir.sizes import Symbols, product
from embserve.compiler.dense.ir.values import Scope

_MOST_WEIGHTS_IN_A_TILE = 24 << 10
_MOST_VECTORS_OF_A_ROW = 4
_MOST_ELEMENTS_OF_A_ROW = 2048


def plan_phases(steps: Sequence[Step], symbols: Symbols) -> list[Phase]:
    """Returns one phase for each scope, and sets the storage of each buffer that steps compute."""
    for step in steps:
        for buffer in _buffers(step):
            if buffer.storage == "block" and buffer.scope < step.scope:
                buffer.storage = "hoisted"
    return [_plan([s for s in steps if s.scope == scope], scope, symbols) for scope in Scope]


def _buffers(step: Step) -> list[Buffer]:
    return [access.buffer for access in step.operands] + [buffer for buffer, _ in step.windows]


def _wants_tiles(step: Step, symbols: Symbols) -> bool | None:
    """Returns None if the step runs as well either way."""
    if isinstance(step.operation, Recurrence):
        return False  # Its steps follow each other, so only other rows can share the weights.
    points = symbols.typical(product(step.extents))
    if not step.weight_count:
        return points > _MOST_ELEMENTS_OF_A_ROW or None
    if points > _MOST_VECTORS_OF_A_ROW:
        return True
    return False if step.weight_count > _MOST_WEIGHTS_IN_A_TILE else None


def _latest(wishes: Sequence[bool | None]) -> list[bool]:
    """Returns, for each step, the last wish up to it."""
    last = False
    return [last := last if wish is None else wish for wish in wishes]


def _plan(steps: Sequence[Step], scope: Scope, symbols: Symbols) -> Phase:
    # A step that has no wish takes a whole block, unless that would split a tiled group in two.
    wishes = [_wants_tiles(step, symbols) for step in steps]
    before, after = _latest(wishes), _latest(wishes[::-1])[::-1]
    choices = [a and b for a, b in zip(before, after, strict=True)]
    groups, tiled = [], []
    for choice, run in groupby(zip(choices, steps, strict=True), itemgetter(0)):
        groups.append(Group([step for _, step in run]))
        tiled.append(choice)

    # A time is a group's index and a step's index in the group.
    uses: dict[Buffer, list[tuple[int, int]]] = defaultdict(list)
    for index, group in enumerate(groups):
        for place, step in enumerate(group.steps):
            for buffer in _buffers(step):
                if buffer.storage == "block":
                    uses[buffer].append((index, place))
    lives: dict[int | None, dict[Buffer, _Life]] = defaultdict(dict)
    for buffer, times in uses.items():
        first, last = times[0], times[-1]
        if first[0] == last[0] and tiled[first[0]]:
            buffer.storage = "tile"
            lives[first[0]][buffer] = first, last
        else:
            # A tiled group runs its steps again for each tile, so it needs the buffer throughout.
            first = (first[0], 0) if tiled[first[0]] else first
            lives[None][buffer] = first, (last[0], len(steps)) if tiled[last[0]] else last
    for index, group in enumerate(groups):
        group.slots = _share_memory(lives[index], symbols)
    suffix = "_shared" if scope == Scope.REQUEST else ""
    kernels = [own._replace(op=own.op + suffix) for step in steps for own in step.kernels]
    work, weights = sum(step.work for step in steps), sum(step.weight_count for step in steps)
    return Phase(groups, _share_memory(lives[None], symbols), work, 4 * weights, kernels)


_Life = tuple[tuple[int, int], tuple[int, int]]


def _share_memory(lives: Mapping[Buffer, _Life], symbols: Symbols) -> Slots:
    """Gives each buffer the free slot that is nearest to it in size."""
    slots: list[list[Buffer]] = []
    for buffer, (first, _) in sorted(lives.items(), key=lambda item: item[1]):
        size = symbols.hint(buffer.pitch)
        free = [slot for slot in slots if lives[slot[-1]][1] < first]
        if free:
            min(free, key=lambda slot: abs(symbols.hint(slot[-1].pitch) - size)).append(buffer)
        else:
            slots.append([buffer])
    return [[buffer.number for buffer in slot] for slot in slots]
