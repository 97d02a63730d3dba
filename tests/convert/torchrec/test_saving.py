"""Saves real TorchRec models, and compares the stored model with their own `forward`."""

import copy
import json
import threading
from dataclasses import dataclass

import pytest
import torch
import torchrec
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.inference.modules import quantize_embeddings
from torchrec.models.deepfm import SimpleDeepFMNN
from torchrec.models.dlrm import DLRM, DLRM_DCN
from torchrec.modules import feature_processor, feature_processor_
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer
from torchrec.quant import embedding_modules as quantized
from torchrec.sparse.jagged_tensor import permute_multi_embedding

import embserve
from embserve import ModelError, RequestError
from embserve.storage.version_folder import read_manifest
from tests.helpers.torchrec_models import (
    CPU,
    DIM,
    ROWS,
    Ads,
    Custom,
    Managed,
    PositionWeighted,
    assert_same,
    bag_table,
    bags,
    custom_batch,
    managed,
    request_of,
    scores_of,
    sequence_table,
    train_step,
)

fbgemm = torch.ops.fbgemm


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(model, batch, path, longest=11, **options):
    """Saves the model, and compares it on other batch sizes, empty bags and longer bags."""
    version = embserve.save(model, path, batch(rows=4, longest=3, seed=0), **options)
    served = embserve.load(path)
    for rows, most in (1, 1), (7, longest), (3, 0), (40, 2):
        args = batch(rows=rows, longest=most, seed=rows)
        assert_same(served.infer(request_of(*args)), scores_of(model, *args))
    return read_manifest(version)


def masked_mean(m, kjt):
    history = m.ec(kjt)["h"]
    padded = fbgemm.jagged_to_padded_dense(history.values(), [history.offsets()], [6], 0.0)
    return padded.sum(1) / history.lengths().clamp(min=1).unsqueeze(1)


def to_the_longest(m, kjt):
    history = m.ec(kjt)["h"]
    longest = max(int(history.lengths().max()), 1)
    items = history.to_padded_dense(longest) + m.positions(torch.arange(longest))
    return (items.tanh() * (torch.arange(longest) < history.lengths()[:, None])[..., None]).sum(1)


def capped_at_the_longest(m, kjt):
    return m.ec(kjt)["h"].to_padded_dense(min(kjt["h"].lengths().max().item(), 9)).sum(1)


def two_keys_side_by_side(m, kjt):
    found = m.ec(kjt)
    tokens = m.linear(found["h"].values() + found["g"].values()).relu()
    return fbgemm.jagged_2d_to_dense(tokens, found["g"].offsets(), 5).flatten(1)


def mask_from_ids(m, kjt):
    ids = kjt["h"].to_padded_dense(7, padding_value=-1)
    return (m.ec(kjt)["h"].to_padded_dense(7, 3.0) * (ids % 2 == 0).unsqueeze(2)).sum(1)


def hashed_in_forward(m, kjt):
    ids = (kjt.values() * 7 + 1) % ROWS
    kjt = KeyedJaggedTensor.from_offsets_sync(kjt.keys(), ids, kjt.offsets())
    return torch.cat([m.ebc(kjt).values(), m.ec(kjt)["h"].to_padded_dense(4).sum(1)], 1)


def renamed_keys(m, kjt):
    own = kjt.permute([2, 0, 1, 3]).split([2, 2])[0].to_dict()
    return m.ebc(KeyedJaggedTensor.from_jt_dict({"a": own["g"], "b": own["h"]}))["b"]


def lengths_as_features(m, kjt):
    offsets = kjt["a"].offsets()
    counts = kjt.lengths().view(4, -1).t().sum(1) + (offsets[1:] - offsets[:-1])
    return m.ebc(kjt)["a"] * counts.unsqueeze(1)


def unknown_ids_as_zero(m, kjt):
    ids = torch.where(kjt.values() < 30, kjt.values(), torch.zeros_like(kjt.values()))
    return m.ebc(KeyedJaggedTensor(kjt.keys(), ids, lengths=kjt.lengths())).values()


def all_to_the_longest_of_any(m, kjt):
    longest, found = int(kjt.lengths().max()), m.ec(kjt)
    return (found["h"].to_padded_dense(longest) * found["g"].to_padded_dense(longest)).sum(1)


BODIES = {
    "unknown ids as zero": unknown_ids_as_zero,
    "all to the longest of any": all_to_the_longest_of_any,
    "masked mean": masked_mean,
    "to the longest": to_the_longest,
    "capped at the longest": capped_at_the_longest,
    "padded by default": lambda m, kjt: m.ec(kjt)["h"].to_padded_dense().sum(1),
    "mask from ids": mask_from_ids,
    "indices": lambda m, kjt: m.ec(kjt)["h"].to_padded_dense_weights(4) * m.ebc(kjt)["a"][:, :4],
    "hashed in forward": hashed_in_forward,
    "renamed keys": renamed_keys,
    "lengths as features": lengths_as_features,
    "a plain bag": lambda m, kjt: m.bag(kjt["a"].values(), kjt["a"].offsets()[:-1]),
    "regroup": lambda m, kjt: KeyedTensor.regroup([m.ebc(kjt)], [["b", "a"]])[0],
    "regroup as dict": lambda m, kjt: m.regroup([m.ebc(kjt)]),
    "permute": lambda m, kjt: permute_multi_embedding([m.ebc(kjt)], [["b"], ["a"]])[0],
    "to dict": lambda m, kjt: m.ebc(kjt).to_dict(),
}


def test_a_model_with_pooled_features_a_history_and_two_heads(tmp_path):
    manifest = check(Ads(), Ads.batch, tmp_path)
    assert [own.name for own in manifest.inputs] == [
        "dense",
        "ad",
        "history",
        "topics",
        "user",
        "tags",
    ]
    assert [own.name for own in manifest.outputs] == ["click", "buy"]
    assert {own.name for own in manifest.tables} == {"t_user", "t_tag", "t_ad", "t_item"}
    assert [(v.bag, v.of, v.length) for v in manifest.views] == [
        ("history", "ids", 8),
        ("history", "lengths", None),
    ]
    assert {f.name: (f.pooling, f.bag) for f in manifest.features}["tags"] == ("mean", "tags")


@pytest.mark.parametrize("body", BODIES)
def test_ways_to_read_bags(tmp_path, body):
    if body == "padded by default":
        pytest.importorskip("torchrec", "1.7", "before 1.7, TorchRec fixes the longest length")
    check(Custom(BODIES[body]), custom_batch(), tmp_path)


def test_keys_whose_values_are_combined(tmp_path):
    check(Custom(two_keys_side_by_side), custom_batch(g="h"), tmp_path)
    with pytest.raises(RequestError, match=r"'h', row 1: it has 1 ids, .* with the 2 of 'g'"):
        embserve.load(tmp_path).infer({"h": [[1, 2], [3]], "g": [[1, 2]]})


def test_weights_that_are_computed_from_ids(tmp_path):
    def body(m, kjt):
        weights = (kjt.values() % 3 != 0).float()
        return m.ebc(KeyedJaggedTensor(kjt.keys(), kjt.values(), weights, kjt.lengths())).values()

    check(Custom(body, weighted=True), custom_batch(), tmp_path)


def test_weights_reach_pooling_and_padding(tmp_path):
    def body(m, kjt):
        items = m.ec(kjt)["h"].to_padded_dense(5) * kjt["h"].to_padded_dense_weights(5)[..., None]
        return torch.cat([m.ebc(kjt).values(), items.sum(1)], 1)

    manifest = check(Custom(body, weighted=True), custom_batch(weighted=True), tmp_path)
    assert all(own.weighted for own in manifest.inputs)
    assert [own.name for own in manifest.inputs if own.optional] == ["g"]


@pytest.mark.parametrize("count", [1, 3])
def test_a_key_that_is_read_flat_needs_the_examples_number_of_ids(tmp_path, count):
    def body(m, kjt):
        return m.ec(kjt)["g"].values().view(kjt.stride(), -1)[:, -DIM:] * m.ebc(kjt)["a"]

    check(Custom(body), custom_batch(g=count), tmp_path)
    with pytest.raises(RequestError, match=f"'g', row 0: it has 2 ids.* exactly {count}"):
        embserve.load(tmp_path).infer({"g": [[1, 2]], "a": [[1]], "b": [[]]})


def test_a_history_padded_to_the_length_of_another_input(tmp_path):
    class Timed(nn.Module):
        def __init__(self):
            super().__init__()
            self.ec = torchrec.EmbeddingCollection([sequence_table("t", ["h"])])

        def forward(self, times, kjt):
            return (self.ec(kjt)["h"].to_padded_dense(times.shape[1]) * times).sum(1)

    model = Timed()
    embserve.save(model, tmp_path, (torch.rand(4, 3, DIM), bags(["h"])))
    times, kjt = torch.rand(5, 9, DIM), bags(["h"], 5, 12)
    served = embserve.load(tmp_path).infer(request_of(kjt, times=times))
    assert_same(served, scores_of(model, times, kjt))


@pytest.mark.parametrize(
    "build",
    [
        lambda ebc: DLRM(ebc, 3, [8, DIM], [8, 1]),
        lambda ebc: DLRM_DCN(ebc, 3, [8, DIM], [8, 1], 2, 4),
        lambda ebc: SimpleDeepFMNN(3, ebc, 8, 4),
    ],
    ids=["dlrm", "dcn", "deepfm"],
)
def test_torchrecs_own_models(tmp_path, build):
    model = build(Ads().pooled)
    embserve.save(model, tmp_path, Ads.batch())
    dense, kjt = Ads.batch(9, 6, seed=1)
    served = embserve.load(tmp_path).infer(request_of(kjt, dense_features=dense))
    assert_same(served, scores_of(model, dense, kjt))


def test_jagged_tensors_alone_in_a_dict_and_in_a_batch(tmp_path):
    @dataclass
    class Batch:
        sequences: dict
        labels: torch.Tensor

    class Loose(nn.Module):
        def __init__(self):
            super().__init__()
            self.ebc, self.items = Custom(None).ebc, nn.Embedding(ROWS, DIM)

        def forward(self, batch, seen):
            pooled = self.ebc(KeyedJaggedTensor.from_jt_dict(batch.sequences)).values()
            items = JaggedTensor(self.items(seen.values()), offsets=seen.offsets())
            return torch.cat([pooled, items.to_padded_dense(3).sum(1)], 1)

    def args(kjt):
        return Batch({"b": kjt["b"], "a": kjt["a"]}, torch.ones(kjt.stride())), kjt["seen"]

    model, keys = Loose(), ["a", "b", "seen"]
    embserve.save(model, tmp_path, args(bags(keys)))
    kjt = bags(keys, 6, 8, seed=1)
    assert_same(embserve.load(tmp_path).infer(request_of(kjt)), scores_of(model, *args(kjt)))


def test_a_collection_by_itself_gives_an_output_for_each_key(tmp_path):
    tables = [bag_table("t_1", ["a", "b"]), bag_table("t_2", ["a"], "MEAN")]
    ebc, kjt = torchrec.EmbeddingBagCollection(tables), bags(["a", "b"], 5, 7, seed=1)
    embserve.save(ebc, tmp_path, bags(["a", "b"]))
    served = embserve.load(tmp_path).infer(request_of(kjt))
    assert list(served) == ["a@t_1", "b", "a@t_2"]
    assert_same(served, [own.detach() for own in ebc(kjt).to_dict().values()])


def test_position_weights_bound_a_bag_as_in_torchrec(tmp_path):
    check(PositionWeighted(), PositionWeighted.batch, tmp_path, longest=12)
    with pytest.raises(RequestError, match=r"'seen', row 0: it has 13 ids.* 0 to 12"):
        embserve.load(tmp_path).infer({"seen": [[1] * 13], "liked": [[1]]})


@pytest.mark.parametrize("kind", ["for each key", "processor", "on a dict"])
def test_other_position_weighted_modules(tmp_path, kind):
    model, lengths = Custom(None, weighted=True), {"a": 11, "b": 20}
    if kind == "for each key":
        each = {key: feature_processor_.PositionWeightedModule(n) for key, n in lengths.items()}
        model.own = FeatureProcessedEmbeddingBagCollection(model.ebc, each)
        model.body = lambda m, kjt: m.own(kjt).values()
    elif kind == "processor":
        model.own = feature_processor.PositionWeightedProcessor(lengths)
        model.body = lambda m, kjt: m.ebc(m.own(kjt)).values()
    else:
        model.own = feature_processor.PositionWeightedModule(lengths)
        model.body = lambda m, kjt: m.ebc(
            KeyedJaggedTensor.from_jt_dict(m.own({key: kjt[key] for key in "ab"}))
        ).values()
    for weights in model.own.parameters():
        nn.init.uniform_(weights)
    check(model, custom_batch(), tmp_path)


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (torch.qint8, "int8"),
        (torch.quint4x2, "int4"),
        (torch.quint2x4, "int2"),
        (torch.half, "fp16"),
    ],
)
def test_quantized_collections_keep_their_codes(tmp_path, dtype, stored):
    mapping = {torchrec.EmbeddingCollection: quantized.EmbeddingCollection}
    model = quantize_embeddings(
        Ads(), dtype, False, [torchrec.EmbeddingCollection], additional_mapping=mapping
    )
    assert {table.dtype for table in check(model, Ads.batch, tmp_path).tables} == {stored}


def test_a_quantized_position_weighted_collection(tmp_path):
    model, observer = PositionWeighted(), torch.ao.quantization.PlaceholderObserver
    model.sparse.qconfig = torch.ao.quantization.QConfig(
        observer.with_args(dtype=torch.float), observer.with_args(dtype=torch.qint8)
    )
    model.sparse = quantized.FeatureProcessedEmbeddingBagCollection.from_float(model.sparse)
    check(model, PositionWeighted.batch, tmp_path)


def test_a_fused_collection_and_rounding(tmp_path):
    model = Custom(lambda m, kjt: m.ebc(kjt).values(), weighted=True)
    model.ebc = fuse_embedding_optimizer(model.ebc, torch.optim.SGD, {"lr": 0.1}, CPU)
    check(model, custom_batch(weighted=True), tmp_path / "exact")
    (kjt,) = custom_batch(weighted=True)()
    version = embserve.save(model, tmp_path / "rounded", kjt, dtype="int8")
    assert {table.dtype for table in read_manifest(version).tables} == {"int8"}
    (found,) = embserve.load(version).infer(request_of(kjt)).values()
    assert 0 < (found - model(kjt)).abs().max() < 0.01


def test_managed_collisions_become_vocabularies(tmp_path):
    model = Managed()
    for seed in range(3):
        train_step(model, Managed.batch(8, seed=seed))
    manifest = check(model, Managed.batch, tmp_path)
    assert len(manifest.vocabularies) == 3
    assert {(own.name, own.default_id) for own in manifest.inputs} == {
        *(("user", 19), ("friends", 19), ("ad", ROWS - 1), ("history", 29))
    }


def test_a_managed_key_may_go_unread_but_its_raw_ids_may_not_be_read(tmp_path):
    model = Managed()
    train_step(model, Managed.batch(8))
    model.both = managed([sequence_table("t", ["history", "friends"])])
    model.forward = lambda kjt: model.both(kjt)[0]["history"].to_padded_dense(3).sum(1)
    assert [own.name for own in check(model, Managed.batch, tmp_path).inputs if own.raw] == [
        "history"
    ]

    def masked(kjt):
        is_real = kjt["history"].to_padded_dense(3) != 0
        return (model.both(kjt)[0]["history"].to_padded_dense(3) * is_real[..., None]).sum(1)

    model.forward = masked
    with pytest.raises(ModelError, match=r"raw ids of 'history' .* under a second key"):
        embserve.save(model, tmp_path, Managed.batch())


def test_a_spec_binds_by_name_and_covers_only_some_keys(tmp_path):
    model = Ads()
    features = [
        {"name": "history", "hash": "farmhash64", "max_length": 8, "keep": "last"},
        {"name": "user", "modulus": ROWS, "parse": "hex", "table": "t_user", "pooling": "sum"},
        {"name": "tags", "unknown": "skip"},
    ]
    embserve.save(model, tmp_path, Ads.batch(), spec={"features": features})
    words = [f"item-{number}" for number in range(10)]
    request = {"dense": [[1.0, 2.0, 3.0]], "ad": [[4]], "topics": [[]], "tags": [[7, 9999]]}
    served = embserve.load(tmp_path).infer(request | {"history": [words], "user": [["68fd1e64"]]})
    history = embserve.hash_ids(words[-8:], ROWS, function="farmhash64").tolist()
    ids = torch.tensor([4, *history, 0x68FD1E64 % ROWS, 7])
    kjt = KeyedJaggedTensor(Ads.batch()[1].keys(), ids, lengths=torch.tensor([1, 8, 0, 1, 1]))
    assert_same(served, scores_of(model, torch.tensor(request["dense"]), kjt))


def test_saving_leaves_the_model_and_other_threads_alone(tmp_path):
    class Busy(Ads):
        def forward(self, dense, sparse):
            loader = threading.Thread(target=lambda: lengths.append(loaded.length_per_key()))
            loader.start()
            loader.join()
            return super().forward(dense, sparse)

    lengths, loaded, model = [], bags(["x", "y"], fixed={"x": 1, "y": 2}), Busy()
    before = copy.deepcopy(model.state_dict())
    version = embserve.save(model, tmp_path, Ads.batch())
    assert model.training and {tuple(own) for own in lengths} == {(4, 8)}
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert "fbgemm" not in json.dumps(json.loads((version / "graph.json").read_text()))
