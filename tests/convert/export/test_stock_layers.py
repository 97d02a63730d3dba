"""The layers of `torch.nn`, with their usual masks and options, give PyTorch's answers."""

import pytest
import torch
from torch import nn
from torch.nn import functional, utils
from torch.nn.utils import parametrizations, prune

import embserve
from embserve import ModelError, RequestError
from embserve.storage.version_folder import read_graph, read_manifest
from tests.convert.export.sequences import (
    DIM,
    ROWS,
    OverHistory,
    assert_answers,
    assert_imports,
    histories,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*nested.tensor", "ignore:.*weight_norm.* is deprecated", "ignore:.*with projections"
)
slow = pytest.mark.slow


def encoder(layers=1, norm=None, **options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(DIM, 2, 16, **options), layers, norm)


def future(ids):
    return torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)


def look_up(m, ids):
    return m.table(ids)


def apply(m, ids):
    return m.layer(m.table(ids))


def convolve(m, ids):
    return m.layer(m.table(ids).transpose(1, 2)).mean(2)


def step_twice(m, ids):
    return m.layer(m.table(ids[:, -1]), m.layer(m.table(ids[:, 0])))


def test_an_encoder_with_a_padding_mask_zeroes_what_torch_zeroes(tmp_path):
    module = OverHistory(
        lambda m, ids: m.layer(m.table(ids), src_key_padding_mask=ids == 0),
        layer=encoder(norm=nn.LayerNorm(DIM), batch_first=True),
    )
    model = assert_imports(module, tmp_path)
    assert torch.backends.mha.get_fastpath_enabled()
    padded_at_the_start = torch.tensor([[0, 0, 3, 4], [0, 5, 0, 6]])
    with torch.no_grad():
        assert_answers(model, {"ids": padded_at_the_start}, module(padded_at_the_start))


ATTENTION = {
    "batch second": lambda: OverHistory(
        lambda m, ids: m.layer(m.table(ids.t()), src_key_padding_mask=ids == 0).mean(0),
        layer=encoder(),
    ),
    "a causal mask of floats": lambda: OverHistory(
        lambda m, ids: m.layer(
            m.table(ids), nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        ),
        layer=encoder(batch_first=True, norm_first=True, activation="gelu"),
    ),
    "a decoder": lambda: OverHistory(
        lambda m, ids: m.layer(
            m.table(ids), m.table(ids), future(ids), memory_key_padding_mask=ids == 0
        ),
        layer=nn.TransformerDecoder(nn.TransformerDecoderLayer(DIM, 2, 16, batch_first=True), 1),
    ),
    "attention and its weights": lambda: OverHistory(
        lambda m, ids: m.layer(*[m.table(ids)] * 3, key_padding_mask=ids == 0),
        layer=nn.MultiheadAttention(DIM, 2, batch_first=True),
    ),
    "attention with no weights": lambda: OverHistory(
        lambda m, ids: m.layer(m.table(ids[:, :1]), *[m.table(ids)] * 2, need_weights=False),
        layer=nn.MultiheadAttention(DIM, 2, batch_first=True, add_bias_kv=True),
    ),
}


@slow
@pytest.mark.parametrize("name", ATTENTION)
def test_attention(tmp_path, name):
    assert_imports(ATTENTION[name](), tmp_path)


LAYERS = {
    "max_norm": lambda: OverHistory(look_up, nn.Embedding(ROWS, DIM, 0, max_norm=1)),
    "a bag with a maximum": lambda: OverHistory(
        look_up, nn.EmbeddingBag(ROWS, DIM, mode="max", padding_idx=0)
    ),
    "weights from a table": lambda: OverHistory(
        lambda m, ids: m.table(ids, per_sample_weights=m.layer(ids).squeeze(2).softmax(1)),
        nn.EmbeddingBag(ROWS, DIM, mode="sum", padding_idx=0),
        layer=nn.Embedding(ROWS, 1),
    ),
    "a GRU": lambda: OverHistory(
        lambda m, ids: apply(m, ids)[1][-1], layer=nn.GRU(DIM, 5, 2, batch_first=True, dropout=0.5)
    ),
}
RARER_LAYERS = {
    "max_norm as a function": lambda: OverHistory(
        lambda m, ids: functional.embedding(ids, m.table.weight, max_norm=2, norm_type=1)
    ),
    "a bag with max_norm": lambda: OverHistory(
        look_up, nn.EmbeddingBag(ROWS, DIM, max_norm=1, padding_idx=0)
    ),
    "two bags in each row": lambda: OverHistory(
        lambda m, ids: m.table(torch.stack([ids, ids // 2], 1).flatten(0, 1)).view(-1, 2 * DIM),
        nn.EmbeddingBag(ROWS, DIM, padding_idx=0),
    ),
    "an LSTM": lambda: OverHistory(
        lambda m, ids: apply(m, ids.t())[0].transpose(0, 1),
        layer=nn.LSTM(DIM, 6, bidirectional=True, proj_size=3),
    ),
    "an RNN": lambda: OverHistory(
        lambda m, ids: apply(m, ids)[0][torch.arange(len(ids)), (ids != 0).sum(1) - 1],
        layer=nn.RNN(DIM, 5, batch_first=True, nonlinearity="relu"),
    ),
    "a GRU cell": lambda: OverHistory(step_twice, layer=nn.GRUCell(DIM, 4)),
    "an LSTM cell": lambda: OverHistory(step_twice, layer=nn.LSTMCell(DIM, 4)),
    "convolution and pooling": lambda: OverHistory(
        convolve, layer=nn.Sequential(nn.Conv1d(DIM, 4, 3, padding=2), nn.MaxPool1d(2))
    ),
    "norms over channels": lambda: OverHistory(
        convolve,
        layer=nn.Sequential(
            nn.ZeroPad1d(1), nn.InstanceNorm1d(DIM, affine=True), nn.GELU(), nn.GroupNorm(2, DIM)
        ),
    ),
    "activations": lambda: OverHistory(
        apply, layer=nn.Sequential(nn.RMSNorm(DIM), nn.RReLU(), nn.Softmin(2), nn.AlphaDropout())
    ),
    "upsampling": lambda: OverHistory(
        lambda m, ids: m.layer(m.table(ids).sum(1).view(-1, 2, 2, 2)),
        layer=nn.Sequential(nn.UpsamplingBilinear2d(scale_factor=2), nn.Upsample(size=5)),
    ),
    "distances": lambda: OverHistory(
        lambda m, ids: torch.cdist(m.table(ids), m.table.weight[:4] + 1).cummax(1).values
    ),
}


@pytest.mark.parametrize("name", [*LAYERS, *(pytest.param(n, marks=slow) for n in RARER_LAYERS)])
def test_layer(tmp_path, name):
    assert_imports((LAYERS | RARER_LAYERS)[name](), tmp_path)


@pytest.mark.parametrize(
    "wrap",
    [
        utils.spectral_norm,
        parametrizations.weight_norm,
        pytest.param(utils.weight_norm, marks=slow),
        pytest.param(parametrizations.spectral_norm, marks=slow),
        pytest.param(parametrizations.orthogonal, marks=slow),
        pytest.param(lambda layer: prune.l1_unstructured(layer, "weight", 0.3), marks=slow),
    ],
)
def test_a_parametrization_is_folded_at_import(tmp_path, caplog, wrap):
    module = OverHistory(apply, wrap(nn.Embedding(ROWS, DIM)), layer=wrap(nn.Linear(DIM, 3)))
    assert_imports(module, tmp_path)
    assert [table.name for table in read_manifest(tmp_path / "1").tables] == ["table"]
    assert [node.family for node in read_graph(tmp_path / "1").dense.nodes] == ["linear"]
    assert "unused" not in caplog.text


def test_a_table_behind_a_folded_weight_takes_no_updates(tmp_path):
    tied = OverHistory(lambda m, ids: m.table(ids) @ functional.normalize(m.table.weight).T)
    assert_imports(tied, tmp_path, lengths=[3])
    with pytest.raises(RequestError, match="import a new version"):
        embserve.update_rows(tmp_path, "table", [1], torch.ones(1, DIM))


class Ragged(nn.Module):
    def __init__(self, mode="sum"):
        super().__init__()
        self.bag, self.weight = nn.EmbeddingBag(ROWS, DIM, mode=mode), nn.Embedding(ROWS, 1)

    def forward(self, tags, offsets, kinds=None):
        weights = self.weight(tags if kinds is None else kinds).sigmoid().squeeze(1)
        return self.bag(tags, offsets, weights if self.bag.mode == "sum" else None)


@pytest.mark.parametrize("has_kinds", [False, pytest.param(True, marks=slow)])
def test_a_ragged_bag_takes_its_weights_from_a_table(tmp_path, has_kinds):
    def arguments(*offsets):
        kinds = [torch.randint(ROWS, (offsets[-1],))] * has_kinds
        return torch.randint(ROWS, (offsets[-1],)), torch.tensor(offsets[:-1]), *kinds

    module = Ragged().requires_grad_(False)
    model = embserve.load(embserve.save(module, tmp_path, arguments(0, 1, 1, 3)))
    tags, offsets, *kinds = given = arguments(0, 4, 4, 5, 9)
    request = {"tags": tags, "tags.lengths": offsets.diff(append=torch.tensor([9]))}
    if kinds:
        request["tags.weights"] = kinds[0].float()
    assert_answers(model, request, module(*given))


def test_a_ragged_maximum_is_refused_with_a_remedy(tmp_path):
    with pytest.raises(ModelError, match=r"give it a matrix of ids.*`return self.bag"):
        embserve.save(Ragged("max"), tmp_path, (histories(1, 5)[0], torch.tensor([0, 2])))
