"""Small FuxiCTR models.

The package ships only the LongCTR part of its model zoo. The other models here are assembled from
its BaseModel and layers, as its users write theirs.
"""

from functools import partial

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch import layers
from fuxictr.pytorch.models import BaseModel
from model_zoo import LongCTR
from torch import nn

from tests.libraries.specimen import DIM, HISTORY, ROWS, Specimen, history, ids

USER = "user", "city", "age", "history"
HIDDEN = [32, 16]
TRAINING = {
    "verbose": 0,
    "model_root": "unused",
    "metrics": ["AUC"],
    "optimizer": "adam",
    "loss": "binary_crossentropy",
}
# The mask has no name in a LongCTR batch, so its input is named after its place in the tuple.
MASK = "inputs_2"


def feature_map(**more):
    features = FeatureMap("random", "unused")
    for source, names in {"user": ("user", "city"), "item": ("item", "brand")}.items():
        for name in names:
            column = {"type": "categorical", "source": source, "vocab_size": ROWS, "padding_idx": 0}
            features.features[name] = column
    features.features.update(more)
    features.default_emb_dim, features.num_fields = DIM, features.get_num_fields()
    return features


def long_history(kind, **options):
    """Each item feature holds the history, padded on the left, and then the candidate."""

    def draw(rows):
        mask = history(rows).flip(1) > 0
        kept = nn.functional.pad(mask, (0, 1), value=True)
        items = {name: ids(rows, HISTORY + 1) * kept for name in ("item", "brand")}
        return {"user": ids(rows), "city": ids(rows), **items, MASK: mask.float()}

    def pack(request):
        users, items = ("user", "city"), ("item", "brand")
        return *({name: request[name] for name in group} for group in (users, items)), request[MASK]

    return Specimen(kind(feature_map(), embedding_dim=DIM, **options, **TRAINING), draw, USER, pack)


class Assembled(BaseModel):
    """Embeds each field. A subclass turns the embeddings into a logit."""

    history_encoder = "layers.MaskedAveragePooling()"

    def __init__(self):
        past = {"type": "sequence", "vocab_size": ROWS, "padding_idx": 0, "max_len": HISTORY}
        past |= {"share_embedding": "item", "feature_encoder": self.history_encoder}
        super().__init__(feature_map(age={"type": "numeric"}, history=past), **TRAINING)
        self.fields = self.feature_map.num_fields
        self.embedding = layers.FeatureEmbeddingDict(self.feature_map, DIM)
        self.mlp = layers.MLP_Block(self.fields * DIM, HIDDEN, output_dim=1, batch_norm=True)

    def forward(self, inputs):
        columns = self.get_inputs(inputs)
        embedded = self.embedding(columns)
        embedded["history"] = self.pool(embedded["history"], embedded["item"], columns["history"])
        logit = self.logit(columns, self.embedding.dict2tensor(embedded))
        return {"y_pred": self.output_activation(logit)}

    def pool(self, past, candidate, past_ids):
        return past

    def logit(self, columns, fields):
        return self.mlp(fields.flatten(1))


class DeepFM(Assembled):
    def __init__(self):
        super().__init__()
        self.fm = layers.FactorizationMachine(self.feature_map)

    def logit(self, columns, fields):
        return super().logit(columns, fields) + self.fm(columns, fields)


class XDeepFM(Assembled):
    def __init__(self):
        super().__init__()
        self.cin = layers.CompressedInteractionNet(self.fields, [8, 8])

    def logit(self, columns, fields):
        return super().logit(columns, fields) + self.cin(fields)


class FiBiNET(Assembled):
    def __init__(self):
        super().__init__()
        self.excite = layers.SqueezeExcitation(self.fields, 2)
        self.pairs = layers.BilinearInteractionV2(self.fields, DIM)
        self.mlp = layers.MLP_Block(self.fields * (self.fields - 1) * DIM, HIDDEN, output_dim=1)

    def logit(self, columns, fields):
        pairs = torch.cat([self.pairs(fields), self.pairs(self.excite(fields))], dim=1)
        return super().logit(columns, pairs)


class AutoInt(Assembled):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(DIM, 3 * DIM), nn.Linear(self.fields * DIM, 1)
        self.attend = layers.ScaledDotProductAttention()

    def logit(self, columns, fields):
        heads = self.project(fields).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended, _ = self.attend(*heads, scale=(DIM / 2) ** 0.5)
        mixed = (attended.transpose(1, 2).flatten(2) + fields).relu()
        return super().logit(columns, fields) + self.out(mixed.flatten(1))


class BST(Assembled):
    history_encoder = None

    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.zeros(HISTORY + 1, DIM))
        self.encoder = nn.TransformerEncoderLayer(DIM, 2, 32, batch_first=True)

    def pool(self, past, candidate, past_ids):
        steps = torch.cat([past, candidate[:, None]], dim=1) + self.positions
        padding = nn.functional.pad(past_ids == 0, (0, 1))
        return self.encoder(steps, src_key_padding_mask=padding)[:, -1]


def assembled(kind):
    def draw(rows):
        fields = {name: ids(rows) for name in ("user", "city", "item", "brand")}
        return fields | {"age": torch.rand(rows), "history": history(rows)}

    return Specimen(kind(), draw, USER)


def from_zoo(name, **options):
    return partial(long_history, getattr(LongCTR, name), **options)


SEARCH = {"dnn_hidden_units": HIDDEN, "attention_dim": DIM, "short_seq_len": 4}
MODELS = {
    "DCNv2": from_zoo("DCNv2", parallel_dnn_hidden_units=HIDDEN),
    "DIEN": from_zoo("DIEN", dnn_hidden_units=HIDDEN, item_info_fields=2),
    "DIN": from_zoo("DIN", dnn_hidden_units=HIDDEN),
    "ETA": from_zoo("ETA", topk=HISTORY, **SEARCH),
    "FinalMLP": from_zoo("FinalMLP", mlp1_hidden_units=HIDDEN, mlp2_hidden_units=HIDDEN),
    "MIRRN": from_zoo("MIRRN", topk=HISTORY, max_len=HISTORY, **SEARCH),
    "SDIM": from_zoo("SDIM", **SEARCH),
    "SIM": from_zoo("SIM", topk=5, **SEARCH),
    "TransAct": from_zoo("TransAct", dcn_hidden_units=HIDDEN, dim_feedforward=32),
    "TWIN": from_zoo("TWIN", topk=5, **SEARCH),
    "AutoInt": partial(assembled, AutoInt),
    "BST": partial(assembled, BST),
    "DeepFM": partial(assembled, DeepFM),
    "FiBiNET": partial(assembled, FiBiNET),
    "xDeepFM": partial(assembled, XDeepFM),
}
