"""Checks that a TorchRec model which can't be served is refused, with its cure."""

import pytest
import torch
from torchrec import KeyedJaggedTensor

import embserve
from embserve import ModelError
from tests.helpers.torchrec_models import (
    DIM,
    Ads,
    Custom,
    bag_table,
    bags,
    custom_batch,
    managed,
)

fbgemm = torch.ops.fbgemm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def last_by_offsets(m, kjt):
    history = m.ec(kjt)["h"]
    return history.values()[history.offsets()[1:] - 1]


def summed_by_segment(m, kjt):
    history = m.ec(kjt)["h"]
    rows = torch.arange(kjt.stride()).repeat_interleave(history.lengths())
    return torch.zeros(kjt.stride(), DIM).index_add(0, rows, history.values())


def changed_in_place(m, kjt):
    kjt.values().clamp_(max=9)
    return m.ebc(kjt).values()


def unmasked_softmax(m, kjt):
    return m.ec(kjt)["h"].to_padded_dense().softmax(1).amax(1)


def capped_by_a_branch(m, kjt):
    items = m.ec(kjt)["h"].to_padded_dense()
    return (items[:, :40] if items.size(1) > 40 else items).sum(1)


def cold_start_by_a_branch(m, kjt):
    return m.ebc(kjt)["a"] + (1 if kjt["a"].values().numel() == 0 else 0)


REFUSED = {
    capped_by_a_branch: r"branch on the longest bag's length: cap it without an `if`",
    cold_start_by_a_branch: r"branch on whether a key has any ids",
    last_by_offsets: r"computes with a jagged tensor's offsets.*to_padded_dense.*history.offsets",
    summed_by_segment: r"can't run on padded bags.*to_padded_dense.*index_add",
    changed_in_place: r"changes a jagged tensor in place",
    unmasked_softmax: r"mixes the rows of a batch",
    lambda m, kjt: m.ec(kjt): r"output 'h' is jagged: return its `to_padded_dense",
    lambda m, kjt: m.ebc(kjt)["a"] + m.ec(kjt)["h"].values().sum(0): r"flat values of 'h'.*sum\(0",
    lambda m, kjt: torch.stack([t.sum(0) for t in m.ec(kjt)["h"].to_dense()]): "to_padded_dense",
    lambda m, kjt: fbgemm.segment_sum_csr(1, kjt["a"].offsets(), kjt["a"].values().float()): (
        r"embserve has no fbgemm.segment_sum_csr"
    ),
}


@pytest.mark.parametrize("body", REFUSED)
def test_what_cannot_be_served_is_refused_with_its_cure(tmp_path, body):
    with pytest.raises(ModelError, match=REFUSED[body]):
        embserve.save(Custom(body), tmp_path / "m", custom_batch()())
    assert not (tmp_path / "m").exists()


def test_examples_and_modules_that_are_refused_by_name(tmp_path):
    def refused(model, example, words):
        with pytest.raises(ModelError, match=words):
            embserve.save(model, tmp_path, example)

    ebc = Custom(None).ebc
    uneven = KeyedJaggedTensor(
        ["a", "b"],
        torch.arange(4),
        lengths=torch.ones(4, dtype=torch.int32),
        stride_per_key_per_rank=[[2], [2]],
    )
    refused(ebc, uneven, r"\(VBE\)")
    refused(Ads(torch.device("meta")), Ads.batch(), "on the meta device")
    hashing = managed([bag_table("t", ["a"])], input_hash_func=lambda ids, size: ids % size)
    refused(hashing, bags(["a"]), "MCHManagedCollisionModule at .*input_hash_func")
    dense, kjt = Ads.batch()
    refused(Ads(), (dense, KeyedJaggedTensor.concat([kjt, bags(["dense"])])), "name 'dense'")
    refused(Ads(), Ads.batch(rows=1), "two or more rows")
