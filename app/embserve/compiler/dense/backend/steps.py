"""Gives each stored value its memory, and each operation its native step.

Slices are strided views, and so are reshapes wherever the strides allow it. An operand is copied
only if a kernel needs it contiguous along an axis where it isn't.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch

from embserve import _native
from embserve.compiler.dense.backend import program
from embserve.compiler.dense.backend.loops import Loop, form_loops, translate
from embserve.compiler.dense.backend.packing import Packer
from embserve.compiler.dense.backend.program import Access, Buffer, Instruction, Step
from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.sizes import Polynomial, Shape, Size, Symbols, product, symbols_in
from embserve.compiler.dense.ir.values import BOOL, FLOAT, Scope, Use, Value
from embserve.compiler.dense.precision import DenseDtype
from embserve.compiler.interpreter import Kernel
from embserve.model.graph import find_all
from embserve.model.tensors import DATATYPES

# For one element, a loop's instruction takes about as long as this many of a product's multiplies.
_INSTRUCTION_WORK = 3
_GATES = {"gru": 3, "lstm": 4}
_DATATYPES = DATATYPES | {BOOL: "FP32", torch.uint8: "BOOL"}


def _row_major(shape: Shape) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def _report_dtype(step: Step, dtype: DenseDtype) -> None:
    """Makes a trace show a layer's dtype, unless it is fp32."""
    if dtype != "fp32":
        sums = "int32" if dtype == "int8" else "fp32"
        step.kernels = [step.kernels[0]._replace(rows=dtype, accumulator=sums)]


class Steps:
    def __init__(self, roots: Sequence[Value], symbols: Symbols, packer: Packer) -> None:
        self.steps: list[Step] = []
        self.buffers: list[Buffer] = []
        self.weights: list[_native.Weights] = []
        self._symbols, self._packer = symbols, packer
        self._places: dict[Value, Access] = {}
        self._results: dict[Value, list[Buffer]] = {}
        self._windows: dict[int, tuple[Buffer, int]] = {}
        order = ir.in_order(roots)
        self._loops, self._readers = form_loops(order)
        # A product can store its axes in any order, so it takes the one that a reshape needs.
        self._merged = {
            use.value: [use.axes.index(label) for label in value.inner_axes if label in use.axes]
            for value in order
            if isinstance(value.op, ir.Reshape)
            for use in value.operands
            if isinstance(use.value.op, ir.Dot) and use.axes[-1] == max(value.inner_axes)
        }
        self._attentions = {v: found for v in order if (found := self._as_attention(v))}
        unstored = {
            v for loop, scores in self._attentions.values() for v in (loop.root, scores.value)
        }
        for value in order:
            if value in self._readers and value not in unstored:
                self._scope = value.scope
                self._emit(value)

    def _emit(self, value: Value) -> None:
        match value.op:
            case ir.Constant():
                pass  # A layer has its own copy, so `_place` makes one only for other readers.
            case ir.Input(index):
                buffer = self._allocate(value).buffer
                buffer.storage, buffer.index = "input", index
            case ir.Output(index):
                self._output(value, index)
            case ir.Map() | ir.Reduce() | ir.Concat():
                self._run_loops(value)
            case ir.Slice() | ir.Reshape() | ir.Result():
                self._places[value] = self._view(value)
            case ir.Linear():
                self._linear(value, value.op)
            case ir.Dot():
                self._attention(value) if value in self._attentions else self._product(value)
            case ir.Recurrence():
                self._recurrence(value, value.op)
            case ir.Foreign():
                self._foreign(value, value.op)
            case _:
                self._other(value)

    def _new_buffer(self, dtype: torch.dtype, shape: Shape) -> Buffer:
        pitch = self._symbols.widest(product(shape))
        self.buffers.append(Buffer(len(self.buffers), _DATATYPES[dtype], self._scope, pitch))
        return self.buffers[-1]

    def _allocate(self, value: Value) -> Access:
        buffer = self._new_buffer(value.dtype, value.shape)
        if len(value.shape) == 1 and isinstance(buffer.pitch, int) and buffer.pitch % 256 == 0:
            buffer.pitch += 16  # This keeps the rows of a tile in different cache sets.
        last = self._merged.get(value, [])
        order = [axis for axis in value.whole.axes if axis not in last] + last
        strides = _row_major(tuple(value.shape[axis] for axis in order))
        self._places[value] = Access(
            buffer, 0, tuple(strides[order.index(a)] for a in sorted(order))
        )
        return self._places[value]

    def _place(self, value: Value) -> Access:
        if value not in self._places and isinstance(value.op, ir.Constant):
            buffer = self._allocate(value).buffer
            buffer.scope, buffer.storage, buffer.index = (
                Scope.CONSTANT,
                "weights",
                len(self.weights),
            )
            self.weights.append(self._packer.tensor(value.op.weights))
        return self._places[value]

    def _access(self, use: Use, labels: Iterable[int | None]) -> Access:
        """Returns a stored value with one stride for each label."""
        place = self._place(use.value)
        strides: Mapping[Any, Size] = dict(zip(use.axes, place.strides, strict=True))
        return place._replace(strides=tuple(strides.get(label, 0) for label in labels))

    def _contiguous(self, use: Use, along: Sequence[int], labels: Iterable[int | None]) -> Access:
        """Like `_access`, but copies the value unless the axes `along` lie together, in order."""
        along, sizes = [label for label in along if label in use.axes], use.sizes
        if self._access(use, along).strides == _row_major(tuple(sizes[n] for n in along)):
            return self._access(use, labels)
        order = [label for label in use.axes if label not in along] + along
        shape, own_scope = tuple(sizes[label] for label in order), self._scope
        self._scope = use.value.scope
        copy = Access(self._new_buffer(use.value.dtype, shape), 0, _row_major(shape))
        load = [Instruction("load", False, [0])]
        is_float = use.value.dtype in (FLOAT, BOOL)
        operation = program.Loop(load, "load") if is_float else program.IntegerLoop(load)
        self._add("copy", operation, shape, [copy, self._access(use, order)], _INSTRUCTION_WORK)
        self._scope = own_scope
        strides: Mapping[Any, Size] = dict(zip(order, copy.strides, strict=True))
        return copy._replace(strides=tuple(strides.get(label, 0) for label in labels))

    def _add(
        self,
        name: str,
        operation: program.Operation,
        extents: Shape,
        operands: list[Access],
        work: Size = 1,
    ) -> Step:
        """`work` is the work at each point of the extents."""
        sizes = find_all(Polynomial, [extents, operands, operation])
        symbols = {symbol for size in sizes for symbol in symbols_in(size)}
        windows = list({self._windows[symbol] for symbol in symbols if symbol in self._windows})
        dtype = "int64" if operands[0].buffer.datatype == "INT64" else "fp32"
        kernel = Kernel(name, "cpu", _native.isa(), "", "", dtype, dtype)
        work = self._symbols.widest(work * product(extents))
        self.steps.append(Step(operation, extents, operands, windows, self._scope, [kernel], work))
        return self.steps[-1]

    def _view(self, value: Value) -> Access:
        source, axes, inner = value.operands[0], value.whole.axes, list(value.inner_axes)
        if isinstance(value.op, ir.Result):
            return Access(self._results[source.value][value.op.index], 0, _row_major(value.shape))
        if isinstance(value.op, ir.Slice):
            place, start, step = (
                self._access(source, [*axes, *inner]),
                value.op.start,
                value.op.step,
            )
        else:
            runs = self._access(source, inner).strides
            is_even = runs == tuple(runs[-1] * stride for stride in _row_major(value.inner))
            place = self._contiguous(source, [] if is_even else inner, [*axes, inner[-1]])
            start, step = 0, 1
        *strides, unit = place.strides
        made = _row_major(tuple(value.shape[axis] for axis in value.made))
        for axis, stride in zip(value.made, made, strict=True):
            strides[axis] = stride * step * unit
        return Access(place.buffer, place.offset + start * unit, tuple(strides))

    def _run_loops(self, value: Value) -> None:
        place, start = self._allocate(value), 0
        for index, loop in enumerate(self._loops[value]):
            sources: list[Use] = []
            operation, axes = translate(loop, sources), range(len(loop.extents))
            out = self._access(value.whole, loop.stored_axes)
            if isinstance(value.op, ir.Concat):
                out = out._replace(offset=start * place.strides[value.made[0]])
                start += value.inner[index]  # type: ignore[assignment]
            operands = [out, *(self._access(use, axes) for use in sources)]
            work = _INSTRUCTION_WORK * len(operation.instructions)
            self._add(loop.name, operation, loop.extents, operands, work)

    def _output(self, value: Value, index: int) -> None:
        """Lets the operand's own step write the output, if it has the output's layout."""
        (source,) = value.operands
        is_direct = (
            source == Use(source.value, value.whole.axes)
            and source.value in self._places
            and source.value not in self._merged
            and not isinstance(source.value.op, ir.Slice | ir.Reshape)
            and (source.value.dtype, source.value.scope) == (value.dtype, Scope.ROW)
            and self._places[source.value].buffer.storage == "block"
        )
        if not is_direct:
            self._run_loops(value)
        buffer = self._places[source.value if is_direct else value].buffer
        buffer.storage, buffer.index, buffer.pitch = "output", index, product(value.shape)

    def _linear(self, value: Value, op: ir.Linear) -> None:
        vectors = [axis for axis in value.whole.axes if axis not in value.made]
        runs = [[label] for label in value.inner_axes] + [list(value.made)] * len(value.operands)
        reads = [
            self._contiguous(u, run, vectors) for u, run in zip(value.operands, runs, strict=False)
        ]
        self._allocate(value)
        sizes = [self._symbols.hint(size) for size in value.inner]
        outputs = self._symbols.hint(product(value.shape[a] for a in value.made))
        weights, spans = op.weights, list(zip(op.firsts, sizes, strict=True))
        dtype = self._packer.precision.of_layer(weights.name, sum(sizes), outputs)
        if dtype == "int8":
            # An int8 layer reads all of its inputs, so it gets only the columns that the step has.
            weights = weights.columns(spans)
            spans = list(zip(accumulate(sizes, initial=0), sizes, strict=False))
        operation = program.Linear(self._packer.layer(weights, dtype), spans, op.relu)
        count = sum(sizes) * outputs
        extents = tuple(value.shape[axis] for axis in vectors)
        operands = [self._access(value.whole, vectors), *reads]
        step = self._add("linear" + "_relu" * op.relu, operation, extents, operands, count)
        step.weight_count = count
        _report_dtype(step, dtype)

    def _right_side(self, use: Use, inputs: int, outputs: int, labels: list[int | None]) -> Access:
        is_transposed = self._access(use, [inputs]).strides == (1,)
        return self._contiguous(use, [inputs if is_transposed else outputs], labels)

    def _product(self, value: Value) -> None:
        n, k = len(value.shape) - 1, len(value.shape)
        left, right = sorted(value.operands, key=lambda use: n in use.axes)
        m = [axis for axis in left.axes if axis not in right.axes][-1]
        labels: list[Any] = [*(axis for axis in range(n) if axis != m), m, n, k]
        reads = [self._contiguous(left, [k], labels), self._right_side(right, k, n, labels)]
        self._allocate(value)
        extents = tuple((*value.shape, *value.inner)[label] for label in labels)
        self._add("matmul", program.Product(), extents, [self._access(value.whole, labels), *reads])

    def _as_attention(self, value: Value) -> tuple[Loop, Use] | None:
        """Finds a product whose left side is a loop over the result of another product.

        Returns the loop and that result, if both pair each query with each key and nothing else
        reads either.
        """
        if not isinstance(value.op, ir.Dot):
            return None
        weights, values = value.operands
        rank = len(weights.axes)
        if not isinstance(weights.value.op, ir.Map) or self._readers[weights.value] != 1:
            return None
        if rank != len(value.shape) or weights.axes[-1] != rank or weights.axes[-2] in values.axes:
            return None
        (loop,) = self._loops[weights.value]
        for scores in (use for operands in loop.members.values() for use in operands):
            own = scores.value
            if isinstance(own.op, ir.Dot) and scores.axes == tuple(range(rank)) and loop.on_floats:
                queries, keys = own.operands
                pairs = rank - 2 not in keys.axes and rank - 1 not in queries.axes
                if pairs and self._readers[own] == 1 and own.scope == value.scope:
                    return (loop, scores) if not self._as_attention(own) else None
        return None

    def _attention(self, value: Value) -> None:
        loop, scores = self._attentions[value]
        (weights, values), (queries, keys) = value.operands, scores.value.operands
        # The step's axes are the loop's, then those of the keys' and of the values' vectors.
        rank = len(loop.extents)
        labels: list[Any] = list(range(rank + 2))
        names = {label: axis for axis, label in enumerate(weights.axes)} | {rank - 1: rank + 1}
        sources = [scores]
        weigh = translate(loop, sources)
        assert isinstance(weigh, program.Loop)
        reads = [
            self._contiguous(queries, [rank], labels),
            self._right_side(keys, rank, rank - 1, labels),
            self._right_side(values.renamed(names), rank - 1, rank + 1, labels),
            *(self._access(use, labels) for use in sources[1:]),
        ]
        self._allocate(value)
        operands = [self._access(value.whole.renamed(names), labels), *reads]
        widths = scores.value.inner[0], value.shape[-1]
        step = self._add("attention", program.Attention(weigh), loop.extents + widths, operands)
        work = sum(widths) + _INSTRUCTION_WORK * len(weigh.instructions)
        step.work = self._symbols.widest(work * product(loop.extents))

    def _recurrence(self, value: Value, op: ir.Recurrence) -> None:
        (time, _), (gate, gates), (state, _) = value.inner_axes.items()
        others = [axis for axis in value.whole.axes if axis not in value.made]
        reads = [self._contiguous(use, [gate, state], [*others, time]) for use in value.operands]
        self._allocate(value)
        axes, size = [*others, value.made[0]], self._symbols.hint(gates) // _GATES[op.cell]
        dtype = self._packer.precision.of_layer(op.weights.name, size, size * _GATES[op.cell])
        operation = program.Recurrence(self._packer.layer(op.weights, dtype), op.cell, size)
        operands = [self._access(value.whole, axes), *reads]
        extents = tuple(value.shape[axis] for axis in axes)
        _report_dtype(self._add(op.cell, operation, extents, operands, gates * size), dtype)

    def _foreign(self, value: Value, op: ir.Foreign) -> None:
        buffers = self._results[value] = [self._new_buffer(t, shape) for shape, t in op.results]
        shapes = [shape for shape, _ in op.results]
        operands = [Access(b, 0, _row_major(s)) for b, s in zip(buffers, shapes, strict=True)]
        first = 0
        for use, rank in zip(value.operands, op.operand_ranks, strict=True):
            axes = range(first, first + rank)
            strides = self._access(use, axes).strides
            # Torch takes no negative stride, which a flip leaves.
            is_flipped = any(self._symbols.hint(stride) < 0 for stride in strides)
            is_packed = is_flipped or isinstance(op.call, _native.TableRows)
            operands.append(self._contiguous(use, axes if is_packed else [], axes))
            shapes.append(value.inner[first : first + rank])
            first += rank
        if isinstance(op.call, _native.TableRows):
            work = product(shapes[0]) * product(shapes[1])
            self._add("table_product", program.TableProduct(shapes, op.call), (), operands, work)
            return
        operation = program.Foreign(shapes, op.call, op.operations)
        self._add("", operation, (), operands).kernels = list(op.kernels)

    def _other(self, value: Value) -> None:
        out, axes, inner = self._allocate(value), value.whole.axes, list(value.inner_axes)
        match value.op, value.operands:
            case ir.Ramp(start, step), _:
                extents = value.shape or (1,)
                self._add(
                    "arange", program.Ramp(start, step), extents, [out._replace(strides=(1,))]
                )
            case ir.Take(wraps, node), [source, index]:
                (stride,) = self._access(source, inner).strides
                operands = [out, self._access(source, axes), self._access(index, axes)]
                take = program.Take(value.inner[0], stride, wraps, node)
                self._add("gather", take, value.shape, operands)
            case ir.Pairs(pairs), vectors:
                operands = [out, *(self._contiguous(use, inner, inner) for use in vectors)]
                self._add(
                    "dot_interaction", program.Pairs(pairs), value.inner, operands, len(pairs)
                )
            case ir.Window(symbol), masks:
                out.buffer.pitch = 2
                operands = [out._replace(strides=(0,)), *(self._access(u, inner) for u in masks)]
                self._add("window", program.Window(), value.inner, operands)
                self._windows |= dict.fromkeys([symbol, symbol + 1], (out.buffer, symbol))
