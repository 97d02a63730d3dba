"""Tests `embserve.save`, which imports a live module."""

import json

import pytest
import torch
from torch import nn
from torch.nn.functional import batch_norm

import embserve
from embserve import ModelError, RequestError
from embserve.convert.importer import import_checkpoint
from tests.helpers.models import Attender
from tests.helpers.reference import assert_close


class Custom(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.table, self.body = nn.Embedding(10, 4), body

    def forward(self, ids):
        return self.body(self.table, ids)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(10, 4, mode="sum", include_last_offset=True)
        self.item, self.position = nn.Embedding(10, 4, padding_idx=0), nn.Embedding(50, 4)
        self.category = nn.Buffer(torch.tensor([3, 1, 2]))

    def forward(self, batch, tags_values, tags_offsets, factors, unused):
        packed, history = batch["X"], batch["histItems"]
        sequence = self.item(history) + self.position(torch.arange(history.shape[1]))
        tags = self.bag(tags_values % 10, tags_offsets, per_sample_weights=factors * 2)
        fields = self.item(self.category[packed[:, 0].long()]) * packed[:, 1:]
        return {"sequence": sequence, "mixed": tags + fields, "best": fields.argmax(1)}


def test_the_stored_graph_holds_all_three_stages(tmp_path):
    module = Everything().requires_grad_(False)

    def arguments(rows, length):
        packed = torch.cat([torch.randint(3, (rows, 1)), torch.randn(rows, 4)], dim=1)
        batch = {"X": packed, "histItems": torch.randint(10, (rows, length))}
        return (
            batch,
            torch.randint(99, (2 * rows,)),
            torch.arange(rows + 1) * 2,
            torch.randn(2 * rows),
            torch.ones(rows),
        )

    version = embserve.save(module, tmp_path, arguments(4, 3))
    assert module.training
    assert json.loads((version / "graph.json").read_text())["ids"]["nodes"]
    model = embserve.load(tmp_path)
    for rows, length in (1, 1), (9, 6):
        batch, values, offsets, factors, _ = given = arguments(rows, length)
        inputs = batch | {"tags": values, "tags.offsets": offsets, "tags.weights": factors}
        found = model.infer(inputs)
        for name, expected in module(*given).items():
            assert_close(found[name], expected)
    batch["X"][0, 0] = 3
    with pytest.raises(RequestError, match="no ids can be computed"):
        model.infer(inputs)


def test_constants_that_json_lacks_survive(tmp_path):
    module, inputs = Attender().requires_grad_(False), Attender.inputs(6)
    version = embserve.save(module, tmp_path, inputs)
    assert '{"float": "-inf"}' in (version / "graph.json").read_text()
    assert_close(embserve.load(version).infer(inputs)["output_0"], module(**inputs))


def test_a_shared_row_is_not_expanded_past_the_limit(tmp_path):
    class Hashed(Attender):
        def forward(self, item, history):
            return super().forward(item, (history + item[:, None]) % 70)

    embserve.save(Hashed(), tmp_path, Attender.inputs(3))
    with pytest.raises(RequestError, match="computed from 'history' for each of 60000 rows"):
        embserve.load(tmp_path).infer({"item": [1] * 60_000, "history": [[1] * 50_000]})


def test_computed_ids_are_bounds_checked(tmp_path):
    embserve.save(Custom(lambda table, ids: table(ids * 2)), tmp_path, torch.tensor([1, 2]))
    with pytest.raises(RequestError, match="id 10 is out of range"):
        embserve.load(tmp_path).infer({"ids": [5]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda table, ids: torch.fft.fft(table(ids)).real, "aten.fft_fft.default is not one"),
        (lambda table, ids: nn.functional.dropout(table(ids)), "training=self.training"),
        (lambda table, ids: table(ids) - 1e-9 * table(ids).mean(0), "aten.mean.dim mixes the rows"),
        (lambda table, ids: table(ids).softmax(0), "mixes the rows"),
        (lambda table, ids: (table(ids) @ table(ids).T).sum(1), "mixes the rows"),
        (
            lambda table, ids: batch_norm(table(ids), None, None, training=True),
            "running statistics",
        ),
        (
            lambda table, ids: table(ids) / ids.shape[0],
            "mixes the rows of a batch, or uses their number",
        ),
        (lambda table, ids: table(ids)[:, : ids.max()].sum(1), "depends on its data"),
        (lambda table, ids: table(ids) if ids.max() > 1 else -table(ids), "depends on its data"),
        (lambda table, ids: table(table(ids).argmax(1)), "another lookup"),
        (lambda table, ids: table(ids).sum(), "batch first"),
        (lambda table, ids: ids * 2.0, "no embedding"),
    ],
)
def test_what_can_not_be_served_is_refused(tmp_path, body, message):
    with pytest.raises(ModelError, match=message):
        embserve.save(Custom(body), tmp_path / "model", (torch.tensor([1, 2, 3]),))
    assert not list(tmp_path.iterdir())


def test_batch_norm_exported_in_training_mode_is_refused(tmp_path):
    module = nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4))
    free = [{0: torch.export.Dim.AUTO}]
    exported = torch.export.export(module, (torch.tensor([1, 2, 3]),), dynamic_shapes=free)
    torch.export.save(exported, tmp_path / "model.pt2")
    with pytest.raises(ModelError, match=r"mixes the rows.*after `.eval"):
        import_checkpoint(tmp_path / "model.pt2", tmp_path / "model")


def test_a_live_module_is_checked_against_itself_and_not_its_export(tmp_path):
    module = Custom(lambda table, ids: table(ids) + torch.compiler.is_exporting())
    with pytest.raises(ModelError, match="its exported graph doesn't"):
        embserve.save(module, tmp_path, torch.tensor([1, 2]))


@pytest.mark.parametrize(("dtype", "stored"), [(torch.bfloat16, "bf16"), (torch.float64, "fp32")])
def test_other_float_types_and_unused_weights(tmp_path, caplog, dtype, stored):
    module = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 2))
    module.spare = nn.Parameter(torch.ones(3))
    ids = torch.tensor([1, 2, 3])
    version = embserve.save(module.to(dtype).requires_grad_(False), tmp_path, ids)
    assert f'"dtype": "{stored}"' in (version / "manifest.json").read_text()
    assert "went unused: spare" in caplog.text
    found = embserve.load(version).infer({"input": ids})["output_0"]
    assert_close(found.float(), module.float()(ids))


def test_a_table_indexed_directly_is_a_checked_lookup(tmp_path):
    embserve.save(Custom(lambda table, ids: table.weight[ids]), tmp_path, torch.tensor([1, 2]))
    with pytest.raises(RequestError, match="id -2 is out of range"):
        embserve.load(tmp_path).infer({"ids": [-2]})


def test_a_table_that_the_graph_reads_whole_takes_no_updates(tmp_path):
    tied = Custom(lambda table, ids: (table(ids) @ table.weight.T).relu())
    embserve.save(tied, tmp_path, torch.tensor([1, 2]))
    with pytest.raises(RequestError, match="import a new version"):
        embserve.update_rows(tmp_path, "table", [1], tied.table.weight[:1])


def test_a_request_may_not_pick_among_the_rows_of_a_batch(tmp_path):
    def last(table, ids):
        return table(ids).flatten(0, 1)[torch.arange(ids.shape[0]) * 2 + ids[:, 0] % 2]

    with pytest.raises(ModelError, match="pick among the rows"):
        embserve.save(Custom(last), tmp_path, torch.tensor([[1, 2], [0, 3], [2, 2]]))


def test_an_index_past_a_constant_is_the_requests_fault(tmp_path):
    biased = Custom(lambda table, ids: table(ids % 2) + table.weight[:, 0][ids][:, None])
    embserve.save(biased, tmp_path, torch.tensor([1, 2]))
    with pytest.raises(RequestError, match="too large for what it indexes") as caught:
        embserve.load(tmp_path).infer({"ids": [500]})
    assert caught.value.status == 400
