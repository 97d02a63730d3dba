"""A compiled program, in the classes that `csrc/bindings/dense.cpp` reads.

`csrc/dense/program.h` and `csrc/dense/ops.h` describe each field.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from embserve import _native
from embserve.compiler.dense.ir.sizes import Polynomial, Shape, Size
from embserve.compiler.dense.ir.values import Scope
from embserve.compiler.interpreter import Kernel

Slots = list[list[int]]


@dataclass(eq=False)
class Buffer:
    number: int
    datatype: str
    scope: Scope
    pitch: Size
    storage: Literal["input", "weights", "output", "hoisted", "block", "tile"] = "block"
    index: int = 0


class Access(NamedTuple):
    buffer: Buffer
    offset: Size
    strides: Shape


class Instruction(NamedTuple):
    op: str
    column: bool = False
    operands: Sequence[int] = ()
    number: float = 0.0
    integer: int = 0


class Loop(NamedTuple):
    instructions: list[Instruction]
    store: str


class IntegerLoop(NamedTuple):
    instructions: list[Instruction]


class Linear(NamedTuple):
    layer: _native.Layer
    spans: list[tuple[int, int]]
    relu: bool


class Product(NamedTuple):
    pass


class Attention(NamedTuple):
    weigh: Loop


class Pairs(NamedTuple):
    pairs: Sequence[tuple[int, int]]


class Recurrence(NamedTuple):
    layer: _native.Layer
    cell: str
    size: Size


class Take(NamedTuple):
    length: Size
    stride: Size
    wraps: bool
    node: str


class Ramp(NamedTuple):
    start: Size
    step: Size


class Window(NamedTuple):
    pass


class Foreign(NamedTuple):
    shapes: list[Shape]
    call: Callable[[list[Any]], None]
    operations: tuple[str, ...]


class TableProduct(NamedTuple):
    shapes: list[Shape]
    rows: _native.TableRows


Operation = (
    Loop
    | IntegerLoop
    | Linear
    | Product
    | Attention
    | Pairs
    | Recurrence
    | Take
    | Ramp
    | Window
    | Foreign
    | TableProduct
)


@dataclass
class Step:
    operation: Operation
    extents: Shape
    operands: list[Access]
    windows: list[tuple[Buffer, int]]
    scope: Scope
    kernels: list[Kernel]
    work: Size  # An estimate of the time for one instance, in multiplications.
    weight_count: int = 0


@dataclass
class Group:
    steps: list[Step] = field(default_factory=list)
    slots: Slots = field(default_factory=list)


@dataclass
class Phase:
    groups: list[Group]
    slots: Slots
    work: Size
    weight_bytes: int
    kernels: list[Kernel]


@dataclass
class Program:
    inputs: list[tuple[Shape, bool]]
    outputs: list[tuple[str, Shape]]
    weights: list[_native.Weights]
    buffers: list[Buffer]
    phases: list[Phase]
    symbol_count: int
    guards: list[Polynomial]
    calls_torch: bool
