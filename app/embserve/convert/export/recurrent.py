"""Exports recurrent layers with a free length, and runs packed sequences as padded ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from embserve.convert.export.stand_ins import StandIn
from embserve.errors import ModelError
from embserve.model.graph import Node

KINDS = torch.gru, torch.lstm, torch.rnn_tanh, torch.rnn_relu
# A graph that still holds this operation after pruning reads an LSTM's cell after packing.
PACKED_CELL = "embserve_import.packed_cell.default"
PACKED = (
    "a packed sequence sorts and interleaves the rows of a batch, so only a stock GRU, LSTM or RNN "
    "may read it, and not for an LSTM's last cell: work on the padded tensor, and pick each row's "
    "last step with `output[torch.arange(len(output)), lengths - 1]`"
)
UNPACKED = (
    "`pad_packed_sequence` pads to the batch's longest row, so give it `total_length=x.shape[1]`, "
    "or mask the padding"
)


# Export unrolls torch's own recurrent operations to find their shapes, which fixes the length.
@torch.library.custom_op("embserve_import::recur", mutates_args=())
def recur(
    kind: str,
    steps: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    biased: bool,
    layers: int,
    both_ways: bool,
    batch_first: bool,
) -> list[Tensor]:
    arguments = _in_torchs_order(
        kind, steps, states, weights, biased, layers, both_ways, batch_first
    )
    return [result.contiguous() for result in getattr(torch, kind)(*arguments)]


@recur.register_fake
def _(kind: str, steps: Tensor, states: list[Tensor], *settings: Any) -> list[Tensor]:
    *_, both_ways, _ = settings
    output = steps.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + both_ways))
    return [output, *(state.new_empty(state.shape) for state in states)]


def _in_torchs_order(kind: str, steps: Any, states: list[Any], *settings: Any) -> list[Any]:
    *weights_and_layers, both_ways, batch_first = settings
    state = states if kind == "lstm" else states[0]
    return [steps, state, *weights_and_layers, 0.0, False, both_ways, batch_first]


def as_aten(node: Node) -> Node | None:
    """Returns torch's own operation for a node that only stood in for it during the export."""
    if node.op != "embserve_import.recur.default":
        return None
    return Node(node.name, f"aten.{node.args[0]}.input", _in_torchs_order(*node.args))


@torch.library.custom_op("embserve_import::packed_cell", mutates_args=())
def _packed_cell(cells: Tensor) -> Tensor:
    return cells.clone()


_packed_cell.register_fake(torch.empty_like)


class Packed:
    """Stands in for a PackedSequence. `steps` is [B, L, D], and `lengths` is [B]."""

    def __init__(self, steps: Tensor, lengths: Tensor) -> None:
        self.steps, self.lengths = steps, lengths

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Passes a custom layer's `isinstance`, so that the layer fails where it reads the data."""
        return rnn.PackedSequence

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(rnn.PackedSequence, name):
            raise AttributeError(name)
        raise ModelError(PACKED)

    def __getitem__(self, index: int) -> Any:
        raise ModelError(PACKED)

    @property
    def places(self) -> Tensor:
        return torch.arange(self.steps.shape[1], device=self.steps.device)

    def at(self, places: Tensor) -> Tensor:
        """Returns the steps at `places`, which is [B, N]."""
        return self.steps.gather(1, places.unsqueeze(2).expand(-1, -1, self.steps.shape[2]))

    def reversed(self) -> "Packed":
        """Reverses each row's real steps, and leaves its padding at the end."""
        return Packed(self.at((self.lengths[:, None] - 1 - self.places).clamp(min=0)), self.lengths)


def _pack(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> Packed:
    if not torch.is_tensor(lengths):
        raise ModelError("the lengths of a packed sequence must be a tensor: leave out `.tolist()`")
    return Packed(input if batch_first else input.transpose(0, 1), lengths.to(input.device).long())


def _unpack(
    sequence: Packed,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Pads to the packed tensor's length, where torch would pad to the batch's longest row."""
    is_padding = sequence.places >= sequence.lengths[:, None]
    is_padding = is_padding.view(*is_padding.shape, *[1] * (sequence.steps.dim() - 2))
    steps = sequence.steps.masked_fill(is_padding, padding_value)
    if total_length is not None and str(total_length) != str(steps.shape[1]):
        steps = functional.pad(
            steps, [0, 0] * (steps.dim() - 2) + [0, total_length - steps.shape[1]]
        )
    return steps if batch_first else steps.transpose(0, 1), sequence.lengths


def _run_packed(layer: nn.RNNBase, packed: Packed, first: Any) -> tuple[Packed, Any]:
    """Runs one layer and direction at a time, since each needs its state at the row's own end."""
    kind, ways = layer.mode.lower(), 1 + layer.bidirectional
    widths = [layer.proj_size or layer.hidden_size] + [layer.hidden_size] * (kind == "lstm")
    count, lengths = layer.num_layers * ways, packed.lengths
    if first is None:
        first = [packed.steps.new_zeros(count, lengths.shape[0], width) for width in widths]
    states: Sequence[Tensor] = [first] if torch.is_tensor(first) else first
    last, cells, outputs = [], [], []
    for index, names in enumerate(layer._all_weights):
        is_backward = index % ways
        steps = (packed.reversed() if is_backward else packed).steps
        own = [state[index : index + 1] for state in states]
        weights = [getattr(layer, name) for name in names]
        steps, _, *cell = recur(kind, steps, own, weights, layer.bias, 1, False, True)
        output = Packed(steps, lengths)
        last.append(output.at(lengths[:, None] - 1).squeeze(1))
        cells += cell
        outputs.append((output.reversed() if is_backward else output).steps)
        if len(outputs) == ways:
            packed, outputs = Packed(torch.cat(outputs, 2), lengths), []
    hidden = torch.stack(last)
    return packed, (hidden, _packed_cell(torch.cat(cells))) if cells else hidden


def _taking_packed(kind: type[nn.RNNBase]) -> StandIn:
    plain = kind.forward

    def forward(layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        return (_run_packed if isinstance(input, Packed) else plain)(layer, input, hx)

    return StandIn(kind, "forward", forward)


STAND_INS = (
    StandIn(rnn, "pack_padded_sequence", _pack),
    StandIn(rnn, "pad_packed_sequence", _unpack),
    *map(_taking_packed, (nn.GRU, nn.LSTM, nn.RNN)),
)
