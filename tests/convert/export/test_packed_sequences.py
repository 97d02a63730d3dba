"""A stock recurrent layer may read a packed sequence. Any other use of one is refused."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import embserve
from embserve import ModelError
from tests.convert.export.sequences import DIM, OverHistory, assert_imports, histories

slow = pytest.mark.slow


def packed(m, ids):
    return pack_padded_sequence(m.table(ids), (ids != 0).sum(1).cpu(), True, enforce_sorted=False)


def last_states(m, ids):
    _, (hidden, _) = m.layer(packed(m, ids))
    return hidden.transpose(0, 1)


def all_steps(m, ids):
    output, hidden = m.layer(packed(m, ids), m.table(ids[:, 0])[None])
    steps, lengths = pad_packed_sequence(output, True, -1.0, total_length=ids.shape[1])
    return steps, hidden[0], lengths


def sum_of_steps(m, ids):
    return pad_packed_sequence(m.layer(packed(m, ids))[0])[0].sum(0)


@pytest.mark.parametrize(
    ("body", "layer"),
    [
        (all_steps, lambda: nn.GRU(DIM, DIM)),
        pytest.param(last_states, lambda: nn.LSTM(DIM, 4, 2, bidirectional=True), marks=slow),
        pytest.param(sum_of_steps, lambda: nn.RNN(DIM, 4, bidirectional=True), marks=slow),
    ],
)
def test_each_row_stops_at_its_own_length(tmp_path, body, layer):
    assert_imports(OverHistory(body, layer=layer()), tmp_path)


def reads_the_data(m, ids):
    return packed(m, ids).data


def reads_the_last_cell(m, ids):
    _, (_, cell) = m.layer(packed(m, ids))
    return cell[0]


def lists_the_lengths(m, ids):
    return m.layer(pack_padded_sequence(m.table(ids), [ids.shape[1]] * 3, True))[1][0][0]


def averages_the_padding(m, ids):
    steps, _ = pad_packed_sequence(m.layer(packed(m, ids))[0], batch_first=True)
    return steps.mean(1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (reads_the_data, r"work on the padded tensor.*`return packed\(m, ids\).data"),
        (lists_the_lengths, r"must be a tensor.*`return m.layer"),
        pytest.param(reads_the_last_cell, r"an LSTM's last cell.*`_, \(_, cell\) =", marks=slow),
        pytest.param(averages_the_padding, r"give it `total_length.*`steps, _ =", marks=slow),
    ],
)
def test_another_use_is_refused_at_the_users_line(tmp_path, body, message):
    short_rows = histories(3, 6) * (torch.arange(6) < 4)
    with pytest.raises(ModelError, match=message):
        embserve.save(OverHistory(body, layer=nn.LSTM(DIM, 4)), tmp_path, short_rows)
