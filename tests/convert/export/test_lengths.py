"""A stored model takes the lengths that its module takes, and the batch in any shape."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import embserve
from embserve import ModelError, RequestError
from embserve.loadgen.scenario import Scenario
from embserve.loadgen.workload import Workload
from embserve.protocol.metadata import model_metadata
from embserve.storage.version_folder import read_manifest
from tests.convert.export.sequences import (
    DIM,
    LENGTH,
    ROWS,
    OverHistory,
    assert_answers,
    assert_imports,
    histories,
)

slow = pytest.mark.slow


def mean_by_hand(vectors):
    return vectors.sum(1) / vectors.shape[1]


def with_last_positions(m, ids):
    vectors = m.table(ids[:, -LENGTH:])
    return vectors + m.table.weight[-vectors.shape[1] :]


@pytest.mark.parametrize(
    "body",
    [
        lambda m, ids: m.table(ids)[:, -3:],
        pytest.param(lambda m, ids: mean_by_hand(m.table(ids)[:, -3:]), marks=slow),
        pytest.param(lambda m, ids: mean_by_hand(m.table(ids)[:, -20:]), marks=slow),
        pytest.param(with_last_positions, marks=slow),
        pytest.param(lambda m, ids: m.table(ids[:, -3:]).relu(), marks=slow),
    ],
)
def test_a_window_takes_shorter_and_longer_histories(tmp_path, body):
    assert_imports(OverHistory(body), tmp_path, lengths=(1, 2, 3, 9, 11, 25))


def test_a_bag_takes_a_matrix_of_any_width(tmp_path):
    assert_imports(OverHistory(lambda m, ids: m.table(ids), nn.EmbeddingBag(ROWS, DIM)), tmp_path)


def test_a_length_that_the_module_refuses_is_the_requests_fault(tmp_path):
    module = OverHistory(
        lambda m, ids: m.layer((m.table(ids) + m.positions[: ids.shape[1]]).mT).amax(2),
        layer=nn.Conv1d(DIM, 2, 3),
        positions=nn.Buffer(torch.randn(LENGTH, DIM)),
    )
    model = assert_imports(module, tmp_path, lengths=(3, 7, LENGTH))
    for length in 2, LENGTH + 1:
        with pytest.raises(RequestError) as caught:
            model.infer({"ids": histories(2, length)})
        assert caught.value.status == 400


@pytest.mark.parametrize(
    "body",
    [
        lambda m, ids: m.table(ids[:, 0]) * m.table(ids[:, 3]),
        lambda m, ids: m.table(ids).sum(1) if ids.shape[1] <= 40 else m.table(ids).mean(1),
        pytest.param(
            lambda m, ids: sum(m.table(ids[:, step]) for step in range(ids.shape[1])), marks=slow
        ),
    ],
    ids=["fields", "a branch on the length", "a loop over the steps"],
)
def test_a_length_stays_fixed_if_the_graph_depends_on_it(tmp_path, body):
    assert_imports(OverHistory(body), tmp_path, lengths=[LENGTH])
    assert read_manifest(tmp_path / "1").inputs[0].shape == (LENGTH,)


def test_flat_ids_may_be_unflattened_by_another_inputs_size(tmp_path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(ROWS, 4).requires_grad_(False)

        def forward(self, x, mask):
            vectors = self.table(x.flatten()).view(mask.shape[0], -1, 4)
            return (vectors[:, :-1] * mask[..., None]).sum(1)

    module = Masked()
    model = embserve.load(embserve.save(module, tmp_path, (histories(3, 6), torch.rand(3, 5))))
    for rows, length in (1, 5), (7, 1), (3, 20):
        request = {"x": histories(rows, length + 1), "mask": torch.rand(rows, length)}
        assert_answers(model, request, module(**request))
    with pytest.raises(embserve.RequestError, match=r"'mask'.*20 in each row"):
        model.infer(request | {"mask": torch.rand(3, 21)})


@pytest.mark.parametrize("order", [("long", "short"), ("short", "long")])
def test_a_length_may_follow_another_by_any_number(tmp_path, order):
    class Shifted(OverHistory):
        def forward(self, inputs):
            long, short = self.table(inputs["long"]), self.table(inputs["short"])
            return long[:, 3:] * short, long.sum(2)

    def draw(rows, length):
        return {name: histories(rows, length + 3 * (name == "long")) for name in order}

    module = Shifted(None).requires_grad_(False)
    model = embserve.load(embserve.save(module, tmp_path / "m", (draw(3, 7),)))
    for request in draw(2, 1), draw(5, 12):
        torch.testing.assert_close(list(model.infer(request).values()), list(module(request)))
    metadata = model_metadata("m", read_manifest(tmp_path / "m" / "1"), [], quoted=False)
    made_up = next(Workload(metadata.model_dump(), Scenario(model="m")).requests())["inputs"]
    model.infer({t["name"]: torch.tensor(t["data"]).view(t["shape"]) for t in made_up})


def test_ids_may_be_computed_after_the_batch_is_flattened(tmp_path):
    def body(m, ids):
        return m.table((ids.view(-1) * 7 + 1) % ROWS).view(ids.shape[0], -1, DIM).sum(1)

    assert_imports(OverHistory(body), tmp_path)


def test_a_flattened_output_gets_its_rows_back(tmp_path, caplog):
    module = OverHistory(
        lambda m, ids: {
            "scores": (m.table(ids).sum(1) @ m.table.weight.T).view(-1).tanh().squeeze(0),
            "loss": m.table(ids).square().mean() * torch.tensor([0.5]),
        }
    ).requires_grad_(False)
    model = embserve.load(embserve.save(module, tmp_path, histories(3, LENGTH)))
    ids = histories(2, 4)
    assert model.infer({"ids": ids})["scores"].shape == (2, ROWS)
    assert_answers(model, {"ids": ids}, module(ids)["scores"])
    assert "left out: loss" in caplog.text
    assert "unused" not in caplog.text


def tiles_positions(m, ids):
    positions = np.tile(np.array(range(ids.shape[1])), [ids.shape[0], 1])
    return m.table(ids) + m.table(torch.from_numpy(positions))


def scales_by_length(m, ids):
    length = ids.shape[1]
    return m.table(ids).sum(1) * float(length) / np.sqrt(length) / math.log(int(length) + 1)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, ids: m.table(ids).view(len(ids), -1, DIM).sum(1) / math.sqrt(ids.shape[1]),
        tiles_positions,
        pytest.param(scales_by_length, marks=slow),
        pytest.param(lambda m, ids: m.table(ids)[range(len(ids)), ids.argmax(1)], marks=slow),
        pytest.param(lambda m, ids: m.table(ids)[np.arange(len(ids)), ids.argmax(1)], marks=slow),
        pytest.param(
            lambda m, ids: m.table(ids) * torch.linspace(0.5, 1, ids.shape[1])[:, None], marks=slow
        ),
        pytest.param(
            lambda m, ids: functional.avg_pool1d(m.table(ids).mT, ids.shape[1]), marks=slow
        ),
        pytest.param(lambda m, ids: m.table(ids).sum(1) * m.table(ids[:, :2]).sum(1), marks=slow),
    ],
)
def test_a_size_stays_free_in_the_functions_of_python_and_numpy(tmp_path, body):
    before = dict(globals()), math.sqrt, np.tile
    assert_imports(OverHistory(body), tmp_path)
    assert (globals(), math.sqrt, np.tile) == before


def test_an_example_of_flat_ids_gets_its_rows_back(tmp_path):
    class Flat(OverHistory):
        def forward(self, ids, mask):
            return (self.table(ids).view(*mask.shape, DIM) * mask[..., None]).sum(1)

    module = Flat(None).requires_grad_(False)
    example = histories(3, 5).flatten(), torch.rand(3, 5)
    model = embserve.load(embserve.save(module, tmp_path, example))
    ids, mask = histories(2, 5), torch.rand(2, 5)
    assert_answers(model, {"ids": ids, "mask": mask}, module(ids.flatten(), mask))


def loops_over_rows(m, ids):
    vectors = m.table(ids)
    rows = [vectors[row].sum(0) for row in range(ids.shape[0])]
    return torch.stack(rows)


def filters_ids(m, ids):
    kept = ids[ids > 0]
    return m.table(ids).sum(1) + m.table(kept).mean(0)


def branches(m, ids):
    if (ids == 0).any():
        return m.table(ids).sum(1)
    return m.table(ids).mean(1)


def adds_noise(m, ids):
    noise = torch.randn(ids.shape[0], DIM)
    return m.table(ids).sum(1) + noise


def joins_outputs(m, ids):
    joined = torch.cat([m.table(ids[:, 0]), m.table(ids[:, 1])])
    return joined.relu()


def joins_ids(m, ids):
    vectors = m.table(torch.cat([ids, ids // 2]))
    return vectors.sum(1).view(2, -1, DIM).sum(0)


def leaves_torch(m, ids):
    counts = (ids.numpy() != 0).sum(1)
    return m.table(ids).sum(1) / torch.tensor(counts)[:, None]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (loops_over_rows, r"batch size as a plain number.*`rows = \[vectors"),
        (filters_ids, r"use a mask.*`kept = ids"),
        (branches, r"use a mask.*`if \(ids == 0"),
        (adds_noise, r"keep them in a buffer.*`noise = torch.randn"),
        (joins_outputs, r"shape \[B, N\].*`joined = torch.cat"),
        (joins_ids, r"look up each input by itself.*`vectors = m.table"),
        (leaves_torch, r"use torch's operations.*`counts = \(ids.numpy"),
    ],
)
def test_a_refusal_shows_the_users_line_and_a_remedy(tmp_path, capsys, body, message):
    with pytest.raises(ModelError, match=message) as caught:
        embserve.save(OverHistory(body), tmp_path, histories(3, 4))
    assert f"(at {__file__}:" in str(caught.value)
    assert not capsys.readouterr().err
