"""Rules for GRUs and LSTMs. The inputs' share of the gates is one linear layer over all steps."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from embserve.compiler.dense.ir import values as ir
from embserve.compiler.dense.ir.values import FLOAT
from embserve.compiler.dense.lowering.layers import linear
from embserve.compiler.dense.lowering.registry import lowers
from embserve.compiler.dense.lowering.tensor import Tensor, concat, require, scalar
from embserve.compiler.dense.lowering.views import flip, select, transpose

Cell = Literal["gru", "lstm"]


def _states(cell: Cell, x: Tensor, initial: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Runs one direction of one layer on [batch, time, inputs]. An LSTM's state is h, then c."""
    build, (input_weight, own_weight, *biases) = x.build, parameters
    gates, constant = linear(x, input_weight, *biases[:1]), own_weight.use.value.op
    require(len(own_weight.use.axes) == 2 and x.shape[1] != 1)
    require(isinstance(constant, ir.Constant) and own_weight.use.axes == (0, 1))
    assert isinstance(constant, ir.Constant)
    time, gate, state = (build.new_label() for _ in range(3))
    inner = {time: x.shape[1], gate: gates.shape[2], state: initial.shape[1]}
    bias = biases[1] if biases else scalar(build, 0.0)
    operands = [
        build.spread(gates.use.renamed({1: time, 2: gate}), {gate: inner[gate]}),
        build.spread(bias.use.renamed({0: gate}), {gate: inner[gate]}),
        build.spread(initial.use.renamed({1: state}), {state: inner[state]}),
    ]
    op, made = ir.Recurrence(cell, constant.weights), {1: inner[time], 2: inner[state]}
    use = build.make(op, FLOAT, operands, inner=inner, made=made)
    return replace(x, use=use, shape=(x.shape[0], *made.values()))


def _recurrent(
    cell: Cell,
    x: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    initial, directions = concat([hx] if isinstance(hx, Tensor) else hx, -1), 1 + bidirectional
    count, size = 4 if has_biases else 2, params[1].shape[1]
    require(x.rank == 3 and not train and len(params) == num_layers * directions * count)
    x, finals = x if batch_first else transpose(x, 0, 1), []
    for layer in range(num_layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            flipped = [1] * (index % directions)
            own = select(initial, 0, index), params[index * count : (index + 1) * count]
            states = _states(cell, flip(x, flipped), *own)
            finals.append(select(states, 1, -1).unsqueeze(0))
            outputs.append(flip(states.narrow(2, 0, size), flipped))
        x = concat(outputs, 2)
    last = [concat(finals, 0).narrow(2, part * size, size) for part in range(1 + (cell == "lstm"))]
    return [x if batch_first else transpose(x, 0, 1), *last]


lowers("gru.input")(partial(_recurrent, "gru"))
lowers("lstm.input")(partial(_recurrent, "lstm"))
