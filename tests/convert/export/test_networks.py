"""Networks in common styles are imported, and the stored models give PyTorch's answers."""

import pytest
import torch
from torch.utils import _pytree as pytree

import embserve
from embserve import ModelError, RequestError
from embserve.convert.spec.apply import apply_spec
from embserve.convert.spec.rename import apply_names
from embserve.convert.spec.schema import Spec
from embserve.storage.version_folder import read_graph, read_manifest
from tests.convert.export import networks
from tests.helpers.models import cut
from tests.helpers.reference import assert_close


def saved(kind, folder, spec="", **options):
    torch.manual_seed(0)
    module = kind().requires_grad_(False)
    (folder / "spec.toml").write_text(spec)
    example = module.arguments(4)
    version = embserve.save(module, folder / "model", example, spec=folder / "spec.toml", **options)
    return module.eval(), version


def assert_same(module, version, as_request=dict):
    model = embserve.load(version)
    for rows in 1, 40:
        arguments = module.arguments(rows)
        found = model.infer(as_request(arguments))
        for own, expected in zip(
            found.values(), pytree.tree_leaves(module(**arguments)), strict=True
        ):
            assert_close(own, expected.reshape(rows, *expected.shape[1:]))
    return list(found)


def test_wide_and_deep(tmp_path):
    module, version = saved(networks.WideAndDeep, tmp_path)
    assert assert_same(module, version) == ["output_0"]
    assert {t.name for t in read_manifest(version).tables} == {"wide", "deep", "crossed", "age"}


def test_two_towers(tmp_path):
    module, version = saved(networks.TwoTower, tmp_path)
    assert_same(module, version, lambda given: {k.replace("_", "."): v for k, v in given.items()})
    assert len(read_manifest(version).tables) == 3


def test_a_spec_names_the_tasks(tmp_path):
    module, version = saved(networks.Mmoe, tmp_path, 'outputs = ["click", "buy"]\nscore = "buy"')
    assert assert_same(module, version) == ["click", "buy"]
    assert read_manifest(version).score.kind == "probability"


def test_the_batch_may_move_to_another_axis_or_be_folded(tmp_path):
    module, version = saved(networks.SelfAttentive, tmp_path)
    assert_same(module, version)
    assert [(f.ids, f.table) for f in read_manifest(version).features] == [
        ("history", "item"),
        ("target", "item"),
    ]


def test_one_float_matrix(tmp_path):
    assert_same(*saved(networks.PackedDeepFm, tmp_path))


def test_a_spec_names_the_columns_of_a_packed_input(tmp_path):
    spec = "[inputs.X.columns]\nuser = 0\nitem = [1, 2]\ngenres = [2, 5]\nprice = [5, 7]"
    module, version = saved(networks.PackedDeepFm, tmp_path, spec)

    def as_request(given):
        user, item, genres, price = given["X"].split([1, 1, 3, 2], dim=1)
        return {
            "user": user[:, 0].long(),
            "item": item.long(),
            "genres": genres.long(),
            "price": price,
        }

    assert_same(module, version, as_request)
    assert [i.datatype for i in read_manifest(version).inputs] == ["INT64"] * 3 + ["FP32"]


def test_a_keyed_jagged_tensor_becomes_a_bag_for_each_key(tmp_path):
    names = "user", "item", "history"
    spec = "".join(f'[[features]]\nname = "{name}"\n' for name in names)
    module, version = saved(networks.Keyed, tmp_path, spec)
    assert_same(
        module,
        version,
        lambda given: {k if k == "dense" else f"sparse.{k}": v for k, v in given.items()},
    )
    assert {(f.ids, f.table, f.pooling) for f in read_manifest(version).features} == {
        ("user", "t_user", "sum"),
        ("item", "t_item", "mean"),
        ("history", "t_item", "mean"),
    }
    assert not read_graph(version).ids.nodes


def test_wrong_names_are_refused():
    module = networks.Keyed()
    model = cut(module, *module.arguments(2).values())
    assert [i.name for i in model.manifest.inputs] == ["dense", "t_user", "t_item", "t_item_2"]
    mistakes = {
        "names 2 outputs": {"outputs": ["a", "b"]},
        "did you mean 'dense'": {"inputs": {"dens": {"columns": {"a": [0, 2]}}}},
        "must cover 0 to 2": {"inputs": {"dense": {"columns": {"a": 0, "b": [0, 2]}}}},
        "disagrees with the graph": {"features": [{"name": "t_item", "pooling": "sum"}]},
    }
    for message, fields in mistakes.items():
        with pytest.raises(ModelError, match=message):
            apply_spec(apply_names(model, Spec(**fields)), Spec(**fields), None)


class TestDin:
    @pytest.fixture(scope="class")
    @staticmethod
    def din(tmp_path_factory):
        module, version = saved(networks.Din, tmp_path_factory.mktemp("din"))
        return module, embserve.load(version), version

    def test_names_survive_and_a_bare_squeeze_keeps_the_rows(self, din):
        module, _, version = din
        assert assert_same(module, version, lambda given: given["inputs"]) == ["y_pred"]

    def test_the_padding_row_is_the_stored_one(self, din):
        module, model, _ = din
        inputs = {"itemId": torch.tensor([0, 0]), "histItems": torch.tensor([[3, 0], [0, 4]])}
        assert module.item.weight[0].any()
        assert_close(model.infer(inputs)["y_pred"], module(inputs)["y_pred"])

    def test_histories_are_never_padded_to_merge(self, din):
        module, model, _ = din
        requests = [module.arguments(2, length)["inputs"] for length in (5, 20, 5)]
        for inputs, call in zip(requests, run_together(model, requests), strict=True):
            assert_close(torch.from_numpy(call.take_outputs()[0]), module(inputs)["y_pred"])

    def test_a_history_of_only_padding_fails_alone(self, din):
        module, model, _ = din
        good = module.arguments(2)["inputs"]
        bad = good | {"histItems": torch.zeros(2, 5, dtype=torch.int64)}
        answered, failed = run_together(model, [good, bad])
        assert_close(torch.from_numpy(answered.take_outputs()[0]), module(good)["y_pred"])
        with pytest.raises(RequestError, match="finite"):
            failed.take_outputs()

    def test_one_history_is_shared_by_many_candidates(self, din):
        module, model, _ = din
        inputs = module.arguments(6)["inputs"]
        inputs["histItems"] = inputs["histItems"][:1]
        expected = module(inputs | {"histItems": inputs["histItems"].expand(6, -1)})["y_pred"]
        assert_close(model.infer(inputs)["y_pred"], expected)


def run_together(model, requests):
    """Merges requests into one batch, as a worker does with the requests that are waiting."""
    engine = model._engine
    queue, calls = (
        engine.executor.new_queue(),
        [engine.decoder.accept(inputs) for inputs in requests],
    )
    for ticket, call in enumerate(calls):
        queue.push(call, ticket)
    while batch := queue.take():
        engine.executor.run(batch)
    return calls
